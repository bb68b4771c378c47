"""Training as a PyTorch tutorial would write it, at its fastest: rows drawn beforehand, and no DataLoader."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks.timing import lasting


def plain_loop(
    model: Any, make_optimizer: Callable, features: Tensor, targets: Tensor, seconds: float, batch: int = 1
) -> float:
    """Nanoseconds an update."""
    optimizer = make_optimizer(model.parameters())

    def run(steps: int) -> float:
        batches = torch.randint(len(features), (steps, batch)).unbind()
        started = time.perf_counter()
        for rows in batches:
            optimizer.zero_grad()
            model.loss(model(features[rows]), targets[rows]).backward()
            optimizer.step()
        return time.perf_counter() - started

    steps, took = lasting(seconds, run, 20)
    return took / steps * 1e9
