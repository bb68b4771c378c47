"""Federated methods that change the server's step. Δ is the fused change of a round."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.cooperation.federated import Federated
from fedsgd.errors import SettingError
from fedsgd.optim import Optimizer


class _OwnServer(Federated):
    def __init__(self, momentum: float = 0.9, **kwargs: Any) -> None:
        if kwargs.get("server_optimizer"):
            raise SettingError(f"{type(self).__name__} has its own server_optimizer; Federated takes any")
        super().__init__(**kwargs)
        self.momentum = checks.below_one("cooperation.momentum", momentum)


class FedAvgM(_OwnServer):
    """FedAvg with momentum on the server.

        m ← momentum·m + Δ
        w ← w + server_lr·m

    Source: Hsu, Qi and Brown (2019), "Measuring the effects of non-identical data distribution for federated
        visual classification".

    Args:
        momentum: At 0 the method is FedAvg.
    """

    def __init__(self, momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(momentum, **kwargs)

    def server_rule(self) -> Any:
        return partial(torch.optim.SGD, lr=self.server_lr, momentum=self.momentum)

    def server_gain(self) -> float:
        return self.server_lr / (1 - self.momentum)


class _Scaled(Optimizer):
    def __init__(
        self, params: Iterable[Any], lr: float, momentum: float, epsilon: float, rule: Callable
    ) -> None:
        super().__init__(params, lr, momentum=momentum, epsilon=epsilon, rule=rule)

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        state["m"] = group["momentum"] * state.get("m", 0) + (1 - group["momentum"]) * grad
        state["v"] = group["rule"](state.get("v", group["epsilon"] ** 2), grad.square())
        param -= group["lr"] * state["m"] / (state["v"].sqrt() + group["epsilon"])


class FedAdagrad(_OwnServer):
    """FedAvg with a server that scales each weight's step by its changes so far.

        m ← momentum·m + (1 − momentum)·Δ
        v ← v + Δ²
        w ← w + server_lr·m/(√v + epsilon)

    It starts from m = 0 and v = epsilon², and has no bias correction.

    Source: Reddi et al. (2021), "Adaptive federated optimization".

    Args:
        server_lr: About the most that a weight moves in a round.
        momentum: How much of m is kept.
        epsilon: Changes that are smaller than this are not scaled up.
    """

    def __init__(
        self, server_lr: float = 0.1, momentum: float = 0.9, epsilon: float = 1e-3, **kwargs: Any
    ) -> None:
        super().__init__(momentum, server_lr=server_lr, **kwargs)
        self.epsilon = checks.positive("cooperation.epsilon", epsilon)

    def second_moment(self, v: Tensor | float, square: Tensor) -> Tensor:
        return v + square

    def server_rule(self) -> Any:
        return _Scaled(
            lr=self.server_lr, momentum=self.momentum, epsilon=self.epsilon, rule=self.second_moment
        )  # type: ignore[call-arg]


class FedAdam(FedAdagrad):
    """`FedAdagrad` with a v that forgets.

        v ← decay·v + (1 − decay)·Δ²

    Source: Reddi et al. (2021), "Adaptive federated optimization".

    Args:
        server_lr: About the most that a weight moves in a round.
        decay: How much of v is kept.
    """

    def __init__(self, server_lr: float = 0.01, decay: float = 0.99, **kwargs: Any) -> None:
        super().__init__(server_lr, **kwargs)
        self.decay = checks.below_one("cooperation.decay", decay)

    def second_moment(self, v: Tensor | float, square: Tensor) -> Tensor:
        return self.decay * v + (1 - self.decay) * square


class FedYogi(FedAdam):
    """`FedAdam` with a v that moves by no more than (1 − decay)·Δ².

        v ← v − (1 − decay)·Δ²·sign(v − Δ²)

    Source: Reddi et al. (2021), "Adaptive federated optimization".
    """

    def second_moment(self, v: Tensor | float, square: Tensor) -> Tensor:
        return v - (1 - self.decay) * square * (v - square).sign()
