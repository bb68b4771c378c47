"""A user's own optimizer: against the same rule built in, and against a plain PyTorch loop."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.plain_loop import plain_loop
from benchmarks.problems import table
from benchmarks.report import Cases, Options, Row, versus
from benchmarks.timing import Speed, in_turns, speed
from fedsgd.cooperation import SCAFFOLD, Alone, Centralized, Cooperation, DIGing, Federated, TokenWalk
from fedsgd.datamodules import Arrays
from fedsgd.models import LogisticRegression
from fedsgd.optim import GradientDescent, Optimizer

FEATURES, ROWS, AGENTS = 20, 10_000, 50


class SignMomentum(Optimizer):
    def __init__(self, params: Any, lr: float = 0.001, beta: float = 0.9) -> None:
        super().__init__(params, lr, beta=beta)

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state["momentum"] = torch.zeros_like(param)
        state["momentum"].lerp_(grad, 1 - group["beta"])
        param -= group["lr"] * state["momentum"].sign()


class Descent(Optimizer):
    def update(self, param: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        param -= group["lr"] * grad


class HeavyBall(Optimizer):
    def update(self, param: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        state["velocity"] = 0.9 * state["velocity"] + grad if state else grad.clone()
        param -= group["lr"] * state["velocity"]


TWINS = {
    Descent: ("GradientDescent", GradientDescent),
    HeavyBall: ("torch's SGD", partial(torch.optim.SGD, momentum=0.9)),
}


def _speed(optimizer: Any, cooperation: Cooperation, seconds: float) -> Speed:
    features, labels, _ = table(ROWS, FEATURES)
    arguments = {
        "model": LogisticRegression(),
        "data": Arrays(features, labels, agents=AGENTS),
        "optimizer": partial(optimizer, lr=0.001),
        "cooperation": cooperation,
        "steps": 3 * 10**6 // (1 if isinstance(cooperation, TokenWalk) else AGENTS),
    }
    return speed(arguments, seconds)


@cache
def _in_a_loop(seconds: float) -> float:
    features, labels = map(torch.from_numpy, table(ROWS, FEATURES)[:2])
    return plain_loop(LogisticRegression(features=FEATURES), SignMomentum, features, labels, seconds)


def _against_loop(cooperation: Cooperation, seconds: float) -> Row:
    found = _speed(SignMomentum, cooperation, seconds)
    return versus("PyTorch loop", _in_a_loop(seconds), found.ns) | found.compiling()


def _against_twin(rule: Any, cooperation: Cooperation, seconds: float) -> Row:
    name, twin = TWINS[rule]
    built_in, own = in_turns(
        seconds, lambda x: _speed(twin, cooperation, x).ns, lambda x: _speed(rule, cooperation, x).ns
    )
    return versus(name, built_in, own, target=0.9)  # Equal, but for the timer's noise.


def user_rule(options: Options) -> Cases:
    cases: Cases = {}
    cooperation: Cooperation
    for rule in TWINS:
        for cooperation in (Federated(5, 0.2), TokenWalk()):
            name = f"{rule.__name__} under {type(cooperation).__name__}"
            cases[name] = partial(_against_twin, rule, cooperation, options.seconds)
    for cooperation in (Alone(), Centralized(), Federated(5, 0.2), SCAFFOLD(5, 0.2), TokenWalk(), DIGing()):
        name = f"SignMomentum under {type(cooperation).__name__}"
        cases[name] = partial(_against_loop, cooperation, options.seconds)
    return cases
