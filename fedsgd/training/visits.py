"""Draws the graph that a token walked, with how often it was at each agent."""

from typing import Any

import matplotlib
import networkx as nx
import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy import sparse
from scipy.sparse.csgraph import shortest_path

from fedsgd.training.plot import NotebookFigure

_PIVOTS, _MOST_EDGES, _LABELLED_UP_TO = 60, 20_000, 50


def _positions(links: sparse.csr_array) -> np.ndarray:
    """Classical scaling of the distances to a few agents, which takes no longer than that many searches."""
    agents = links.shape[0]
    if agents < 4:
        return np.c_[np.arange(agents), np.arange(agents) % 2]
    pivots = np.linspace(0, agents - 1, min(agents, _PIVOTS)).astype(int)
    squares = shortest_path(links, indices=pivots, unweighted=True).T ** 2
    squares = squares - squares.mean(0)
    vectors, values, _ = np.linalg.svd(squares - squares.mean(1, keepdims=True), full_matrices=False)
    flat = vectors[:, :2] * np.sqrt(values[:2])
    # Agents with the same neighbours would lie on one another.
    angles = 2.4 * np.arange(agents)
    return flat + 0.1 * np.ptp(flat) / agents**0.5 * np.c_[np.cos(angles), np.sin(angles)]


def of_walk(visits: np.ndarray, links: sparse.csr_array, labels: list[Any]) -> Figure:
    is_small = len(visits) <= _LABELLED_UP_TO
    positions = _positions(links)
    if is_small and len(visits) > 3:
        graph = nx.from_scipy_sparse_array(links)
        positions = np.array(list(nx.kamada_kawai_layout(graph, pos=dict(enumerate(positions))).values()))
    figure = NotebookFigure(figsize=(7, 5.5), layout="constrained")
    axes, edges = figure.add_subplot(), np.transpose(sparse.triu(links).nonzero())
    segments = list(positions[edges[:: 1 + len(edges) // _MOST_EDGES]])
    axes.add_collection(LineCollection(segments, colors="0.8", linewidths=0.6))
    colours, size = (
        matplotlib.colormaps["viridis"].with_extremes(under="0.85"),
        np.clip(7000 / len(visits), 4, 200),
    )
    least = visits[visits > 0].min() / 2
    dots = axes.scatter(
        positions[:, 0], positions[:, 1], size, visits, cmap=colours, vmin=least, linewidths=0, zorder=2
    )
    for agent, label in enumerate(labels if is_small else ()):
        axes.annotate(
            str(label), positions[agent], (6, 6), textcoords="offset points", fontsize=8, parse_math=False
        )
    figure.colorbar(dots, label="visits in one run, on average")
    unseen = int((visits == 0).sum())
    axes.set_title(
        f"{len(visits):,} agents" + f", of which {unseen:,} in grey were never visited" * bool(unseen),
        fontsize=11,
    )
    axes.set_axis_off()
    return figure
