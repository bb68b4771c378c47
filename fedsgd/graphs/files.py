"""Graphs from GML, GraphML and edge-list files."""

import re
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx

from fedsgd import files
from fedsgd.errors import SettingError

_HEADINGS = {("source", "target"), ("from", "to"), ("src", "dst"), ("u", "v"), ("node1", "node2")}


def _edge_list(text: str) -> nx.Graph:
    edges = []
    for number, line in enumerate(text.split("\n"), start=1):
        cells = [
            cell.strip('" ')
            for cell in re.split(r"[,;\t]" if re.search(r"[,;\t]", line) else r"\s+", line.strip())
        ]
        if any(cells) and not line.lstrip().startswith(("#", "%")):
            if len(cells) < 2 or not all(cells[:2]):
                raise ValueError(f"line {number} does not name two nodes")
            edges.append((cells[0], cells[1]))
    edges = edges[bool(edges) and (edges[0][0].lower(), edges[0][1].lower()) in _HEADINGS :]
    return nx.Graph(edges)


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
        return nx.relabel_nodes(graph, {node: place for place, node in enumerate(sorted(graph, key=int))})
    return graph
