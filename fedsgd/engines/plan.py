"""Decides which values get a buffer, and which buffers can be reused in place.

A value is a function from indices to an expression, so views and pointwise operations cost nothing
until something needs them stored. The nodes that do work at their place in the program are its
*statements*; all others are evaluated inside the statement that uses them.
"""

from collections import defaultdict
from typing import Any

from fedsgd.engines.ir import Graph, Node, Region, coordinates, is_assertion, is_reshape, unshaped

_ALWAYS_STATEMENTS = frozenset({"reduce", "scatter", "read", "write", "loop", "each", "emit"})
_ADDRESSED = frozenset({"memory", "carry", "result", "index", "run"})
_MAX_DEPTH = 60  # Of one expression, which is emitted by recursion.

# For each stored value that a statement reads: whether only at the place that is being written.
Reads = dict[Node, bool]


class Plan:
    def __init__(self, graph: Graph) -> None:
        self.statements: set[Node] = set()
        self._homes: dict[Node, Node] = {}
        self._reads: dict[Node, Reads] = {}
        self._choose_statements(list(graph.root.walk()))
        self._assign_buffers(graph.root)

    def is_stored(self, node: Node) -> bool:
        return node in self.statements or node.op in _ADDRESSED

    def home(self, node: Node) -> Node:
        """The node whose buffer holds this one's value."""
        if node.op == "result" and node.args[0].op == "loop":
            return self.home(node.args[0].detail.carries[node.detail])
        return self.home(self._homes[node]) if node in self._homes else node

    def _choose_statements(self, nodes: list[Node]) -> None:
        # A use is (statement, the views on the way to it). One use means one evaluation per element.
        uses: defaultdict[Node, set[tuple[Node, tuple[Node, ...]]]] = defaultdict(set)
        depth: defaultdict[Node, int] = defaultdict(int)
        needs_address: set[Node] = set()
        for node in reversed(nodes):
            if node.op in _ALWAYS_STATEMENTS or self._worth_storing(
                node, uses[node], node in needs_address, depth[node]
            ):
                self.statements.add(node)
                uses[node], depth[node] = {(node, ())}, 0
            if node.op == "view":
                uses[node] = {(statement, (*views, node)) for statement, views in uses[node]}
                if coordinates(node.args[0].shape, node.shape, *node.detail) is None:
                    needs_address.add(node.args[0])
            if node.op == "gather":
                needs_address.add(node.args[0])
            if node.op == "loop":
                needs_address.update(node.detail.yields)
            for place, argument in enumerate(node.args):
                # These statements evaluate each argument in a sweep of its own.
                apart = node.op in ("loop", "scatter", "write")
                uses[argument] |= {(node, (node,) * place)} if apart else uses[node]
                depth[argument] = max(depth[argument], depth[node] + 1)

    @staticmethod
    def _worth_storing(node: Node, uses: set[Any], needs_address: bool, depth: int) -> bool:
        if node.op in _ADDRESSED or node.op == "undefined":
            return False
        if needs_address or is_assertion(node):
            return True
        if node.op not in ("pointwise", "gather"):
            return False
        is_load = (
            node.op == "gather"
            and node.size > 1
            and node.args[1].op == "view"
            and node.args[1].args[0].size == 1
        )
        if is_load:
            return False
        (statement, views), *others = uses
        repeated = any(view.op == "view" and view.size > view.args[0].size for view in views)
        return bool(others) or repeated or statement.region is not node.region or depth > _MAX_DEPTH

    def _reads_of_value(self, node: Node) -> Reads:
        return {node: True} if self.is_stored(node) else self.reads(node)

    def reads(self, node: Node) -> Reads:
        """The stored values that evaluating this node reads."""
        if node not in self._reads:
            found: Reads = {}
            for place, argument in enumerate(node.args):
                in_step = node.op == "pointwise" or is_reshape(node) or (node.op, place) == ("gather", 1)
                for value, aligned in self._reads_of_value(argument).items():
                    found[value] = found.get(value, True) and aligned and in_step
            if node.op in ("loop", "each"):
                found |= dict.fromkeys(self._read_inside(node.detail), False)
            self._reads[node] = found
        return self._reads[node]

    def _read_inside(self, body: Region) -> set[Node]:
        return {value for node in body.nodes if node in self.statements for value in self.reads(node)}

    def _assign_buffers(self, region: Region) -> None:
        statements = [node for node in region.nodes if node in self.statements]
        last_read = {value: place for place, node in enumerate(statements) for value in self.reads(node)}
        last_read |= dict.fromkeys(region.yields, len(statements))
        targets = dict(zip(region.yields, region.carries, strict=True))
        # The value that each of this region's buffers holds at present.
        holder: dict[Node, Node] = {self.home(carry): carry for carry in region.carries}
        results = {(x.args[0], x.detail): x for x in region.nodes if x.op == "result"}

        def ends_here(value: Node, place: int) -> bool:
            return holder.get(self.home(value)) is value and last_read.get(value, -1) <= place

        for place, node in enumerate(statements):
            if node.op == "pointwise":
                reads = self.reads(node)
                wanted = [holder[self.home(targets[node])]] if node in targets else []
                for value in (*wanted, *reads):
                    fits = (value.size, value.dtype) == (node.size, node.dtype) and reads.get(value, True)
                    if fits and ends_here(value, place):
                        self._homes[node] = value
                        break
            elif node.op == "scatter":
                base = unshaped(node.args[0])
                if ends_here(base, place) and not any(base in self._reads_of_value(x) for x in node.args[1:]):
                    self._homes[node] = base
            elif node.op == "loop":
                inside = self._read_inside(node.detail)
                for carry, start in zip(node.detail.carries, map(unshaped, node.args[1:]), strict=True):
                    alone = sum(start in self._reads_of_value(x) for x in node.args) == 1
                    if alone and start not in inside and ends_here(start, place):
                        self._homes[carry] = start
            elif node.op == "each":
                for result in (x for (owner, _), x in results.items() if owner is node and x in targets):
                    value = holder[self.home(targets[result])]
                    if ends_here(value, place - 1):  # The turns write while others still read.
                        self._homes[result] = value
            if node.op in ("loop", "each"):
                self._assign_buffers(node.detail)
                # A carry that only the body uses still overwrites the buffer that it took.
                holder |= {self.home(carry): carry for carry in node.detail.carries}
                holder |= {self.home(x): x for (owner, _), x in results.items() if owner is node}
            else:
                holder[self.home(node)] = node
