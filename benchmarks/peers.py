"""What users would otherwise pick: scikit-learn's SGD, a plain PyTorch loop and pfl."""

import json
import math
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import SGDClassifier
from sklearn.preprocessing import normalize

from benchmarks import pfl_fedavg, workloads
from benchmarks.plain_loop import plain_loop
from benchmarks.problems import table
from benchmarks.report import Cases, Options, Row, Unavailable, needed, versus
from benchmarks.timing import in_turns, lasting, seconds_of, speed, train
from fedsgd.datamodules import Arrays
from fedsgd.models import MLP, LogisticRegression
from fedsgd.optim import GradientDescent
from fedsgd.samplers import MiniBatch, Sampler, Shuffled

ROOT = Path(__file__).resolve().parents[1]


def _scikit_learn(
    features: Any, labels: np.ndarray, sampler: Sampler, l2: float, lr: float, seconds: float
) -> Row:
    """Logistic SGD at a constant step. The last points are the risks after two epochs."""

    def fit(epochs: int) -> SGDClassifier:
        settings = {"alpha": l2, "learning_rate": "constant", "eta0": lr, "fit_intercept": False}
        return SGDClassifier("log_loss", max_iter=epochs, tol=None, random_state=0, **settings).fit(
            features, labels
        )

    def risk(weights: np.ndarray) -> float:
        return float(np.logaddexp(0, -labels * (features @ weights)).mean() + l2 / 2 * weights @ weights)

    arguments = {
        "model": LogisticRegression(l2=l2, bias=False),
        "data": Arrays(features, labels),
        "sampler": sampler,
        "optimizer": GradientDescent(lr=lr),
        "steps": 10**8 // features.shape[1],
    }

    def fitting(seconds: float) -> float:
        epochs, took = lasting(seconds, lambda epochs: seconds_of(partial(fit, epochs), repeats=1))
        return took / epochs / len(labels) * 1e9

    theirs, own = in_turns(seconds, fitting, lambda seconds: speed(arguments, seconds).ns)
    weights = train(arguments, steps=2 * len(labels), metrics=[]).model.weight
    return versus("scikit-learn", theirs, own) | {
        "baseline last": risk(fit(2).coef_[0]),
        "fedsgd last": risk(torch.as_tensor(weights).detach().numpy()),
    }


def _dense(features: int, sampler: Sampler, seconds: float) -> Row:
    inputs, labels, _ = table(10_000, features)
    return _scikit_learn(inputs, labels, sampler, 0.01, 0.2 / features, seconds) | {"target": 2}


def _news20(options: Options) -> Row:
    """The first ten newsgroups against the rest, on rows of unit length."""
    path = needed(options.data and options.data / "libsvm" / "news20.bz2", "--data with libsvm/news20.bz2")
    features, groups = load_svmlight_file(path)
    features = normalize(features)
    # scikit-learn's SGD takes no other indices.
    features.indices, features.indptr = features.indices.astype(np.int32), features.indptr.astype(np.int32)
    labels = np.where(groups <= 10, 1.0, -1.0)
    return _scikit_learn(features, labels, MiniBatch(), 1e-4, 0.1, options.seconds)


def _loop(make_model: Any, features: int, optimizer: Any, batch: int, seconds: float) -> Row:
    model, make_optimizer = make_model(features=features), partial(optimizer, lr=0.001)
    inputs, labels = map(torch.from_numpy, table(10_000, features)[:2])
    inputs = inputs.to(next(model.parameters()).dtype)
    labels = (labels > 0).long() if isinstance(model, MLP) else labels
    arguments = {"model": model, "data": Arrays(inputs, labels), "optimizer": make_optimizer}
    own = speed(arguments | {"sampler": MiniBatch(batch), "steps": 10**7 // features // batch}, seconds)
    return versus("PyTorch loop", plain_loop(model, make_optimizer, inputs, labels, seconds, batch), own.ns)


def _pfl(options: Options) -> Row:
    if (
        options.pfl is None
        or subprocess.run([options.pfl, "-c", "import pfl"], capture_output=True).returncode
    ):
        raise Unavailable("it needs --pfl with a Python 3.12 that has pfl and torch")
    sizes, rounds = pfl_fedavg.SIZES, 1 + math.ceil(5 * options.seconds)
    command = [options.pfl, "-m", "benchmarks.pfl_fedavg", str(rounds)]
    output = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    took, last = json.loads(output.splitlines()[-1])
    arguments, updates = workloads.fedavg(**sizes), rounds * sizes["cohort"] * sizes["local_steps"]
    return versus("pfl", took / updates * 1e9, speed(arguments | {"steps": 10_000}, options.seconds).ns) | {
        "baseline last": last,
        "fedsgd last": train(arguments, steps=rounds).summary["final"]["distance"],
    }


def peers(options: Options) -> Cases:
    seconds, network = options.seconds, partial(MLP, 128, task="multiclass", classes=2)
    return {
        "dense logistic, 20 features": partial(_dense, 20, MiniBatch(), seconds),
        "dense logistic, 20 features, shuffled": partial(_dense, 20, Shuffled(), seconds),
        "dense logistic, 500 features": partial(_dense, 500, MiniBatch(), seconds),
        "sparse logistic, news20": partial(_news20, options),
        "logistic, 20 features": partial(_loop, LogisticRegression, 20, torch.optim.SGD, 1, seconds),
        "MLP(128) with Adam, batch 32": partial(_loop, network, 784, torch.optim.Adam, 32, seconds),
        "fedavg": partial(_pfl, options),
    }
