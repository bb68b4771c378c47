"""The workloads of `stream_baselines`, as arguments of `fedsgd.train`."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.problems import LR, delays, preferences, table, wave
from benchmarks.workloads import stream
from fedsgd.datamodules import Autoregression, Preferences, Process, TimeSeries
from fedsgd.engines import Draw
from fedsgd.models import LinearRegression, Ranking
from fedsgd.optim import GradientDescent
from fedsgd.samplers import AgeChain, Queue, Sampler, Sticky
from fedsgd.training import MSD

_FOLDER = tempfile.TemporaryDirectory()


def _on_rows(sampler: Sampler, features: int, rows: int) -> dict[str, Any]:
    return stream(features, rows) | {"sampler": sampler, "optimizer": GradientDescent(lr=LR)}


def _lms(data: Any, target: np.ndarray) -> dict[str, Any]:
    distance = MSD(torch.from_numpy(target))
    return {
        "model": LinearRegression(bias=False),
        "data": data,
        "optimizer": GradientDescent(lr=LR),
        "metrics": {"distance": distance},
    }


def queue(features: int, rows: int) -> dict[str, Any]:
    return _on_rows(Queue(0.3, 0.3), features, rows)


def sticky(features: int, rows: int) -> dict[str, Any]:
    return _on_rows(Sticky(10), features, rows)


def age(features: int, rows: int) -> dict[str, Any]:
    return _on_rows(AgeChain(2.5), features, rows)


def series(features: int, rows: int) -> dict[str, Any]:
    np.savetxt(path := Path(_FOLDER.name) / "wave.txt", wave(rows + features))
    return _lms(TimeSeries(path, lags=features, standardize=False), np.zeros(features))


def autoregression(features: int) -> dict[str, Any]:
    truth = table(1, features)[2]
    return _lms(Autoregression(matrix=delays(features), truth=truth.tolist(), from_zero=True), truth)


def process(features: int) -> dict[str, Any]:
    truth = torch.from_numpy(table(1, features)[2])

    def transition(h: Tensor, draw: Draw) -> tuple[Tensor, Tensor, Tensor]:
        h = h.tanh() + draw.normal(features)
        return h, h, h @ truth + 0.1 * draw.normal()

    return _lms(Process(transition, initial=np.zeros(features)), truth.numpy())


def ranking(features: int) -> dict[str, Any]:
    parts = _lms(Preferences(pairs=preferences(features)), np.zeros(features))
    return parts | {"model": Ranking(l2=0.01), "optimizer": GradientDescent(lr=10 * LR)}


WORKLOADS = {w.__name__: w for w in (queue, sticky, age, series, autoregression, process, ranking)}
