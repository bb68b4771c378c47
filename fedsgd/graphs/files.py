"""Graphs from GML, GraphML and edge-list files, and from files of positions."""

import re
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import ParseError

import networkx as nx
import numpy as np

from fedsgd import files
from fedsgd.errors import SettingError
from fedsgd.graphs.families import pairs_within

_COMMENT = re.compile(r"%|#(?!N/A|[A-Z/0]+[!?])")  # A spreadsheet's #DIV/0! is none.
_HEADINGS = (("source", "target"), ("from", "to"), ("src", "dst"), ("node1", "node2"))
_COORDINATE = re.compile(r"(.*[\W_])?([xyz]|lat|latitude|lon|lng|long|longitude)([\W_].*)?", re.IGNORECASE)
_NAME = re.compile(r".*(id|name|node|label)", re.IGNORECASE)
_NEEDS_RADIUS = "If these are positions, give cooperation.radius"

#: The cells of each line, by its number.
Rows = dict[int, list[str]]


def _number(cell: str) -> float | None:
    with suppress(ValueError):
        return float(cell)
    return None


def _node(cell: str) -> int | str:
    """Spreadsheets and NumPy write whole numbers as 1.0 and 1e+00."""
    if (number := _number(cell)) is not None and number.is_integer():
        return int(cell) if cell.isdecimal() else int(number)
    return cell


def _is_fraction(cell: str) -> bool:
    number = _number(cell.replace(",", "."))
    return number is not None and not number.is_integer()


def _rows(text: str) -> Rows:
    rows = {}
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        line = re.sub(r"\{.*\}$", "", line)  # networkx writes an edge's attributes there.
        # Beside semicolons or tabs, a comma is a decimal mark or part of a name.
        separator = next((mark for mark in ";\t," if mark in line), None)
        cells = [cell.strip('", \t') for cell in line.rstrip(";,").split(separator)]
        if any(cells) and not _COMMENT.match(line):
            rows[number] = cells
    return rows


def _titled_places(rows: Rows) -> list[int] | None:
    """The columns of an edge's two ends, if a heading names them."""
    header = [cell.lower() for cell in next(iter(rows.values()), [])]
    titles = next((pair for pair in _HEADINGS if set(pair) <= set(header)), None)
    return titles and [header.index(title) for title in titles]


def _refuse_matrix(rows: Rows) -> None:
    is_square = len(rows) > 2 and {len(cells) for cells in rows.values()} == {len(rows)}
    if is_square and (len(rows) > 3 or {_node(cell) for cells in rows.values() for cell in cells} <= {0, 1}):
        raise ValueError(
            "it looks like a matrix. List the edges, or give it as cooperation.matrix "
            f"(for a walk, cooperation.transition). {_NEEDS_RADIUS}"
        )


def _refuse_positions(rows: Rows) -> None:
    """Lines of `id x y` would pass for edges with weights."""
    lines = list(rows.values())
    if len(lines) < 2 or min(map(len, lines)) < 2:
        return
    is_titled = any(map(_COORDINATE.fullmatch, lines[0])) and _number(lines[1][1]) is not None
    has_fractions = any(_is_fraction(cell) for line in lines for cell in line[:2])
    is_listing = (
        all(len(line) > 2 and None not in map(_number, line[1:3]) for line in lines)
        and len({line[0] for line in lines}) == len(lines)
        and len({line[2] for line in lines}) > 1
    )
    if is_titled or has_fractions or is_listing:
        raise ValueError(
            f"it looks like coordinates. {_NEEDS_RADIUS}. If they are edges, add the heading source,target"
        )


def _position_columns(rows: Rows) -> tuple[int | None, list[int]]:
    """Where the names are, if anywhere, and the coordinates. A heading is taken out of `rows`."""
    first = rows[min(rows)]
    if all(_number(cell) is None for cell in first):
        del rows[min(rows)]
        places = [place for place, title in enumerate(first) if _COORDINATE.fullmatch(title)]
        if len(places) not in (2, 3):
            raise ValueError("its heading must name the columns x and y, and perhaps z and id")
        return next((place for place, title in enumerate(first) if _NAME.fullmatch(title)), None), places
    has_fraction = any(_is_fraction(cells[0]) for cells in rows.values())
    is_named = len(first) > 2 and not has_fraction
    if len(first) - is_named not in (2, 3):
        raise ValueError("without a heading, a line must be `x y`, `name x y` or `name x y z`")
    return 0 if is_named else None, list(range(is_named, len(first)))


def _within(rows: Rows, radius: float) -> nx.Graph:
    if _titled_places(rows):
        raise ValueError("its heading is that of an edge list, which takes no cooperation.radius")
    width = len(next(iter(rows.values()), []))
    name_place, places = _position_columns(rows) if rows else (None, [])
    points = {}
    for number, cells in rows.items():
        point = [_number(cell.replace(",", ".")) for place, cell in enumerate(cells) if place in places]
        is_whole = max(*places, name_place or 0) < len(cells) <= width
        if not is_whole or not np.isfinite(np.array(point, dtype=float)).all():
            raise ValueError(f"line {number} must have {width} cells, with a number for each coordinate")
        if (name := number if name_place is None else _node(cells[name_place])) in points:
            raise ValueError(f"the name {name} comes twice. If that is a coordinate, add the heading x,y,z")
        points[name] = point
    if not points:
        return nx.Graph()
    graph = nx.empty_graph(nodes := list(range(len(points)) if name_place is None else points))
    pairs = pairs_within(np.array([*points.values()]), radius)
    graph.add_edges_from((nodes[one], nodes[other]) for one, other in pairs)
    return graph


def _edge_list(rows: Rows, directed: bool) -> nx.Graph:
    if places := _titled_places(rows):
        del rows[min(rows)]
    else:
        _refuse_matrix(rows)
        _refuse_positions(rows)
        places = [0, 1]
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
    return (nx.DiGraph if directed else nx.Graph)(list(edges.values()))


def _endings(path: str | Path) -> list[str]:
    return Path(str(path).lower()).suffixes


def is_table(path: str | Path) -> bool:
    """Whether the file is taken for lines of edges or of positions."""
    return not {".gml", ".graphml"} & set(_endings(path))


def read_graph(name: str, path: str | Path, radius: float | None = None, directed: bool = False) -> nx.Graph:
    """Nodes with whole-number ids come in the order of those, and others in the file's order.

    With a `radius`, a table holds positions. Else it holds edges, which may be `directed`.
    """
    if radius and directed:
        raise SettingError(
            "Positions within cooperation.radius are linked both ways; drop cooperation.directed"
        )
    text = files.read_text(name, path)
    try:
        if is_table(path):
            graph = _within(_rows(text), radius) if radius else _edge_list(_rows(text), directed)
        elif ".gml" in _endings(path):
            # Real files repeat labels and edges, which networkx takes only from a multigraph read by id.
            graph = nx.parse_gml(
                re.sub(
                    r"\bgraph\s*\[", "graph [ multigraph 1 ", re.sub(r"\bmultigraph\s+\d", "", text), count=1
                ),
                label="id",
            )
        else:
            graph = nx.parse_graphml(text)
    except SettingError:
        raise
    except (nx.NetworkXError, ParseError, ValueError) as error:
        kind = "a file of positions" if radius else "a graph in GML, GraphML or one edge a line"
        raise SettingError(f"{name}: {path} is not {kind}: {error}") from error
    if not len(graph):
        raise SettingError(f"{name}: {path} holds no nodes")
    if all(re.fullmatch(r"-?\d+", str(node)) for node in graph):
        nx.set_node_attributes(graph, {node: graph.nodes[node].get("label", node) for node in graph}, "label")
        return nx.relabel_nodes(graph, {node: place for place, node in enumerate(sorted(graph, key=int))})
    return graph
