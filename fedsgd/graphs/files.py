"""Graphs from GML, GraphML and edge-list files."""

import re
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx

from fedsgd import files
from fedsgd.errors import SettingError

_HEADINGS = (("source", "target"), ("from", "to"), ("src", "dst"), ("node1", "node2"))


def _node(cell: str) -> int | str:
    """Spreadsheets and NumPy write whole numbers as 1.0 and 1e+00."""
    with suppress(ValueError):
        if float(cell).is_integer():
            return int(cell) if cell.isdecimal() else int(float(cell))
    return cell


def _edge_list(text: str) -> nx.Graph:
    rows = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        line = re.sub(r"\{.*\}$", "", line)  # networkx writes an edge's attributes there.
        cells = [
            cell.strip('" ') for cell in re.split(r"[,;\t]" if re.search(r"[,;\t]", line) else r"\s+", line)
        ]
        if any(cells) and not line.startswith(("#", "%")):
            rows[number] = cells
    is_square = len(rows) > 2 and {len(cells) for cells in rows.values()} == {len(rows)}
    if is_square and (len(rows) > 3 or {_node(cell) for cells in rows.values() for cell in cells} <= {0, 1}):
        raise ValueError(
            "it looks like a matrix. List the edges, or give a walk's matrix as cooperation.transition"
        )
    header, places = [cell.lower() for cell in next(iter(rows.values()), [])], [0, 1]
    if titles := next((pair for pair in _HEADINGS if set(pair) <= set(header)), None):
        places = [header.index(title) for title in titles]
        del rows[min(rows)]
    edges = {}
    for number, cells in rows.items():
        if len(cells) <= max(places) or not all(cells[place] for place in places):
            raise ValueError(f"line {number} does not name two nodes")
        edges[number] = [_node(cells[place]) for place in places]
    worded = [number for number, edge in edges.items() if str in map(type, edge)]
    if 0 < len(worded) < len(edges):
        raise ValueError(
            f"line {worded[0]} has words for nodes, and others numbers. A heading must be source,target"
        )
    return nx.Graph(list(edges.values()))


def read_graph(name: str, path: str | Path) -> nx.Graph:
    """Nodes with whole-number ids come in the order of those, and others in the file's order."""
    text, endings = files.read_text(name, path), Path(str(path).lower()).suffixes
    try:
        if ".gml" in endings:
            # Real files repeat labels and edges, which networkx takes only from a multigraph read by id.
            graph = nx.parse_gml(
                re.sub(
                    r"\bgraph\s*\[", "graph [ multigraph 1 ", re.sub(r"\bmultigraph\s+\d", "", text), count=1
                ),
                label="id",
            )
        else:
            graph = nx.parse_graphml(text) if ".graphml" in endings else _edge_list(text)
    except (nx.NetworkXError, ParseError, ValueError) as error:
        raise SettingError(
            f"{name}: {path} is not a graph in GML, GraphML or one edge a line: {error}"
        ) from error
    if not len(graph):
        raise SettingError(f"{name}: {path} holds no nodes")
    if all(re.fullmatch(r"-?\d+", str(node)) for node in graph):
        nx.set_node_attributes(graph, {node: graph.nodes[node].get("label", node) for node in graph}, "label")
        return nx.relabel_nodes(graph, {node: place for place, node in enumerate(sorted(graph, key=int))})
    return graph
