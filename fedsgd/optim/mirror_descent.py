"""Ergodic mirror descent, and the step sizes that cope with dependent samples."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.errors import SettingError
from fedsgd.objective import join, split
from fedsgd.optim.constraints import Constraint, domain_of
from fedsgd.optim.mirrors import Mirror, mirror_of
from fedsgd.optim.projected import Averaging

_FIRST_EPOCH, _BLOCKS = 16, 8


def _autocorrelation_time(gradient: Tensor, state: dict[str, Any]) -> Tensor:
    """How many gradients are worth one independent one, from the means of blocks in the last epoch.

    Each epoch is as long as all before it, so the estimate is renewed as the step count doubles.
    """
    if "time" not in state:
        state.update(time=gradient.new_ones(()), seen=0, start=0, length=_FIRST_EPOCH // _BLOCKS)
        state.update({name: torch.zeros_like(gradient) for name in ("block", "total")})
        state.update({name: gradient.new_zeros(()) for name in ("squares", "block squares")})
    state["seen"] += 1
    state["block"] += gradient
    state["squares"] += gradient.square().sum()
    if (state["seen"] - state["start"]) % state["length"] == 0:
        state["total"] += state["block"]
        state["block squares"] += state["block"].square().sum()
        state["block"].zero_()
        if state["seen"] - state["start"] == (count := _BLOCKS * state["length"]):
            common = state["total"].square().sum() / count
            between = (state["block squares"] / state["length"] - common) / (_BLOCKS - 1)
            single = (state["squares"] - common) / (count - 1)
            # Gradients that hardly vary over a whole epoch have not begun to mix.
            state["time"] = torch.where(
                single > 1e-9 * common / count, between / single, state["length"]
            ).clamp(min=1)
            for name in ("total", "squares", "block squares"):
                state[name].zero_()
            state["start"], state["length"] = state["seen"], state["seen"] // _BLOCKS
    return state["time"]


class MirrorDescent(Averaging):
    """Mirror descent on all weights together, with the average of the iterates as output.

        w ← the x in the domain that minimises μ_t·gᵀx + D(x, w)

    D is the Bregman divergence of the mirror map. Below, ϱ is the domain's extent and G the largest gradient,
    both in the mirror's norms. A subclass may replace `direction` or `step_size`.

    Assumes: a convex risk. Samples may depend on each other. Its bounds need a bounded domain, bounded
        gradients and a stream that mixes.
    Source: Duchi, Agarwal, Johansson and Jordan (2012), "Ergodic mirror descent".

    Args:
        params: The parameters, in one group.
        lr: By default ϱ/√2 for adagrad, ϱ/(2G) for inverse_sqrt, and ϱ/(G√steps) for constant.
        mirror: The map. entropic needs the simplex or the ℓ₁ ball, and lq the ℓ₁ ball or no domain.
        domain: The set that weights stay in. With only a radius, it is the Euclidean ball.
        radius: Of the ball, or the simplex's sum. With only a domain, it is 1.
        box: In place of those, keep each weight within [low, high].
        q: Of the lq map. By default 1 + 1/ln(weights), which behaves like ℓ₁.
        schedule: μ_t is lr/√Σ‖g‖², lr/√(τt) or lr/√(2τ − 1). By default it is the first, adagrad, unless
            there is a mixing time, no bounded domain, or a model that several agents' optimizers share.
        mixing_time: τ, in steps. known takes the stream's own, and online estimates it from the gradients.
        gain: Multiplies the step size, also a default one.
        average: Whether training measures and returns the average rather than the last iterate.
    """

    def __init__(
        self,
        params: Iterable[Any] = (),
        lr: float | None = None,
        mirror: Literal["euclidean", "entropic", "lq"] = "euclidean",
        domain: Literal["ball", "l1_ball", "simplex"] | None = None,
        radius: float | None = None,
        box: tuple[float, float] | None = None,
        q: float | None = None,
        schedule: Literal["adagrad", "inverse_sqrt", "constant"] | None = None,
        mixing_time: float | Literal["known", "online"] = 1,
        gain: float = 1.0,
        average: bool = True,
    ) -> None:
        if type(self).update is not Averaging.update:
            raise SettingError(
                f"{type(self).__name__}.update would never be called, since MirrorDescent moves all "
                "weights at once. Replace step_size or direction instead."
            )
        if schedule is not None:
            checks.choice("optimizer.schedule", schedule, ("adagrad", "inverse_sqrt", "constant"))
        if isinstance(mixing_time, str):
            checks.choice("optimizer.mixing_time", mixing_time, ("known", "online"))
        elif checks.positive("optimizer.mixing_time", mixing_time) < 1:
            raise SettingError(f"optimizer.mixing_time must be at least 1, got {mixing_time!r}")
        if schedule in ("adagrad", "constant") and mixing_time not in (
            (1,) if schedule == "adagrad" else {mixing_time} - {"online"}
        ):
            raise SettingError(f"optimizer.mixing_time {mixing_time!r} needs optimizer.schedule inverse_sqrt")
        shape = {"mirror": mirror, "domain": domain, "radius": radius, "box": box, "q": q}
        pace = {
            "schedule": schedule,
            "mixing_time": mixing_time,
            "gain": checks.positive("optimizer.gain", gain),
        }
        super().__init__(params, lr, average=average, **shape, **pace)
        if len(self.param_groups) > 1:
            raise SettingError("MirrorDescent moves all weights together, so it takes a single group")
        self.mirror()

    def constraint(self) -> Constraint | None:
        return domain_of(*(self.param_groups[0][name] for name in ("domain", "radius", "box")))

    def mirror(self) -> Mirror:
        return mirror_of(self.param_groups[0]["mirror"], self.constraint(), self.param_groups[0]["q"])

    def default_schedule(self) -> str:
        """AdaGrad does best in the gallery, but it has no use for τ and needs a bounded domain."""
        is_bounded = math.isfinite(self.mirror().extent(2))
        return "adagrad" if is_bounded and self.param_groups[0]["mixing_time"] == 1 else "inverse_sqrt"

    def direction(self, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        """What to step along, from all of the gradient as one vector."""
        return gradient

    def step_size(self, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Any:
        """μ_t, for a step along this direction."""
        lr, time = group["gain"] * group["lr"], group["mixing_time"]
        if time == "known":
            raise SettingError("Outside fedsgd's training, optimizer.mixing_time must be a number or online")
        if (group["schedule"] or self.default_schedule()) == "adagrad":
            state["sum"] = state.get("sum", 0) + self.mirror().dual_norm(gradient).square()
            return lr * torch.where(state["sum"] > 0, state["sum"].rsqrt(), 0)
        if time == "online":
            step = lr * (_autocorrelation_time(gradient, state) * group["step"]).rsqrt()
            state["last"] = torch.minimum(state.get("last", step), step)
            return state["last"]
        return (
            lr / (2 * time - 1) ** 0.5
            if group["schedule"] == "constant"
            else lr / (time * group["step"]) ** 0.5
        )

    def _move_all(self) -> None:
        (group,) = self.param_groups
        params = [param for param in group["params"] if param.grad is not None]
        if params:
            gradient, state = join([param.grad for param in params]), self.state[params[0]]
            gradient = self.direction(gradient, state, group)
            w = self.mirror().move(join(params), gradient, self.step_size(gradient, state, group), state)
            for param, value in zip(params, split(w, [param.shape for param in params]), strict=True):
                param.copy_(value)
