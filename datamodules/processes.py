"""Samples from a process of the user's own."""

import copy
import inspect
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.chains import Mixing
from fedsgd.data import AgentData, Dependent, Rows
from fedsgd.data.dependent import has_settled, long_run
from fedsgd.data.sources import Batch
from fedsgd.engines import Draw, trees
from fedsgd.errors import SettingError
from fedsgd.parts import called_with, wants

_SAMPLE_ROWS, _SAMPLE_VALUES, _SAMPLE_GAP = 2**16, 2**22, 16


def _finite(law: Rows) -> Rows:
    if not (law.features.isfinite().all() and law.targets.isfinite().all()):
        raise SettingError("The process's samples become infinite or NaN, so it has no stationary law")
    return law


class Process(AgentData):
    """Samples from a process of your own. Give `transition`, or subclass and write `start` and `advance`.

    Either function may also take `agent`, and the second `w`, the weights at which the gradient is taken.

    Args:
        transition: (state, draw) → (next state, features, target), for one sample.
        initial: The first state, or a function of a draw that gives it.
        mixing_time: The samples after which the start is mostly forgotten, for a step size that uses it.
        size: The model's number of weights. It is needed only if the process takes `w`.
    """

    def __init__(
        self,
        transition: Any = None,
        initial: Any = 0.0,
        mixing_time: int | None = None,
        size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.transition, self.initial = transition, initial
        self.mixing_time = None if mixing_time is None else checks.count("data.mixing_time", mixing_time)
        self.size = None if size is None else checks.count("data.size", size)

    def start(self, draw: Draw) -> Any:
        if isinstance(self.initial, Tensor | int):
            return torch.as_tensor(self.initial).clone()
        return torch.tensor(checks.numbers("data.initial", self.initial))

    def advance(self, state: Any, draw: Draw) -> tuple[Any, Any, Any]:
        raise SettingError(
            "Process needs a transition function, or a subclass that defines advance(state, draw)"
        )

    def create(self, agents: int | None, seed: int) -> Dependent:
        # Lightning later hangs its Trainer on this module, and that is no part of the step.
        own = copy.copy(self)
        own.trainer = None
        first = self.initial if callable(self.initial) else own.start
        transition = self.transition or own.advance
        try:
            inspect.signature(transition).bind(
                None, None, **{name: None for name in ("agent", "w") if wants(transition, name)}
            )
        except TypeError as error:
            raise SettingError(
                f"A transition takes (state, draw), and may take agent and w: {error}"
            ) from None
        if wants(transition, "w") and self.size is None:
            raise SettingError("The process takes w, so data.size must give the model's number of weights")

        def start(agent: Tensor, draw: Draw) -> Any:
            return called_with(first, draw, agent=agent)

        def advance(state: Any, agent: Tensor, w: Tensor, draw: Draw) -> tuple[Any, Batch]:
            outcome = called_with(transition, state, draw, agent=agent, w=w)
            if not isinstance(outcome, tuple) or len(outcome) != 3:
                raise SettingError("A process's transition must return (next state, features, target)")
            features, target = (
                x if isinstance(x, Tensor) else torch.from_numpy(np.asarray(x)) for x in outcome[1:]
            )
            return outcome[0], (features.reshape(1, *(features.shape or (1,))), target[None])

        agent, w = torch.tensor(0), torch.zeros(self.size or 0, dtype=torch.float64)
        following, (features, _) = advance(state := start(agent, Draw(0)), agent, w, Draw(1))
        if (before := trees.layout(trees.tensors(state))) != (
            after := trees.layout(trees.tensors(following))
        ):
            raise SettingError(
                f"The process's first state, data.initial, must be like the next, but {before} became {after}"
            )
        width = features.numel()
        sample = partial(
            long_run,
            start,
            advance,
            agents=(agents or 1) if wants(first, "agent") or wants(transition, "agent") else 1,
            w=w,
            rows=min(_SAMPLE_ROWS, _SAMPLE_VALUES // width) if not wants(transition, "w") else 0,
        )
        gap, no_risk = max(_SAMPLE_GAP, (self.mixing_time or 0) // 16), ""
        law = _finite(sample(seed=seed, gap=gap))
        if wants(transition, "w"):
            no_risk = "the samples depend on the weights"
        elif not has_settled(law):
            gap *= 32
            law = _finite(sample(seed=seed, gap=gap))
            if not has_settled(law):
                no_risk = "the process did not settle in the runs made to measure it; see data.mixing_time"
        time = self.mixing_time
        return Dependent(
            agents or 1,
            start,
            advance,
            law,
            second_law=partial(sample, seed=seed + 1, gap=gap),
            mixing=None if time is None else lambda: Mixing(np.array([time]), np.array([0.25])),
            follows_weights=wants(transition, "w"),
            no_risk=no_risk,
        )
