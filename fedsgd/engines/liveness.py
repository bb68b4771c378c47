"""Removes from a graph all that no table will ever show."""

from collections import defaultdict

from fedsgd.engines.ir import Graph, Node, Region, is_assertion
from fedsgd.engines.primitives import Column


def prune(graph: Graph) -> None:
    """Keep the checks, the writes that matter, and what they need. A loop loses its unused carries."""
    writes: defaultdict[Column, list[Node]] = defaultdict(list)
    for node in graph.root.walk():
        if node.op == "write":
            writes[node.detail].append(node)
    pending = [node for column, nodes in writes.items() if not column.optional for node in nodes]
    pending += [node for node in graph.root.walk() if node.op == "check" or is_assertion(node)]
    live: set[Node] = set()
    while pending:
        node = pending.pop()
        if node in live:
            continue
        live.add(node)
        owner = node.region.owner
        pending += [owner] if owner else []
        pending += node.args[:1] if node.op == "loop" else node.args
        if node.op == "read":
            pending += writes[node.detail]
        elif node.op == "carry" and owner:
            pending += [owner.args[1 + node.detail], node.region.yields[node.detail]]
        elif node.op == "result":
            body = node.args[0].detail
            if node.args[0].op == "loop":
                pending.append(body.carries[node.detail])
            else:
                pending += [x for x in body.nodes if x.op == "emit" and x.detail[0] == node.detail]
    _sweep(graph.root, live)


def _sweep(region: Region, live: set[Node]) -> None:
    region.nodes = [node for node in region.nodes if node in live]
    renumbered: dict[tuple[Node, int], int] = {}
    for node in region.nodes:
        if node.op == "result" and node.args[0].op == "loop":
            node.detail = renumbered[node.args[0], node.detail]
        if node.op in ("loop", "each"):
            body = node.detail
            places = [carry.detail for carry in body.carries if carry in live]
            node.args = (node.args[0], *(node.args[1 + place] for place in places))
            body.yields = [body.yields[place] for place in places]
            body.carries = [body.carries[place] for place in places]
            for place, carry in enumerate(body.carries):
                renumbered[node, carry.detail] = place
                carry.detail = place
            _sweep(body, live)
