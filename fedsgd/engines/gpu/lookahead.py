"""Takes out of a loop what each turn could know beforehand, such as its draws.

A loop's turns follow each other, so every thread would wait through the same scalar work. An
`each` ahead of the loop does that work for all turns side by side, and the loop looks it up.
"""

from dataclasses import replace

import torch

from fedsgd.engines.ir import Graph, Node, Region
from fedsgd.engines.liveness import prune

_TURNS = range(8, 2**16)
_WORTH_A_LOOKUP = 12  # Operations.


def look_ahead(graph: Graph) -> None:
    for loop in list(graph.root.walk()):
        in_each = any(outer.owner and outer.owner.op == "each" for outer in loop.region.outwards())
        if (
            loop.op == "loop"
            and not in_each
            and loop.args[0].op == "constant"
            and loop.args[0].detail in _TURNS
        ):
            _split(loop)
    prune(graph)


def _foreseeable(body: Region) -> dict[Node, set[Node]]:
    """The scalars that depend on no carry and no table, each with the body's nodes that it is made from."""
    made_from: dict[Node, set[Node]] = {}
    for node in body.nodes:
        inner = [argument for argument in node.args if argument.region is body]
        is_scalar = node.op in ("index", "constant", "view", "gather", "pointwise") and not node.shape
        if (is_scalar or node.op == "memory") and all(argument in made_from for argument in inner):
            made_from[node] = {node}.union(*(made_from[argument] for argument in inner))
    return made_from


def _split(loop: Node) -> None:
    body, outer, count = loop.detail, loop.region, loop.args[0]
    made_from = _foreseeable(body)
    index = next((node for node in body.nodes if node.op == "index"), None)
    used = {argument for node in body.walk() if node not in made_from for argument in node.args}
    chosen = [
        node
        for node, parts in made_from.items()
        if node in used
        and index in parts
        and sum(part.op == "pointwise" for part in parts) >= _WORTH_A_LOOKUP
    ]
    if index is None or not chosen:
        return

    ahead = Region(outer)
    ahead.owner = each = Node(loop.graph, outer, "each", (count,), (), torch.bool, ahead)
    copies: dict[Node, Node] = {}
    for node in made_from:
        copies[node] = replace(node, region=ahead, args=tuple(copies.get(x, x) for x in node.args))
    ahead.nodes = list(copies.values())
    results = []
    for place, node in enumerate(chosen):
        ahead.nodes.append(Node(loop.graph, ahead, "emit", (copies[node],), (), node.dtype, (place, False)))
        results.append(Node(loop.graph, outer, "result", (each,), (count.detail,), node.dtype, place))
        node.op, node.args, node.detail = "gather", (results[-1], index), ()
    start = outer.nodes.index(loop)
    outer.nodes[start:start] = [each, *results]
