"""The base class on which a new rule is one short method."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.errors import SettingError
from fedsgd.optim.constraints import Constraint


class _WaitsForParameters(type):
    """`Rule(lr=0.1)`, with no parameters, gives a factory that training calls for each learner."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs) if args or "params" in kwargs else partial(cls, **kwargs)


class Optimizer(torch.optim.Optimizer, metaclass=_WaitsForParameters):
    """A base for rules. A subclass writes `update`, and passes its own settings to this one by name.

    `group["step"]` counts steps from 1. In fedsgd's training it is the run's step, even where samples are
    missing or the optimizer's state is reset.

    Args:
        params: The parameters or groups of them.
        lr: The step size. If it is None, training picks a safe one from the problem.
    """

    def __init__(self, params: Iterable[Any] = (), lr: float | None = None, **defaults: Any) -> None:
        if isinstance(params, int | float):
            raise SettingError(f"Give the step size by name, as {type(self).__name__}(lr={params})")
        if defaults and type(self).__init__ is Optimizer.__init__:
            raise SettingError(
                f"{type(self).__name__} has no setting {next(iter(defaults))!r}. "
                "A rule takes settings other than lr by naming them in an __init__ of its own."
            )
        lr = None if lr is None else checks.positive("optimizer.lr", lr)
        super().__init__(params, {"lr": lr, "step": 0, **defaults})

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        """Change `param` in place. `state` is this parameter's own dict, empty at first."""
        raise NotImplementedError(f"{type(self).__name__} must define update(param, grad, state, group)")

    def constraint(self) -> Constraint | None:
        """The set that all parameters together are projected on after each step."""
        return None

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if group["lr"] is None:
                raise SettingError(f"Outside fedsgd's training, {type(self).__name__} needs an lr")
            group["step"] += 1
        self._note_iterate()
        self._move_all()
        return loss

    def _note_iterate(self) -> None:
        pass

    def _move_all(self) -> None:
        """One step of all parameters. A rule that treats them as one vector replaces this, not `update`."""
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    returned = self.update(param, param.grad, self.state[param], group)  # type: ignore[func-returns-value]
                    if returned is not None and returned is not param:
                        raise SettingError(
                            f"{type(self).__name__}.update must change `param` in place, and return nothing"
                        )
        if constraint := self.constraint():
            constraint.project_([param for group in self.param_groups for param in group["params"]])


class GradientDescent(Optimizer):
    """The plain step. With sampled gradients this is SGD, and on least squares it is LMS.

        w ← w − lr·g

    Assumes: a smooth risk, and lr < 2/δ for its largest curvature δ. Noise lowers that limit, and leaves a
        mean square error of O(lr).
    Source: Robbins and Monro (1951), "A stochastic approximation method".
    """

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        param.sub_(grad, alpha=group["lr"])
