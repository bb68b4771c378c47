"""What theory, a sweep and checkpoints add to a whole call, with its kernel cached."""

import io
import math
import tempfile
from contextlib import redirect_stderr
from functools import partial
from typing import Any

from sklearn import linear_model

import fedsgd
from benchmarks.problems import table
from benchmarks.report import Cases, Options, Row, versus
from benchmarks.timing import Job, job, seconds_of, train
from fedsgd.datamodules import Arrays
from fedsgd.models import LogisticRegression
from fedsgd.optim import GradientDescent

# Each with about a second's worth of steps.
_LMS = "--model LinearRegression --data SyntheticLinear --data.features 10 --runs 100 --steps 400000"
_NETWORK = "--data.agents 100 --cooperation Diffusion --runs 20 --steps 30000"
WITH_THEORY = {
    "LMS": _LMS,
    "logistic on 20,000 rows": "--data.rows 20000 --data.features 100 --runs 10 --steps 1000000",
    "FedAvg": "--data.agents 100 --cooperation Federated --cooperation.local_steps 5 --runs 20 --steps 8000",
    "diffusion": _NETWORK,
}
STEP_SIZES = [0.001 * number for number in range(1, 7)]


def _job(flags: str, seconds: float) -> Job:
    arguments = job(flags)
    return arguments | {"steps": math.ceil(arguments["steps"] * seconds)}


def _theory(flags: str, seconds: float) -> Row:
    def took(**changes: Any) -> float:  # On new data, of which nothing is known yet.
        return seconds_of(lambda: train(_job(flags, seconds), **changes))

    return versus("no metrics", took(metrics=[]), took(), "s")


def _analysis() -> Row:
    features, labels, _ = table(20_000, 100)
    fit = linear_model.LogisticRegression(alpha=0.01 * len(labels), fit_intercept=False, tol=1e-10).fit
    own = seconds_of(lambda: fedsgd.analyze(LogisticRegression(0.01, bias=False), Arrays(features, labels)))
    return versus("scikit-learn's optimum", seconds_of(partial(fit, features, labels)), own, "s")


def _fusion() -> Row:
    features, labels, _ = table(20_000, 100)
    fused = job("--model LinearRegression --cooperation LeastSquaresFusion --steps 1")
    own = seconds_of(lambda: train(fused, data=Arrays(features, labels, agents=50), metrics=[]))
    pooled = seconds_of(partial(linear_model.Ridge(0.01 * len(labels)).fit, features, labels))
    return versus("scikit-learn's ridge", pooled, own, "s")


def _sweep(seconds: float) -> Row:
    arguments = _job(_LMS, seconds / len(STEP_SIZES))
    singly = seconds_of(lambda: [train(arguments, optimizer=GradientDescent(lr=lr)) for lr in STEP_SIZES], 1)
    with redirect_stderr(io.StringIO()):
        swept = partial(fedsgd.sweep, **arguments, sweep={"optimizer.lr": STEP_SIZES}, verbose=False)
        return versus("separate calls", singly, seconds_of(swept, 1), "s")


def _in_a_folder(arguments: Job, **changes: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return seconds_of(partial(train, arguments, out=folder, **changes), 1)


def _checkpoints(seconds: float) -> Row:
    arguments = _job(_NETWORK, seconds) | {"metrics": ["msd"]}
    bare = seconds_of(partial(train, arguments))
    return versus("no folder", bare, _in_a_folder(arguments, checkpoint_seconds=0), "s")


def _resuming(seconds: float) -> Row:
    arguments = _job(_NETWORK, seconds) | {"metrics": ["msd"]}
    with tempfile.TemporaryDirectory() as folder:
        train(arguments, out=folder)
        resumed = seconds_of(
            partial(train, arguments, steps=2 * arguments["steps"], out=folder, resume=True), 1
        )
    return versus("a new run as long", _in_a_folder(arguments), resumed, "s")


def studies(options: Options) -> Cases:
    seconds = options.seconds
    cases: Cases = {
        f"theory and metrics, {name}": partial(_theory, flags, seconds) for name, flags in WITH_THEORY.items()
    }
    return cases | {
        "analyze, logistic on 20,000 rows": _analysis,
        "LeastSquaresFusion of 50 agents": _fusion,
        f"a sweep of {len(STEP_SIZES)} step sizes": partial(_sweep, seconds),
        "a folder, with a checkpoint at every block": partial(_checkpoints, seconds),
        "resuming": partial(_resuming, seconds),
    }
