"""Writes the whole kernel: the loops over runs, steps and agents, around the statements.

One small update is a long chain of dependent instructions, during which a processor mostly waits.
So several independent turns, of an `each` or of the runs, are written side by side, statement by
statement. Each turn computes exactly what it would alone.
"""

from collections.abc import Callable

from fedsgd.engines.cpu.builder import BRANCH_HINTS, TYPES, Builder, Value
from fedsgd.engines.cpu.expressions import Frame, Lanes
from fedsgd.engines.cpu.statements import Statements
from fedsgd.engines.interface import Interface
from fedsgd.engines.ir import Graph, Node, Region, is_repeated, result_of
from fedsgd.engines.plan import Plan
from fedsgd.engines.primitives import Memory

# By the elements that a turn goes through, how many turns go side by side at most. A larger body
# keeps the processor busy by itself, and its copies would crowd the instruction cache.
_SIDE_BY_SIDE = {200: 16, 1500: 8, 3000: 4}
_SMALL_BODY_NODES = 400


class Function:
    """`text` defines `i32 kernel(inputs, constants, scratch, first_run, end_run)`: 0, or a failure's code.

    A call must take whole groups of `runs_together`, unless it ends with the last run.
    """

    def __init__(self, graph: Graph, memory: Memory, vector_bytes: int, runs_per_thread: int) -> None:
        self.builder, self.plan, self.interface = Builder(vector_bytes == 64), Plan(graph), Interface()
        self._statements, self._memory = Statements(self.builder, vector_bytes), memory
        self._root = graph.root
        self._varying: set[Node] = set()
        first, end = (Value(self.builder, name, "i64") for name in ("%first", "%end"))

        def runs(indices: list[Value]) -> None:
            frames = [Frame(self.builder, self.plan, self.interface, graph.root, None) for _ in indices]
            self._turns(frames, [first + index for index in indices])

        has_each = any(node.op == "each" and is_repeated(node) for node in graph.root.walk())
        self.runs_together = 1 if has_each else self._side_by_side(graph.root, runs_per_thread)
        self._in_groups(end - first, self.runs_together, memory.runs % self.runs_together > 0, runs)
        self.text = self._module(vector_bytes)

    def _side_by_side(self, region: Region, count: int) -> int:
        """How many of `count` turns to write together, such that few are left over."""
        work = [node for node in region.walk() if node.op in ("pointwise", "reduce", "scatter", "read")]
        sizes = [max([node.size, *(x.size for x in node.args)]) for node in work]
        elements = sum(size for size in sizes if size > 1)
        fitting = [most for limit, most in _SIDE_BY_SIDE.items() if elements <= limit]
        most = fitting[0] if fitting and len(work) <= _SMALL_BODY_NODES else 1
        return min(range(min(most, count), 0, -1), key=lambda together: sum(divmod(count, together)))

    def _in_groups(
        self, count: Value | int, together: int, has_rest: bool, write: Callable[[list[Value]], None]
    ) -> None:
        """Loop over `count` turns, `together` at a time, and then over any that are left."""
        groups = count // together if isinstance(count, int) else count / together
        with self.builder.counting(groups) as group:
            write([group * together + place for place in range(together)])
        if has_rest:
            with self.builder.counting(count - groups * together) as index:  # type: ignore[operator]
                write([index + groups * together])

    def _turns(self, frames: list[Frame], indices: list[Value]) -> None:
        """One independent turn of a region in each frame."""
        for frame, index in zip(frames, indices, strict=True):
            frame.index = index
        if len(frames) > 1:
            self._find_varying(frames[0].region)
        self._body(frames)

    def _find_varying(self, region: Region) -> None:
        """The values that may differ among the turns of `region`."""
        self._varying = set()
        for node in region.walk():
            own_index = node.op in ("index", "run") and node.region is region
            if own_index or node.op in ("read", "carry", "result") or not self._varying.isdisjoint(node.args):
                self._varying.add(node)

    def _body(self, frames: list[Frame]) -> None:
        for node in frames[0].region.nodes:
            if node.op in ("loop", "each"):
                write = self._loop if node.op == "loop" else self._each
                apart = node.op == "each" or node.args[0] in self._varying
                for group in [[frame] for frame in frames] if apart else [frames]:
                    write(group, node)
            elif node.op == "reduce":
                self._statements.reduce(frames, node)
            elif node in self.plan.statements and node.op == "pointwise":
                self._statements.pointwise(frames, self._varying, node)
            elif node in self.plan.statements:
                for frame in frames:
                    self._statement(frame, node)

    def _loop(self, frames: list[Frame], node: Node) -> None:
        body: Region = node.detail
        count = Lanes(frames[0], 1).read(node.args[0], ())
        for frame in frames:
            for carry, start in zip(body.carries, node.args[1:], strict=True):
                self._statements.start_from(frame, carry, start)
        inner = [frame.inner(body) for frame in frames]
        with (
            self.builder.only_if(count)
            if count.kind == "i1"
            else self.builder.counting(count.cast("i64")) as index
        ):
            for frame in inner:
                frame.index = index or frame.index
            self._body(inner)
            for frame in inner:
                self._replace_carries(frame)

    def _replace_carries(self, frame: Frame) -> None:
        body, copy = frame.region, self._statements.copy
        moves = [
            (carry, frame.buffer(new))
            for carry, new in zip(body.carries, body.yields, strict=True)
            if self.plan.home(carry) is not self.plan.home(new)
        ]
        overwritten = {frame.buffer(carry) for carry, _ in moves}
        for place, (carry, source) in enumerate(moves):
            if source in overwritten:
                moves[place] = carry, frame.allocate(carry.size, carry.dtype)
                copy(frame, moves[place][1], source, carry)
        for carry, source in moves:
            copy(frame, frame.buffer(carry), source, carry)

    def _each(self, frames: list[Frame], node: Node) -> None:
        (frame,), body, count = frames, node.detail, node.args[0].detail
        for emit in body.nodes:
            if emit.op == "emit" and emit.detail[1]:
                self._statements.copy(frame, frame.buffer(result_of(emit)), None, emit.args[0])
        is_innermost = is_repeated(node) and not any(inner.op == "each" for inner in body.walk())
        together = self._side_by_side(body, count) if is_innermost else 1

        def turns(indices: list[Value]) -> None:
            self._turns([frame.inner(body) for _ in indices], indices)

        self._in_groups(count, together, count % together > 0, turns)

    def _row(self, frame: Frame, node: Node) -> Value:
        run_stride, row_stride = self._memory[node.detail].stride()[:2]
        row = Lanes(frame, 1).read(node.args[0], ())
        elements = frame.of(self._root).index * run_stride + row * row_stride
        return self.builder.offset(frame.input(node.detail), TYPES[node.dtype], elements)

    def _statement(self, frame: Frame, node: Node) -> None:
        statements = self._statements
        match node.op:
            case "scatter":
                statements.scatter(frame, node)
            case "read":
                statements.copy(frame, frame.buffer(node), self._row(frame, node), node)
            case "write":
                statements.fill(frame, self._row(frame, node), node.args[1])
            case "emit":
                (value,), summed = node.args, node.detail[1]
                row = frame.index * (0 if summed else value.size)
                target = self.builder.offset(frame.buffer(result_of(node)), TYPES[node.dtype], row)
                statements.fill(frame, target, value, add=summed)
            case _:
                statements.fill(frame, frame.buffer(node), node, define=True)

    def _module(self, vector_bytes: int) -> str:
        inputs = [f"%input{place}" for place in range(len(self.interface.inputs))]
        shared = "ptr {0}%constants, ptr {0}%scratch, i64 %first, i64 %end"
        bits = 8 * vector_bytes
        attributes = f'nounwind noinline "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        # The work is in a function of its own, since only parameters can be declared not to overlap.
        parameters = "".join(f"ptr noalias {name}, " for name in inputs) + shared.format("noalias ")
        lines = [
            *self.builder.declarations.values(),
            f"define internal i32 @work({parameters}) {attributes} {{",
            *self.builder.entry,
            *self.builder.lines,
            "ret i32 0",
            *(f"failure{code}:\nret i32 {code}" for code in self.interface.failures.values()),
            "}",
            f"define i32 @kernel(ptr %inputs, {shared.format('')}) nounwind {{",
            *(
                f"{name}.at = getelementptr ptr, ptr %inputs, i64 {place}"
                for place, name in enumerate(inputs)
            ),
            *(f"{name} = load ptr, ptr {name}.at" for name in inputs),
            f"%code = call i32 @work({''.join(f'ptr {name}, ' for name in inputs)}{shared.format('')})",
            "ret i32 %code",
            "}",
            *BRANCH_HINTS,
        ]
        return "\n".join(lines)
