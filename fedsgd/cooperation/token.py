"""Models that walk the graph."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedsgd import checks, files, graphs
from fedsgd.chains import Chain, second_singular_value
from fedsgd.cooperation.base import Usage
from fedsgd.cooperation.on_graph import OnGraph
from fedsgd.engines import Table, draw, each, loop
from fedsgd.errors import SettingError
from fedsgd.samplers import Gradient
from fedsgd.theory.problem import Problem


def row_lengths(problem: Problem, agents: int) -> Tensor:
    """Each agent's mean ‖h‖², which a linear model's gradients and curvature grow with."""
    rows = problem.rows
    squares = rows.features.flatten(1).square().sum(1)
    return (torch.bincount(torch.repeat_interleave(rows.sizes), squares) / rows.sizes).expand(agents)


class TokenWalk(OnGraph):
    """The agent k that holds the token makes one update, and passes it on at random.

        w ← w − lr·(p_k/π_k)·ĝ_k(w)

    A step is one hop. The optimizer's state travels with the token. The first holder is drawn from the walk's
    stationary law π.

    Assumes: a fixed, connected, undirected graph, or a `transition` that reaches every agent.
    Source: Johansson, Rabi and Johansson (2010), "A randomized incremental subgradient method for distributed
        optimization in networked systems".

    Args:
        graph: A name such as ring, a file, or a networkx graph. It must be undirected and fixed.
        walk: `metropolis` visits the agents as `target` says. `lazy` is the same walk, but stays put
            half of the time, so it is never periodic. `plain` goes to a random neighbour.
        reweight: Scale agent k's gradient by p_k/π_k, where π is the walk's stationary law.
            Without this the token minimises Σ π_k·J_k, not the risk that is measured.
        target: π is `uniform`, the agents' `weights` p_k, their `importance` p_k·(E‖h‖²)^½, or a list.
        transition: In place of `graph`, `walk` and `target`, a matrix whose rows sum to 1, or its file.
        tokens: How many walk at once, each with a model of its own. The output is their mean.
    """

    def __init__(
        self,
        graph: graphs.Graph = "ring",
        walk: Literal["lazy", "metropolis", "plain"] = "lazy",
        reweight: bool = True,
        target: Literal["uniform", "weights", "importance"] | Sequence[float] = "uniform",
        transition: Any = None,
        tokens: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(graph, reweight, **kwargs)
        self.walk = checks.choice("cooperation.walk", walk, ("lazy", "metropolis", "plain"))
        self.target = (
            checks.choice("cooperation.target", target, ("uniform", "weights", "importance"))
            if isinstance(target, str)
            else target
        )
        self.tokens, name = checks.count("cooperation.tokens", tokens), "cooperation.transition"
        self.transition = (
            files.existing(name, transition) if isinstance(transition, str | Path) else transition
        )
        self._given = None if transition is None else Chain(transition, name=name)
        self._importance: np.ndarray | None = None
        is_aimed = not isinstance(target, str) or target != "uniform"
        if is_aimed and walk == "plain":
            raise SettingError(
                "The plain walk visits agents by their degrees, and takes no cooperation.target"
            )
        if self._given and (is_aimed or (graph, walk) != ("ring", "lazy")):
            raise SettingError(f"{name} fixes the walk, so it takes no graph, walk or target")
        if self._given and not self._given.structure.is_irreducible:
            raise SettingError(f"{name} must reach every agent for ever. {self._given.structure}")

    def named_agents(self) -> int | None:
        return self._given.states if self._given else super().named_agents()

    def _aim(self) -> np.ndarray:
        if not isinstance(self.target, str):
            aim = checks.vector("cooperation.target", self.target)
            if len(aim) != self.agents or aim.min() <= 0:
                raise SettingError(
                    f"cooperation.target must be {self.agents} positive numbers, one for each agent"
                )
            return aim
        if self.target == "uniform":
            return np.ones(self.agents)
        return self.weights.double().numpy() * (1 if self._importance is None else self._importance)

    def connect(self) -> tuple[sparse.csr_array, np.ndarray]:
        if self._given is None:
            links = self.topology.undirected(self.agents, self.seed)
            self.matrix, law = graphs.walk_and_law(links, self.walk, self._aim())
            return links, law
        if self._given.states != self.agents:
            raise SettingError(
                f"cooperation.transition has {self._given.states} states, for {self.agents} agents"
            )
        self.matrix = self._given.matrix
        return graphs.links_of(self.matrix + self.matrix.T), self._given.stationary

    def second_singular_value(self) -> float:
        return second_singular_value(self.matrix)

    def prepare(self, weights: Tensor) -> None:
        super().prepare(weights)
        self.chain, self.updates, self.slots = Chain(self.matrix, self.law), self.tokens, self.tokens
        self.visits, self._tokens = Table("visits", self.agents), Table("tokens", self.tokens)

    def examine(self, problem: Problem) -> None:
        if isinstance(self.target, str) and self.target == "importance":
            lengths = row_lengths(problem, self.agents).sqrt().numpy()
            # An agent whose features are all zero must still be passed through.
            self._importance = np.maximum(lengths, 0.01 * lengths.mean() or 1)
            self.prepare(self.weights)
            self._importance = None

    def start(self, w: Tensor) -> Any:
        each(self.agents, lambda agent: self.visits.write(agent, 0))
        if self.tokens == 1:
            return self.chain.start(draw("token", 0, 0))
        each(
            self.tokens,
            lambda token: self._tokens.write(token, (w, self.chain.start(draw("token", token, 0)))),
        )
        return None

    def visit(self, w: Tensor, holder: Tensor) -> Gradient:
        """What the holder hands the optimizer."""
        self.visits.write(holder, self.visits.read(holder) + 1)
        return self.scaled_gradient(w, holder)

    def hop(self, w: Tensor, holder: Tensor, token: Tensor | int) -> tuple[Tensor, Tensor]:
        """One token's step: its new weights and its next holder."""
        w = self.learner.apply(w, self.visit(w, holder), token)
        self.learner.inspect(w, holder)
        return w, self.chain.advance(holder, draw("token", token, self.learner.step))

    def step(self, w: Tensor, state: Any) -> tuple[Tensor, Any]:
        if self.tokens == 1:
            return self.hop(w, state, 0)

        def add(token: Tensor, total: Tensor) -> Tensor:  # In turn, since two may meet at one agent.
            self._tokens.write(token, moved := self.hop(*self._tokens.read(token), token))  # type: ignore[call-arg]
            return total + moved[0]

        return loop(self.tokens, add, torch.zeros_like(w)) * (1 / self.tokens), state

    def samples_used(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        return steps * self.tokens * (self.law @ usage.batches)

    def scalars_sent(self, steps: np.ndarray, usage: Usage) -> np.ndarray:
        """The weights, whenever a token moves."""
        return steps * self.tokens * usage.weights * (self.law @ (1 - self.matrix.diagonal()))
