"""Averaging of the iterates, and the projected subgradient method."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.optim.base import Optimizer
from fedsgd.optim.constraints import Constraint, domain_of

# The step size at step t is lr / t**power.
SCHEDULES = {"inverse_sqrt": 0.5, "inverse": 1.0, "constant": 0.0}


def running_mean(mean: Tensor, value: Tensor, count: float) -> Tensor:
    """The mean of `count` values, from the mean of all but the last."""
    return mean + (value - mean) * (1 / count)


class Averaging(Optimizer):
    """A base for rules whose output is the mean of the points where gradients were taken.

    Args:
        average: Whether training measures and returns the average rather than the last iterate.
    """

    def __init__(
        self, params: Iterable[Any] = (), lr: float | None = None, average: bool = True, **defaults: Any
    ) -> None:
        super().__init__(params, lr, average=checks.switch("optimizer.average", average), **defaults)

    def _note_iterate(self) -> None:
        for group in self.param_groups:
            for param in group["params"] if group["average"] else ():
                state, value = self.state[param], param.double()
                state["average"] = running_mean(state.get("average", value), value, group["step"])

    @torch.no_grad()
    def averages(self) -> list[Tensor]:
        """The averaged value of each parameter, for a hand-written loop."""
        return [
            self.state[p].get("average", p).to(p.dtype, copy=True)
            for group in self.param_groups
            for p in group["params"]
        ]


class ProjectedSubgradient(Averaging):
    """Steps that are projected on a set, with the average of the iterates as output.

        w ← Proj(w − μ_t·g)

    The set holds all weights together, and the start is projected on it. After t steps the output is the mean
    of w_1 … w_t, where w_1 is the start; under `Federated` these are the server's models.

    Assumes: a convex risk, which may have kinks. Its bounds need a bounded set and bounded gradients.
    Source: Nemirovski, Juditsky, Lan and Shapiro (2009), "Robust stochastic approximation approach to
        stochastic programming".

    Args:
        params: The parameters or groups of them.
        lr: The first step size. Without it, training picks one from the problem.
        radius: Keep all weights together in the Euclidean ball of this radius.
        box: Keep each weight within [low, high]. With neither, nothing is projected.
        schedule: μ_t is lr/√t, lr/t or lr.
        average: Whether training measures and returns the average rather than the last iterate.
        domain: Another set of that radius, in place of the Euclidean ball.
    """

    def __init__(
        self,
        params: Iterable[Any] = (),
        lr: float | None = None,
        radius: float | None = None,
        box: tuple[float, float] | None = None,
        schedule: Literal["inverse_sqrt", "inverse", "constant"] = "inverse_sqrt",
        average: bool = True,
        domain: Literal["ball", "l1_ball", "simplex"] | None = None,
    ) -> None:
        checks.choice("optimizer.schedule", schedule, SCHEDULES)
        super().__init__(
            params, lr, radius=radius, box=box, schedule=schedule, average=average, domain=domain
        )
        self.constraint()

    def constraint(self) -> Constraint | None:
        return domain_of(*(self.param_groups[0].get(name) for name in ("domain", "radius", "box")))

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        param.sub_(grad, alpha=group["lr"] / group["step"] ** SCHEDULES[group["schedule"]])
