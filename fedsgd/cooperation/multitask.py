"""Agents whose models should be like their neighbours', but need not be the same."""

from typing import Any

from torch import Tensor

from fedsgd import checks, graphs
from fedsgd.cooperation.network import NetworkMethod
from fedsgd.errors import SettingError
from fedsgd.theory.problem import Problem


class MultitaskDiffusion(NetworkMethod):
    """Each agent keeps a model of its own, which is pulled towards its neighbours'.

        ψ = w − lr·∇(w)
        w ← ψ − lr·η·Lψ

    L is the graph's Laplacian. It ends O(lr) from the minimiser of Σ K·p_k·J_k(w_k) + (η/2)·Σ ‖w_k − w_l‖²,
    with the second sum over the edges. `fedsgd.theory.multitask_optimum` gives that.

    Assumes: a fixed undirected graph, plain gradient steps, and lr·η·λmax(L) < 2.
    Source: Nassif et al. (2020), "Multitask learning over graphs".

    Args:
        coupling: η. At 0 the agents work alone, and as it grows they come to agree.
    """

    needs = "symmetric"
    needs_plain_steps = True
    suits_constraints = False
    vectors_sent = 1
    is_personal = True
    # Lost or compressed messages would weaken the coupling, and so move its aim.
    link_effects = frozenset({"attack", "channel.noise"})

    def __init__(self, graph: graphs.Graphs = "ring", *, coupling: float = 1.0, **kwargs: Any) -> None:
        super().__init__(graph, **kwargs)
        self.coupling = checks.non_negative("cooperation.coupling", coupling)
        if self.matrix is not None or self.rule not in (None, "laplacian"):
            raise SettingError(
                "MultitaskDiffusion uses the graph's Laplacian, and takes no other rule or matrix"
            )
        self.rule = "laplacian"

    def prepare(self, weights: Tensor) -> None:
        self.topology.undirected(len(weights), self.seed)  # It refuses a graph that has no one Laplacian.
        super().prepare(weights)
        # η·L = strength·(I − W). Stability needs lr·η·λmax(L) < 2, and the default takes a quarter of that.
        self.strength = self.coupling * (1 + int(self.lengths.max()))
        if steepest := self.strength * (1 - self.combination.least_eigenvalue):
            self.largest_lr = 1 / (2 * steepest)

    def examine(self, problem: Problem) -> None:
        problem.notes.append(
            "MultitaskDiffusion aims at a model for each agent, which fedsgd.theory.multitask_optimum gives. "
            "The risk and msd are still those of a common model, so they do not tend to their least."
        )

    def step(self, w: Tensor, state: None) -> tuple[Tensor, None]:
        adapted = self.adapt(w)
        return self.apply(adapted, self.strength * (adapted - self.mix(adapted))), state
