"""How long fedsgd takes."""

import atexit
import gc
import io
import math
import os
import shlex
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import fedsgd
from benchmarks.report import Row
from fedsgd.cli.build import build
from fedsgd.cli.settings import gather
from fedsgd.engines.cpu import jit

#: The arguments of `fedsgd.train`.
Job = dict[str, Any]

REPEATS, _TURNS = 2, 5
_PLAIN = "--model LogisticRegression --model.l2 0.01 --optimizer.lr 0.01 --device cpu"
_CLOUDS = "--data SyntheticClasses --data.features 20 --data.rows 50"


def job(flags: str) -> Job:
    """Logistic SGD on 50 rows of 20 features at each agent, but for what these flags of `train` change."""
    settings = gather(shlex.split(f"{_PLAIN} {_CLOUDS * ('--data ' not in flags)} {flags}"))
    del settings["sweep"]
    return build(settings)[0]


def train(arguments: Job, **changes: Any) -> fedsgd.Result:
    settings: Job = {"device": "cpu", "verbose": False, **arguments, **changes}
    with redirect_stderr(io.StringIO()):  # The notes would bury the rows.
        return fedsgd.train(**settings)


def seconds_of(action: Callable[[], Any], repeats: int = REPEATS) -> float:
    """The best of several calls."""
    best = math.inf
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        best = min(best, time.perf_counter() - started)
    return best


def in_turns(seconds: float, *timings: Callable[[float], float]) -> list[float]:
    """The best that each reports, given a share of the seconds. Taking turns, all meet the same noise."""
    rounds = [[timing(seconds / _TURNS) for timing in timings] for _ in range(_TURNS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def lasting(seconds: float, run: Callable[[int], float], count: int = 1) -> tuple[int, float]:
    """A count for which `run` reports at least half of `seconds`, and what it reports.

    The first call may pay for warming up, so it is never the only one.
    """
    took = run(count)
    while True:
        count = max(count, math.ceil(count * seconds / took))
        if (took := run(count)) >= seconds / 2:
            return count, took


@cache
def _warm_up() -> float:
    """The first training in a process sets torch up, which no one row should pay for.

    It returns the seconds that Lightning adds to a training of any length.
    """
    results = [train(job("--data.features 1 --steps 1"), metrics=[]) for _ in range(3)]
    gc.freeze()  # Otherwise a collection now and then walks through all of torch, in the middle of a timing.
    atexit.register(gc.unfreeze)  # Triton would list them as leaks.
    return min(result.summary["seconds"]["train"] for result in results)


@contextmanager
def empty_cache() -> Iterator[None]:
    _warm_up()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FEDSGD_CACHE=folder):
        jit._load.cache_clear()
        yield


class Speed(NamedTuple):
    ns: float
    #: The first and the last training's.
    first: dict[str, Any]
    summary: dict[str, Any]

    def compiling(self) -> Row:
        return {"cold s": self.first["seconds"]["compile"], "warm s": self.summary["seconds"]["compile"]}


def speed(arguments: Job, seconds: float) -> Speed:
    """Without metrics, a folder or Lightning's start. The job's `steps` are a guess at 0.1 s of work."""
    summaries = []

    def run(steps: int) -> float:
        jit._load.cache_clear()  # A warm kernel comes from the disk, as in a new process.
        summaries.append(train(arguments, steps=steps, points=1, metrics=[]).summary)
        return summaries[-1]["seconds"]["train"]

    with empty_cache():
        steps, took = lasting(seconds, run, math.ceil(arguments["steps"] * seconds))
    # A method that takes no gradients counts each agent's step.
    updates = summaries[-1]["updates"] or steps * arguments["data"].agents
    return Speed(max(took - _warm_up(), took / 2) / updates * 1e9, summaries[0], summaries[-1])
