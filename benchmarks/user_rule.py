"""Times a user's own optimizer under every cooperation, beside a plain PyTorch loop."""

import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import fedsgd
from benchmarks.baselines import table
from fedsgd.cooperation import SCAFFOLD, Alone, Centralized, DIGing, Federated, TokenWalk
from fedsgd.datamodules import Arrays
from fedsgd.models import LogisticRegression
from fedsgd.optim import Optimizer

FEATURES, ROWS, AGENTS = 20, 10_000, 50


class SignMomentum(Optimizer):
    def __init__(self, params: Any, lr: float = 0.001, beta: float = 0.9) -> None:
        super().__init__(params, lr, beta=beta)

    def update(self, param: Tensor, grad: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state["momentum"] = torch.zeros_like(param)
        state["momentum"].lerp_(grad, 1 - group["beta"])
        param -= group["lr"] * state["momentum"].sign()


def _plain_loop(features: Tensor, labels: Tensor, steps: int = 10_000) -> float:
    """Nanoseconds an update, with the rows drawn beforehand and no DataLoader."""
    model = LogisticRegression(features=FEATURES)
    optimizer = SignMomentum(model.parameters())
    rows = torch.randint(ROWS, (steps,)).tolist()
    started = time.perf_counter()
    for row in rows:
        optimizer.zero_grad()
        model.loss(model(features[row : row + 1]), labels[row : row + 1]).backward()
        optimizer.step()
    return (time.perf_counter() - started) / steps * 1e9


def compare(seconds: float) -> Iterator[dict[str, Any]]:
    features, labels = map(torch.from_numpy, table(ROWS, FEATURES)[:2])
    plain = min(_plain_loop(features, labels) for _ in range(2))
    updates_a_step = {
        Alone(): AGENTS,
        Centralized(): AGENTS,
        Federated(5, 0.2): AGENTS,
        SCAFFOLD(5, 0.2): AGENTS,
        TokenWalk(): 1,
        DIGing(): AGENTS,
    }
    for cooperation, updates in updates_a_step.items():
        summary = fedsgd.train(
            LogisticRegression(),
            Arrays(features, labels, agents=AGENTS),
            optimizer=SignMomentum,
            cooperation=cooperation,
            steps=int(seconds * 1e7 / updates),
            engine="fused",
            device="cpu",
            metrics=["msd"],
            verbose=False,
        ).summary
        nanoseconds = summary["seconds"]["train"] / summary["updates"] * 1e9
        yield {
            "cooperation": type(cooperation).__name__,
            "plain loop ns": plain,
            "fedsgd ns": nanoseconds,
            "ratio": plain / nanoseconds,
            "compile s": summary["seconds"]["compile"],
        }
