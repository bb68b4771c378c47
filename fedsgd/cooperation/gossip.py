"""Averaging over a graph, with no learning."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks, files, graphs
from fedsgd.chains import read_transition
from fedsgd.cooperation.network import NetworkMethod
from fedsgd.errors import SettingError
from fedsgd.theory.optimum import solve
from fedsgd.theory.problem import Problem

_NAME, _CHOICES = "cooperation.values", ("optima", "random")
_MOST_SOLVED = 1000


def _own_optima(problem: Problem) -> Tensor:
    sizes = problem.rows.sizes.tolist()
    if len(sizes) > _MOST_SOLVED:
        raise SettingError(f"Solving {len(sizes):,} agents' own problems would take too long; give {_NAME}")
    risk, optima = problem.risk_on(problem.rows), []
    for agent, rows in enumerate(torch.arange(risk.rows).split(sizes)):
        if (best := solve(risk.within(rows))).weights is None:
            raise SettingError(
                f"Gossip needs {_NAME} here, because for agent {agent} on its own, {best.reason}"
            )
        optima.append(best.weights)
    return torch.stack(optima).expand(len(problem.weights), -1)


class Gossip(NetworkMethod):
    """Average consensus. It only mixes, and ignores the sampler and the optimizer.

        w ← Ww

    Agent k starts from its value times p_k/π_k, so that all tend to `limit`, the Σ p_k·value_k. In general
    that is not the optimum.

    Assumes: no constraint.
    Source: Xiao and Boyd (2004), "Fast linear iterations for distributed averaging".

    Args:
        values: Each agent's own `optima`, `random` standard normal ones, or rows of numbers or their file.
    """

    vectors_sent = 1
    suits_constraints = False

    def __init__(self, graph: graphs.Graphs = "ring", *, values: Any = "optima", **kwargs: Any) -> None:
        super().__init__(graph, **kwargs)
        is_file = isinstance(values, str | Path) and values not in _CHOICES
        self.values = files.existing(_NAME, values) if is_file else values

    def _values(self, problem: Problem) -> Tensor:
        shape = self.agents, problem.model.size
        if isinstance(self.values, str):
            if self.values == "optima":
                return _own_optima(problem)
            return torch.from_numpy(np.random.default_rng([self.seed, *b"gossip"]).normal(size=shape))
        given = read_transition(_NAME, self.values) if isinstance(self.values, Path) else self.values
        rows = checks.numbers(_NAME, given)
        if rows.shape != shape and (*rows.shape, 1) != shape:
            raise SettingError(f"{_NAME} must have the shape (agents, weights) = {shape}, not {rows.shape}")
        return torch.tensor(rows).view(shape)

    def examine(self, problem: Problem) -> None:
        self._first = self.scales[:, None] * self._values(problem).to(self.scales)
        self.limit, self.updates = torch.from_numpy(self.law) @ self._first.double(), 0
        problem.notes.append(
            "Gossip tends to the mean of the agents' values, not to the optimum; disagreement shows how fast."
        )

    def start(self, w: Tensor) -> None:
        w.copy_(self._first)

    def step(self, w: Tensor, state: None) -> tuple[Tensor, None]:
        return self.mix(w), state
