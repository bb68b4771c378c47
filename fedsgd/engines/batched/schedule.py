"""Where each node is evaluated, when its value can be dropped, and how much memory a lane takes."""

from collections import defaultdict

from fedsgd.engines.ir import Graph, Node, Region, viewed

# What the lanes of one chunk may compute in all. More would only spill out of the processor's caches.
CHUNK_BYTES = 2**26
# vmap would rearrange a convolution with this many outputs, which costs more than batching saves.
_LARGE_CONVOLUTION = 2**18
_LEAVES = frozenset({"constant", "memory", "iota", "undefined"})
# These get their values from the loop or the `each` that they belong to.
_GIVEN = frozenset({"index", "carry", "result", "emit"})


def nodes_in(region: Region, op: str) -> list[Node]:
    return [node for node in region.nodes if node.op == op]


def results_of(owner: Node) -> list[Node]:
    return [node for node in nodes_in(owner.region, "result") if node.args[0] is owner]


def emits_of(each: Node) -> dict[Node, Node]:
    """For each of its results, the `emit` that makes it."""
    emits = {emit.detail[0]: emit for emit in nodes_in(each.detail, "emit")}
    return {result: emits[result.detail] for result in results_of(each)}


def _may_move_out(node: Node) -> bool:
    """Whether it is cheap and cannot fail, so that lanes which never reach it may evaluate it too."""
    is_scalar = node.op == "pointwise" and node.size == 1 and node.detail[0] != "require"
    return is_scalar or node.op == "view" or node.op in _LEAVES


class Schedule:
    """`nodes` lists each region's work. What does not depend on a loop is moved out of it, if cheap."""

    def __init__(self, graph: Graph) -> None:
        self.nodes: defaultdict[Region, list[Node]] = defaultdict(list)
        self._homes: dict[Node, Region] = {}
        self._places: dict[Node, int] = {}
        for node in graph.root.walk():
            homes = {self._homes[argument] for argument in node.args} | {graph.root}
            innermost = next(region for region in node.region.outwards() if region in homes)
            self._homes[node] = home = innermost if _may_move_out(node) else node.region
            self._places[node] = len(self.nodes[home])
            self.nodes[home].append(node)
        self._uses: defaultdict[Node, list[int]] = defaultdict(list)
        for node in graph.root.walk():
            self._note_uses(node)
        #: After each node, the values that are no longer needed.
        self.dropped: defaultdict[Node, list[Node]] = defaultdict(list)
        for value, places in self._uses.items():
            nodes = self.nodes[self._homes[value]]
            if (value.shape or value.op == "call") and max(places) < len(nodes):
                self.dropped[nodes[max(places)]].append(value)

    def _note_uses(self, node: Node) -> None:
        """What a body hands on is used after its last node."""
        if node.op == "emit":
            self._note_use(node.args[0], node.region, len(self.nodes[node.region]))
        elif node.op != "result":
            for value in node.args:
                self._note_use(value, self._homes[node], self._places[node])
        for value in node.detail.yields if node.op == "loop" else ():
            self._note_use(value, node.detail, len(self.nodes[node.detail]))

    def _note_use(self, value: Node, region: Region, place: int) -> None:
        if value.op == "view":  # A replayed loop is given the base, and makes the view itself.
            self._note_use(value.args[0], region, place)
        while region is not self._homes[value]:
            owner = region.owner
            assert owner is not None
            region, place = owner.region, self._places[owner]
        self._uses[value].append(place)

    def work(self, region: Region) -> list[Node]:
        return [node for node in self.nodes[region] if node.op not in _GIVEN]

    def borrowed(self, region: Region) -> list[Node]:
        """What the region needs from around it, with the base of each view before that view."""
        inside = [node for node in region.walk() if region in self._homes[node].outwards()]
        used = [x for node in inside for x in node.args] + region.yields
        used += [x for node in inside if node.op == "loop" for x in node.detail.yields]
        found: dict[Node, None] = {}

        def add(node: Node) -> None:
            if node.op == "view":
                add(node.args[0])
            found[node] = None

        for node in used:
            if region not in self._homes[node].outwards():
                add(node)
        return list(found)

    def owns_base(self, scatter: Node) -> bool:
        base = scatter.args[0]
        return (
            base.op == "scatter" and len(self._uses[base]) == 1 and self._homes[base] is self._homes[scatter]
        )


def lane_bytes(region: Region) -> int:
    """A generous estimate: all that one lane computes in the region, or copies from around it."""
    values: set[Node] = set()
    for node in region.walk():
        if node.op not in _LEAVES and node.op != "view":
            copied = node.args[1:] if node.op == "gather" else node.args
            values.update((node, *(x for x in copied if viewed(x).op not in _LEAVES)))
    return sum(min(x.size, viewed(x).size) * x.dtype.itemsize for x in values)


def lanes_at_once(region: Region) -> int:
    outputs = (node for node in region.walk() if node.op == "output" and node.size > _LARGE_CONVOLUTION)
    if any(output.args[0].detail.name == "convolution" for output in outputs):
        return 1
    return max(1, CHUNK_BYTES // max(1, lane_bytes(region)))
