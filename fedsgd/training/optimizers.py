"""Puts any `torch.optim.Optimizer` to work on a flat vector of weights."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedsgd.engines import Draw, draw
from fedsgd.engines.torch_draws import drawing_from
from fedsgd.engines.watch import Watch
from fedsgd.errors import FedSGDError, SettingError
from fedsgd.objective import FlatModel, join, split
from fedsgd.optim import Averaging, Optimizer

Factory = Callable[[list[nn.Parameter]], torch.optim.Optimizer]
# What the user has noted on each parameter.
Attributes = Sequence[dict[str, Any]]
# The values that a scheduler gives each parameter group for one step.
Settings = Sequence[dict[str, Any]]


class _CopiesOf:
    """A factory from an optimizer that was built on the model's own parameters."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: Any) -> None:
        self.optimizer = optimizer
        self.originals = (
            [p for p in model.parameters() if p.requires_grad] if isinstance(model, nn.Module) else []
        )
        held = {id(p) for group in optimizer.param_groups for p in group["params"] if p.requires_grad}
        if not held <= set(map(id, self.originals)):
            raise SettingError("The optimizer holds parameters that are not the model's")
        if "step" in vars(optimizer):
            raise SettingError(
                "The optimizer has a scheduler attached; give that as scheduler=partial(Scheduler, …)"
            )

    def __call__(self, params: list[nn.Parameter]) -> torch.optim.Optimizer:
        # Copying the optimizer itself would lose every attribute but its state and groups.
        twin = object.__new__(type(self.optimizer))
        replaced: dict[int, Any] = {id(old): new for old, new in zip(self.originals, params, strict=True)}
        vars(twin).update(copy.deepcopy(vars(self.optimizer), replaced))
        return twin


def as_factory(optimizer: Any, model: Any) -> Factory:
    if isinstance(optimizer, torch.optim.Optimizer):
        return _CopiesOf(optimizer, model)
    if not callable(optimizer):
        raise SettingError(f"optimizer must be an optimizer, or make one from parameters; got {optimizer!r}")
    return optimizer


def _parameters(w: Tensor, shapes: Sequence[torch.Size], attributes: Attributes) -> list[nn.Parameter]:
    params = [nn.Parameter(piece.clone()) for piece in split(w, shapes)]
    for param, noted in zip(params, attributes, strict=True):
        vars(param).update(noted)
    return params


def _refuse_ties_to(model: nn.Module, factory: Factory, optimizer: torch.optim.Optimizer) -> None:
    """Each learner has parameters of its own, so code that names the model's would act on nothing."""
    reached, made_from = (Watch({"optimizer": root}, strict=False) for root in (optimizer, factory))
    for name, param in model.named_parameters():
        if param.requires_grad and (
            param in reached or reached.holds_id_of(param) or made_from.holds_id_of(param)
        ):
            raise SettingError(
                f"The optimizer refers to the model's own parameter {name}, through a closure, a global or "
                "its id, but each agent trains a copy. Use only the parameters that the optimizer is given."
            )


def example_optimizer(factory: Factory, model: FlatModel, given_model: Any) -> torch.optim.Optimizer:
    """One optimizer, built to check its settings and to read them."""
    try:
        with torch.random.fork_rng(devices=[]):
            optimizer = factory(_parameters(model.weights(), model.shapes, model.attributes))
    except FedSGDError:
        raise
    except (ValueError, TypeError) as error:
        raise SettingError(f"optimizer: {error}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise SettingError(f"optimizer must make a torch.optim.Optimizer, got {optimizer!r}")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise SettingError(
            f"{type(optimizer).__name__} evaluates the loss itself, but cooperations hand it only a gradient"
        )
    if isinstance(given_model, nn.Module):
        _refuse_ties_to(given_model, factory, optimizer)
    return optimizer


def fill_in(group: dict[str, Any], chosen: dict[str, Any]) -> None:
    group.update({name: value for name, value in chosen.items() if group[name] in (None, "known")})


class Stepper:
    """One learner's optimizer, with parameters of its own. `chosen` has the settings left to training."""

    def __init__(
        self,
        factory: Factory,
        shapes: tuple[torch.Size, ...],
        attributes: Attributes,
        chosen: dict[str, Any],
        w: Tensor,
    ) -> None:
        self.shapes = shapes
        self._latest_draw: tuple[Tensor | int, Tensor | int] = -1, 0
        self.params = _parameters(w, shapes, attributes)
        self.optimizer = factory(self.params)
        for group in self.optimizer.param_groups if isinstance(self.optimizer, Optimizer) else ():
            fill_in(group, chosen)
            # Training averages the cooperation's output instead.
            if isinstance(self.optimizer, Averaging):
                group["average"] = False

    def _next_draw(self, slot: Tensor | int, step: Tensor) -> Draw:
        """One step of the run may hold several calls, and they are counted."""
        latest_step, count = self._latest_draw
        self._latest_draw = step.clone(), (step == latest_step) * (count + 1)
        return draw("optimizer", slot, step).at(self._latest_draw[1])

    def __call__(
        self, w: Tensor, gradient: Tensor, step: Tensor, settings: Settings, slot: Tensor | int
    ) -> Tensor:
        optimizer = self.optimizer
        with torch.no_grad():
            for param, value, slope in zip(
                self.params, split(w, self.shapes), split(gradient, self.shapes), strict=True
            ):
                param.copy_(value)
                param.grad = slope.clone()
        for group, values in zip(optimizer.param_groups, settings, strict=False):
            group.update(values)
        for group in optimizer.param_groups if isinstance(optimizer, Optimizer) else ():
            group["step"] = step.item() - 1
        with drawing_from(lambda: self._next_draw(slot, step)):
            optimizer.step()
        for group, values in zip(optimizer.param_groups, settings, strict=False):
            if "lr" in values and group["lr"] is not values["lr"]:
                raise SettingError("The optimizer changes its own lr, so it cannot also have a scheduler")
        for param in self.params:
            param.grad = None
        # torch's own optimizers count steps in float32, which stops at 2**24.
        is_torchs = any(cls.__module__.startswith("torch.") for cls in type(optimizer).__mro__[:-2])
        for state in optimizer.state.values() if is_torchs else ():
            if isinstance(state, dict) and getattr(state.get("step"), "dtype", None) == torch.float32:
                state["step"] = state["step"].double()
        return join([param.detach() for param in self.params])
