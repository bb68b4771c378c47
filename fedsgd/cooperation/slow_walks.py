"""Tokens that make up for a walk that mixes slowly."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.chains import longest_hitting_time
from fedsgd.cooperation.base import Usage
from fedsgd.cooperation.token import TokenWalk, row_lengths
from fedsgd.engines import Table, draw, each
from fedsgd.errors import SettingError
from fedsgd.samplers import Gradient
from fedsgd.samplers.stacked import MAX_LEVELS, multilevel
from fedsgd.theory.newton import Curvature
from fedsgd.theory.problem import Problem

_STEEPEST_AGENTS = 32


class MCSAG(TokenWalk):
    """A token that carries the mean z̄ of each agent's latest gradient z_k, and steps along it.

        z̄ ← z̄ + p_k·(ĝ_k(w) − z_k), and z_k ← ĝ_k(w)
        w ← w − lr·z̄·τ/(τ + s)

    τ is the longest hitting time, and s the longest time since any agent's last visit. With exact gradients
    it reaches the optimum without a decaying step. The default lr is 1/(2δτ), or less if gradients are noisy,
    which is very cautious. A missing sample counts as a zero gradient.

    Assumes: a smooth loss, and a single token.
    Source: Even (2023), "Stochastic gradient descent under Markovian sampling schemes".
    """

    def prepare(self, weights: Tensor) -> None:
        if self.tokens > 1:
            raise SettingError("MCSAG has a single token")
        super().prepare(weights)
        self.hitting_time = max(1.0, longest_hitting_time(self.chain))
        self._shares = torch.from_numpy(self.law).to(weights)
        self._latest, self._mean = Table("latest gradients", self.agents), Table("mean gradient", 1)
        # The agents in the order of their last visits, as a ring that is closed by one more row.
        self._earlier, self._later, self._seen = (
            Table(name, self.agents + 1) for name in ("earlier", "later", "seen")
        )

    def safe_lr(self, problem: Problem) -> float:
        risk, start = problem.risk_on(problem.rows), problem.model.weights().to(problem.evaluated.dtype)
        rows = torch.arange(risk.rows).split(problem.rows.sizes.tolist())
        likeliest = (self.scales * row_lengths(problem, self.agents)).argsort(descending=True)[
            :_STEEPEST_AGENTS
        ]
        steepest = max(
            self.scales[k].item() * Curvature(risk.within(rows[k % len(rows)]), start).largest_eigenvalue()
            for k in likeliest
        )
        if not steepest > risk.model.l2 * self.scales.max() * 1.001:
            raise SettingError("MCSAG takes its step size from a smooth loss's curvature; give optimizer.lr")
        return 1 / (2 * steepest * self.hitting_time)

    def start(self, w: Tensor) -> Any:
        def link(row: Tensor) -> None:
            self._earlier.write(row, (row - 1) % (self.agents + 1))
            self._later.write(row, (row + 1) % (self.agents + 1))
            self._seen.write(row, 0)

        each(self.agents + 1, link)
        each(self.agents, lambda agent: self._latest.write(agent, torch.zeros_like(w)))
        self._mean.write(0, torch.zeros_like(w))
        return super().start(w)

    def _staleness(self, holder: Tensor) -> Tensor:
        """Moves the holder to the end of the order, so that its head is the agent that has waited longest."""
        before, after, end = self._earlier.read(holder), self._later.read(holder), torch.tensor(self.agents)
        self._later.write(before, after)
        self._earlier.write(after, before)
        last = self._earlier.read(end)
        for first, second in ((last, holder), (holder, end)):
            self._later.write(first, second)
            self._earlier.write(second, first)
        self._seen.write(holder, self.learner.step)
        return self.learner.step - self._seen.read(self._later.read(end))

    def visit(self, w: Tensor, holder: Tensor) -> Gradient:
        gradient = super().visit(w, holder).value
        mean = self._mean.read(0) + self._shares[holder] * (gradient - self._latest.read(holder))
        self._mean.write(0, mean)
        self._latest.write(holder, gradient)
        return Gradient(
            mean * (self.hitting_time / (self.hitting_time + self._staleness(holder).to(w.dtype)))
        )

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return 2 * super().scalars_sent(steps, usage)


class MLMCWalk(TokenWalk):
    """The token makes 2ʲ hops at the same w, with probability 2⁻ʲ, and one step on their `MLMC` estimate.

        w ← w − lr·(g⁽⁰⁾ + 2ʲ(g⁽ʲ⁾ − g⁽ʲ⁻¹⁾)), with g⁽ʲ⁾ the mean gradient over the next 2ʲ hops

    Source: Dorfman and Levy (2022), "Adapting to mixing time in stochastic optimization with Markovian data".

    Args:
        levels: The highest j. A step makes about this many hops on average.
    """

    def __init__(self, levels: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.levels = checks.count("cooperation.levels", levels, most=MAX_LEVELS)

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        self.amplification *= 1 + self.levels
        self.updates *= self.levels

    def hop(self, w: Tensor, holder: Tensor, token: Tensor | int) -> tuple[Tensor, Tensor]:
        source = draw("token", token, self.learner.step)

        def take(holder: Tensor, place: Tensor) -> tuple[Tensor, Tensor]:
            self.learner.inspect(gradient := self.visit(w, holder).value, holder)
            return self.chain.advance(holder, source.at(place)), gradient

        holder, gradient = multilevel(self.levels, source.at("level"), take, holder, torch.zeros_like(w))
        return self.learner.apply(w, Gradient(gradient), token), holder

    def samples_used(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return (self.levels + 2.0**-self.levels) * super().samples_used(steps, usage)

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        """The weights, and the sum so far."""
        return 2 * (self.levels + 2.0**-self.levels) * super().scalars_sent(steps, usage)
