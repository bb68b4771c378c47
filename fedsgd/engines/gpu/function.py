"""Writes the whole kernel: the loops over steps and agents, around the statements.

Control flow is the same for all of a program's threads. Where lanes differ in a loop's count, the
loop takes the most turns that any lane needs, and the others sit out under a mask.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from fedsgd.engines.gpu.arithmetic import cast, compute, fold
from fedsgd.engines.gpu.expressions import Buffer, Scope, Storage
from fedsgd.engines.gpu.layout import Team, team_of_each
from fedsgd.engines.gpu.resident import ResidentRow, fixed_rows
from fedsgd.engines.gpu.source import Source, Value
from fedsgd.engines.gpu.statements import Statements, contents_of, value_of
from fedsgd.engines.gpu.tiles import block_shape, count_along, index_of
from fedsgd.engines.ir import Graph, Node, Region, dense_strides, result_of
from fedsgd.engines.places import Place
from fedsgd.engines.plan import Plan
from fedsgd.engines.primitives import Column

_CHEAP_OPERATIONS = 12  # A conditional with no more is done under a mask, even if no lane needs it.


class Function:
    """`text` defines `kernel(*inputs, constants, all_scratch, failures, runs)`.

    Each column is a contiguous tensor (runs, rows, ...). Each program has `interface.scratch_bytes`
    of `all_scratch` to itself, and each run leaves 0 or a failure's code in `failures`.
    """

    def __init__(self, graph: Graph, team: Team) -> None:
        self._team, self._plan = team, Plan(graph)
        addressed: set[Node] = set()
        self._write(graph, addressed)  # Only to learn which values need a buffer.
        self._write(graph, addressed)
        self.interface = self._storage.interface
        inputs = "".join(f"input{place}, " for place in range(len(self.interface.inputs)))
        self.text = "\n".join(
            [
                f"def kernel({inputs}constants, all_scratch, failures, runs):",
                "    program = tl.program_id(0).to(tl.int64)",
                f"    scratch = all_scratch + program * {self.interface.scratch_bytes}",
                *self._source.entry,
                *self._source.lines,
                "",
            ]
        )

    def _write(self, graph: Graph, addressed: set[Node]) -> None:
        rank = max(sum(size > 1 for size in node.shape) for node in graph.root.walk())
        self._source = source = Source(max(1, rank))
        self._resident: dict[Column, ResidentRow] = {}
        self._storage = Storage(source, self._plan, addressed)
        scope = self._side_by_side(self._team, source.literal(0, torch.int32))
        self._run, scope = self._turns(scope, Value("program", torch.int64), Value("runs", torch.int32))
        self._body(scope, graph.root, self._run)
        pointer = index_of(source, Place(counters=((self._run, 1),)), Value("failures", torch.int32))
        source.store("failures", pointer, scope.failure, scope.active)

    def _side_by_side(self, team: Team, failure: Value) -> Scope:
        source, shape = self._source, block_shape(self._source, team, ())
        lane = count_along(source, team, shape, -2) if shape else source.literal(0, torch.int64)
        return Scope(team, lane, (), source.variable(failure, shape))

    def _turns(self, scope: Scope, group: Value, count: Value) -> tuple[Value, Scope]:
        """Each lane's turn in this group of turns, and the scope of the lanes that have one."""
        lanes = scope.team.lanes
        if lanes == 1:
            return group, scope
        turn = index_of(self._source, Place(counters=((group, lanes), (scope.lane, 1))))
        if count.literal and count.literal % lanes == 0:
            return turn, scope
        return turn, scope.where(compute(self._source, "lt", turn, count))

    def _body(self, scope: Scope, region: Region, index: Value) -> None:
        statements = Statements(self._storage, scope)
        for node in region.nodes:
            if node.op in ("index", "run"):
                statements.hold(node, index)
            elif node in self._plan.statements:
                self._statement(statements, node, index)

    def _statement(self, statements: Statements, node: Node, index: Value) -> None:
        match node.op:
            case "loop":
                with self._rows_resident(statements, node):
                    self._loop(statements, node)
            case "each":
                self._each(statements, node)
            case "reduce":
                statements.reduce(node)
            case "scatter":
                statements.scatter(node)
            case "read" | "write":
                self._access(statements, node)
            case "emit":
                (value,), summed = node.args, node.detail[1]
                rows = self._storage.buffers[node]
                target = rows if summed else rows.moved(index, value.size)
                statements.fill(target, value.shape, value_of(value), add=summed)
            case _:
                statements.define(node, lambda elements, position: elements.evaluate(node, position))

    def _row(self, column: Column, number: Value) -> Buffer:
        size, table = torch.Size(column.shape).numel(), Buffer(self._storage.input(column), column)
        return table.moved(self._run, column.rows * size).moved(number, size)

    def _access(self, statements: Statements, node: Node) -> None:
        column, number, value = node.detail, statements.scalar(node.args[0]), node.args[-1]
        resident, row = self._resident.get(column), self._row(column, number)
        if node.op == "read" and resident:
            statements.hold(node, resident.read())
        elif node.op == "read":
            statements.define(node, contents_of(row, dense_strides(node.shape)))
        elif resident:
            resident.write(statements.reshaped(value, column.shape), statements.scope.active)
        else:
            statements.fill(row, value.shape, value_of(value))

    @contextmanager
    def _rows_resident(self, outer: Statements, loop: Node) -> Iterator[None]:
        before = dict(self._resident)
        for column, row in fixed_rows(loop).items() if loop.args[0].dtype != torch.bool else ():
            if column not in before and outer.tile(column.shape).covers():
                number = outer.scalar(row)
                self._resident[column] = ResidentRow(outer, column, number, self._row(column, number))
        yield
        for column in [column for column in self._resident if column not in before]:
            self._resident.pop(column).store()

    def _loop(self, outer: Statements, node: Node) -> None:
        source, scope, body = self._source, outer.scope, node.detail
        count = outer.scalar(node.args[0])
        variables: dict[Node, Value] = {}
        for carry, start in zip(body.carries, node.args[1:], strict=True):
            if (tile := outer.tile(carry.shape)).covers():
                variables[carry] = source.variable(outer.whole(carry.shape, value_of(start)), tile.block)
            else:
                outer.fill(outer.new_buffer(carry), carry.shape, value_of(start))

        block: AbstractContextManager[Value | None]
        if count.dtype == torch.bool:
            may_skip = not count.shape or sum(x.op == "pointwise" for x in body.walk()) > _CHEAP_OPERATIONS
            block = source.only_if(self._most_turns(scope, count)) if may_skip else nullcontext()
        else:
            count = cast(source, count, torch.int64)
            block = source.counting(self._most_turns(scope, count))
        with block as counter:
            index, takes_part = counter or source.literal(0, torch.int64), None
            if count.shape:
                takes_part = compute(source, "lt", index, count) if counter else count
                scope = scope.where(takes_part)
            inner = Statements(self._storage, scope)
            for carry, variable in variables.items():
                inner.hold(carry, variable)
            self._body(scope, body, index)
            self._replace_carries(inner, body, variables, takes_part)

        for result in node.region.nodes:
            if result.op == "result" and result.args[0] is node:
                if (carry := body.carries[result.detail]) in variables:
                    outer.hold(result, variables[carry])
                else:
                    self._storage.buffers[result] = self._storage.buffers[carry]

    def _most_turns(self, scope: Scope, count: Value) -> Value:
        source = self._source
        if count.literal is not None or (count.dtype == torch.bool and not count.shape):
            return count
        # The count of a lane that sits out, or has failed, could be anything.
        sound = source.all_of([source.apply("{} == 0", scope.failure, dtype=torch.bool), *scope.active])
        return fold(
            source, "max", compute(source, "where", sound, count, source.literal(0, count.dtype)), None
        )

    def _replace_carries(
        self, statements: Statements, body: Region, variables: dict[Node, Value], takes_part: Value | None
    ) -> None:
        source, renewed = self._source, {}
        for carry, new in zip(body.carries, body.yields, strict=True):
            if new is carry:
                continue
            if carry in variables:
                value = statements.reshaped(new, carry.shape)
                if takes_part:
                    value = compute(source, "where", takes_part, value, variables[carry])
                # A new value may be another carry's old one.
                renewed[variables[carry]] = source.variable(value, value.shape)
            else:
                statements.fill(self._storage.buffers[carry], new.shape, value_of(new))
        for variable, value in renewed.items():
            source.assign(variable, value)

    def _each(self, outer: Statements, node: Node) -> None:
        source, storage, count = self._source, self._storage, node.args[0].detail
        team = team_of_each(node, outer.scope.team)
        scope = self._side_by_side(team, outer.scope.failure) if team else outer.scope
        emits = [emit for emit in node.detail.nodes if emit.op == "emit"]
        for emit in emits:
            if emit.detail[1]:  # Each lane keeps a sum of its own.
                result, zero = result_of(emit), source.literal(0, emit.dtype)
                storage.buffers[emit] = storage.allocate(scope, result.size, emit.dtype)
                Statements(storage, scope).fill(
                    storage.buffers[emit], result.shape, lambda *_, zero=zero: zero
                )
            else:
                storage.buffers[emit] = outer.new_buffer(result_of(emit))

        groups = -(-count // team.lanes) if team else count
        with source.counting(source.literal(groups, torch.int64)) if groups > 1 else nullcontext() as counter:
            index, inner = counter or source.literal(0, torch.int64), scope
            if team:
                index, inner = self._turns(scope, index, source.literal(count, torch.int64))
            self._body(inner, node.detail, index)
        if team:
            source.assign(outer.scope.failure, fold(source, "max", scope.failure, None))

        for emit in emits:
            result, sums = result_of(emit), storage.buffers[emit]
            if emit.detail[1] and team:
                ((_, lane_step),) = sums.start
                every_lane = Buffer(sums.pointer, sums.key)
                strides = (*(stride * sums.step for stride in dense_strides(result.shape)), lane_step)
                rank = len(result.shape)
                outer.fold(
                    result,
                    "sum",
                    (*result.shape, team.lanes),
                    contents_of(every_lane, strides),
                    [rank, *range(rank)],
                )
            else:
                storage.buffers[result] = sums
