"""Copies a graph node by node, so that a subclass can put something cheaper in the place of some."""

from fedsgd.engines.ir import Graph, Node, Region
from fedsgd.engines.liveness import prune


class Rebuilder:
    """Every node is copied, so whatever a subclass does not know stays right. What it replaces is pruned."""

    def __init__(self, old: Graph) -> None:
        self.old, self.graph = old, Graph()
        self._copies: dict[Node, Node] = {}
        self._results: dict[Node, list[Node]] = {}

    def rebuilt(self) -> Graph:
        self._region(self.old.root)
        prune(self.graph)
        return self.graph

    def rewrite(self, node: Node) -> Node:
        """An equal value for this node of the new graph."""
        return node

    def operand(self, node: Node) -> Node:
        """The same, at the moment when another node is about to use it."""
        return node

    def parts(self, carry: Node, value: Node) -> list[Node]:
        """What a loop carries in the place of `value`. `carry` is the old graph's."""
        return [value]

    def whole(self, carry: Node, parts: list[Node]) -> Node:
        """The inverse of `parts`."""
        return parts[0]

    def starts(self, carry: Node, value: Node) -> list[Node]:
        return self.parts(carry, value)

    def yields(self, carry: Node, value: Node) -> list[Node]:
        return self.parts(carry, value)

    def results(self, carry: Node, parts: list[Node]) -> Node:
        return self.whole(carry, parts)

    def _region(self, region: Region) -> None:
        for node in region.nodes:
            if node.op == "loop":
                self._loop(node)
            elif node.op == "result" and node.args[0].op == "loop":
                self._copies[node] = self._results[node.args[0]][node.detail]
            elif node not in self._copies:
                self._copies[node] = self._copy(node)

    def _copy(self, node: Node) -> Node:
        args, detail = [self.operand(self._copies[x]) for x in node.args], node.detail
        if node.op == "pointwise" and detail == ("cast",) and node.dtype == args[0].dtype:
            return args[0]
        if node.op == "view":
            return self.rewrite(self.graph.view(args[0], node.shape, *detail))
        if node.op == "each":
            with self.graph.nested() as detail:
                self._region(node.detail)
        own = node if node.op == "constant" else None  # Settings that are equal by chance stay two.
        copy = self.graph.add(node.op, args, node.shape, node.dtype, detail, own)
        if (known := self.old.non_zeros.get(node)) and self._copies.keys() >= {known.starts, known.ends}:
            starts, ends = self._copies[known.starts], self._copies[known.ends]
            self.graph.non_zeros[copy] = known._replace(starts=starts, ends=ends)
        return self.rewrite(copy)

    def _turn(self, body: Region, index: Node, carries: list[Node]) -> list[Node]:
        """What a copy of a loop's body yields."""
        self._copies |= {x: index for x in body.nodes if x.op == "index"}
        self._copies |= zip(body.carries, carries, strict=True)
        self._region(body)
        return [self._copies[x] for x in body.yields]

    def _loop(self, node: Node) -> None:
        body: Region = node.detail
        count, *values = (self._copies[x] for x in node.args)
        starts = list(map(self.starts, body.carries, values, strict=True))

        def grouped(nodes: list[Node]) -> list[list[Node]]:
            rest = iter(nodes)
            return [[next(rest) for _ in parts] for parts in starts]

        def turn(index: Node, *carries: Node) -> list[Node]:
            wholes = map(self.whole, body.carries, grouped([*carries]), strict=True)
            ends = self._turn(body, index, list(wholes))
            return [part for parts in map(self.yields, body.carries, ends, strict=True) for part in parts]

        results = self.graph.loop(count, [part for parts in starts for part in parts], turn)
        self._results[node] = list(map(self.results, body.carries, grouped(results), strict=True))
