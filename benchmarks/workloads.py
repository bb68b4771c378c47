"""The baselines' workloads, on the same data, as arguments of `fedsgd.train`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.problems import lms_step, table
from fedsgd.cooperation import Diffusion, Federated, TokenWalk
from fedsgd.datamodules import Arrays, SyntheticLinear
from fedsgd.models import LinearRegression, LinearSVM, LogisticRegression, SoftmaxRegression
from fedsgd.optim import GradientDescent, ProjectedSubgradient
from fedsgd.samplers import Bernoulli, MiniBatch
from fedsgd.training import MSD


def _on_table(*shape: int) -> dict[str, Any]:
    features, labels, truth = table(*shape)
    agents = shape[0] if len(shape) == 3 else 1
    data = Arrays(features.reshape(-1, shape[-1]), labels.ravel(), agents=agents, partition="contiguous")
    return {"data": data, "metrics": {"distance": MSD(torch.from_numpy(truth))}}


def _logistic() -> dict[str, Any]:
    return {"model": LogisticRegression(l2=0.01, bias=False), "optimizer": GradientDescent(lr=0.01)}


def stream(features: int, rows: int) -> dict[str, Any]:
    return _on_table(rows, features) | _logistic()


def montecarlo(features: int) -> dict[str, Any]:
    truth: np.ndarray = table(1, features)[2]
    return {
        "model": LinearRegression(bias=False),
        "data": SyntheticLinear(truth=truth.tolist(), noise_variance=0.01),
        "sampler": Bernoulli(0.5),
        "optimizer": GradientDescent(lr=lms_step(features)),
        "metrics": {"distance": MSD(torch.from_numpy(truth))},
    }


def token(agents: int, rows: int, features: int) -> dict[str, Any]:
    return _on_table(agents, rows, features) | {
        "model": LinearSVM(bias=False),
        "optimizer": ProjectedSubgradient(lr=0.05, radius=5),
        "cooperation": TokenWalk("ring"),
    }


def fedavg(agents: int, rows: int, features: int, cohort: int, local_steps: int) -> dict[str, Any]:
    return (
        _on_table(agents, rows, features)
        | _logistic()
        | {"cooperation": Federated(local_steps, cohort / agents)}
    )


def diffusion(agents: int, rows: int, features: int) -> dict[str, Any]:
    return _on_table(agents, rows, features) | _logistic() | {"cooperation": Diffusion("ring")}


def softmax(
    agents: int, rows: int, features: int, classes: int, batch: int, local_steps: int
) -> dict[str, Any]:
    generator = np.random.default_rng(0)
    inputs = generator.normal(size=(agents * rows, features)).astype(np.float32)
    labels = (inputs @ generator.normal(size=(features, classes))).argmax(-1)
    return {
        "model": SoftmaxRegression(bias=False).float(),
        "data": Arrays(inputs, labels, agents=agents, partition="contiguous"),
        "sampler": MiniBatch(batch),
        "optimizer": GradientDescent(lr=0.01),
        "cooperation": Federated(local_steps),
        "metrics": {"distance": MSD(torch.zeros(classes * features))},
    }


WORKLOADS: dict[str, Callable[..., dict[str, Any]]] = {
    w.__name__: w for w in (stream, montecarlo, token, fedavg, diffusion, softmax)
}
