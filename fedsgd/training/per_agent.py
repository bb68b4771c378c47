"""What is measured for each agent apart, with the model that it would put to use, on its own rows."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from fedsgd.data import Rows
from fedsgd.objective import Risk, over_rows
from fedsgd.sparse import SparseRows
from fedsgd.training.metrics import CurveMetric, share_right
from fedsgd.training.setup import Setup

_CHUNK = 2**22  # About the numbers that are held at once.
_DENSE_HOLDING = 2**17  # An agent's sparse rows are worked on apart if they have more values than this.


class _Holdings:
    """A risk's rows by their owners. Agents with equally many rows are worked on together."""

    def __init__(self, risk: Risk, owners: Tensor, agents: int, *, weighted: bool = False) -> None:
        self.risk, self.agents, self.sizes = risk, agents, torch.bincount(owners, minlength=agents)
        self._order, self._starts = owners.argsort(stable=True), self.sizes.cumsum(0) - self.sizes
        self._shares, self._is_weighted = risk.row_shares(), weighted

    def _own(self, function: Callable[[Risk, Tensor], Tensor], stack: Tensor, *rows: Tensor) -> Tensor:
        own = copy.copy(self.risk)
        own.features, own.targets, shares = rows
        own.rows, own.weights = len(shares), shares / shares.sum() if self._is_weighted else None
        return over_rows(partial(function, own), stack)

    def _of_size(
        self, function: Callable[[Risk, Tensor], Tensor], weights: Tensor, size: int
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Groups of the agents that have this many rows, and their values as (agents, n, …)."""
        risk, each_model = self.risk, size * self.risk.row_values + self.risk.model.size
        stays_sparse = isinstance(risk.features, SparseRows) and size * risk.row_values > _DENSE_HOLDING
        together = 1 if stays_sparse else max(1, _CHUNK // (each_model * len(weights)))
        for agents in (self.sizes == size).nonzero()[:, 0].split(together):
            rows = self._order[self._starts[agents, None] + torch.arange(size)]
            if stays_sparse:
                own = risk.within(rows[0]) if self._is_weighted else risk.on_rows(rows[0])
                yield agents, own.for_each(partial(function, own), weights[:, agents[0]])[None]
                continue
            held = risk.features[rows], risk.targets[rows], self._shares[rows]
            parts = (part[:, agents].transpose(0, 1) for part in weights.split(max(1, _CHUNK // each_model)))
            yield agents, torch.cat([over_rows(partial(self._own, function), x, *held) for x in parts], dim=1)

    @torch.no_grad()
    def apply(self, function: Callable[[Risk, Tensor], Tensor], weights: Tensor) -> Tensor:
        """`function(own risk, w)` as (n, agents, …), from weights (n, models, size). NaN without rows."""
        risk, results = self.risk, None
        weights = weights.to(risk.model.dtype).expand(-1, self.agents, -1)
        for size in self.sizes[self.sizes > 0].unique().tolist():
            for agents, values in self._of_size(function, weights, size):
                if results is None:
                    results = values.new_full((self.agents, *values.shape[1:]), torch.nan)
                results[agents] = values
        assert results is not None
        return results.transpose(0, 1)


class AgentMeasures:
    """Each method takes weights (n, 1 or agents, size), and gives values (n, agents)."""

    def __init__(self, setup: Setup) -> None:
        self.problem, self._cooperation = problem, cooperation = setup.problem, setup.recipe.cooperation
        self.agents = cooperation.agents
        self.has_rows = isinstance(problem.precise, Rows) or not (problem.precise.alike or problem.process)
        self.test_owners = getattr(problem.precise, "test_owners", None)

    @cached_property
    def _training(self) -> _Holdings:
        problem, rows = self.problem, self.problem.rows
        owners = torch.repeat_interleave(rows.sizes)
        return _Holdings(problem.risk_on(rows), owners, self.agents, weighted=problem.row_law is not None)

    @cached_property
    def held_out(self) -> _Holdings:
        assert self.problem.test_risk
        assert self.test_owners is not None
        return _Holdings(self.problem.test_risk, self.test_owners, self.agents)

    def _measure(
        self, holdings: _Holdings, function: Callable[[Risk, Tensor], Tensor], weights: Tensor
    ) -> Tensor:
        if not self._cooperation.is_personal:
            return holdings.apply(function, weights)
        parts = weights.split(max(1, _CHUNK // (self.agents * weights.shape[-1])))
        adapted = (
            self._training.apply(lambda own, w: self._cooperation.adapted(w, own), part) for part in parts
        )
        return torch.cat([holdings.apply(function, part) for part in adapted])

    def risks(self, weights: Tensor) -> Tensor:
        return self._measure(self._training, lambda own, w: own(w), weights)

    def test_accuracies(self, predict: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
        return self._measure(self.held_out, lambda own, w: share_right(own, predict, w), weights)


class OverAgents(CurveMetric):
    """One number from all agents' values, such as their spread."""

    def __init__(
        self, values: Callable[[Tensor], Tensor], combine: Callable[[Tensor], Tensor], rows: int = 0
    ) -> None:
        super().__init__()
        self.for_each_agent, self._combine, self.rows = values, combine, rows
        self.calls_model = rows > 0

    def measure_together(self, weights: Tensor) -> Tensor:
        return self._combine(self.for_each_agent(weights))
