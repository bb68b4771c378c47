"""Draws the graph that a token walked, with how often it was at each agent."""

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy import sparse
from scipy.sparse.csgraph import shortest_path

from fedsgd.training.plot import NotebookFigure

_PIVOTS, _MOST_EDGES, _NUMBERED_UP_TO = 60, 20_000, 40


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


def of_walk(links: sparse.csr_array, visits: np.ndarray) -> Figure:
    positions, figure = _positions(links), NotebookFigure(figsize=(6.5, 5), layout="constrained")
    axes = figure.add_subplot()
    edges = np.transpose(sparse.triu(links).nonzero())
    axes.add_collection(
        LineCollection(
            list(positions[edges[:: 1 + len(edges) // _MOST_EDGES]]), colors="0.75", linewidths=0.6
        )
    )
    dots = axes.scatter(
        positions[:, 0],
        positions[:, 1],
        c=visits,
        s=np.clip(9000 / len(visits), 3, 260),
        cmap="YlOrRd",
        vmin=0,
        edgecolors="0.4",
        linewidths=0.3,
        zorder=2,
    )
    for agent, (x, y) in enumerate(positions if len(visits) <= _NUMBERED_UP_TO else ()):
        axes.text(
            x,
            y,
            str(agent),
            ha="center",
            va="center",
            fontsize=8,
            color="white" if visits[agent] > 0.6 * visits.max() else "black",
        )
    figure.colorbar(dots, label="visits in one run, on average")
    axes.set_axis_off()
    return figure
