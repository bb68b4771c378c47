"""More cores against one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import pandas as pd
import torch

from benchmarks import workloads
from benchmarks.report import Cases, Options, Row, Unavailable, versus
from benchmarks.timing import Job, in_turns, job, speed
lazy from benchmarks.processes import compare

JOBS = {
    "stream, 2 runs": lambda: workloads.stream(20, 10_000) | {"runs": 2, "steps": 10**6},
    "montecarlo, 1,000 runs": lambda: workloads.montecarlo(10) | {"runs": 1000, "steps": 3000},
    "token, 50 runs": lambda: workloads.token(50, 50, 500) | {"runs": 50, "steps": 10_000},
    "fedavg, 10 runs": lambda: workloads.fedavg(1000, 50, 20, 100, 10) | {"runs": 10, "steps": 1000},
    "diffusion, 20 runs": lambda: workloads.diffusion(100, 50, 20) | {"runs": 20, "steps": 3000},
    "softmax, 4 runs": lambda: workloads.softmax(10, 200, 784, 10, 32, 5) | {"runs": 4, "steps": 30},
    "MLP, 4 runs": lambda: job("--model MLP --sampler.batch_size 8 --runs 4 --steps 5000"),
}


@contextmanager
def _on(processors: Sequence[int], count: int) -> Iterator[None]:
    """Threads that start inside inherit the cores."""
    if len(processors) < 2:
        raise Unavailable("it needs two cores, and a system that can pin a process to them")
    before, threads = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, processors[:count])
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        os.sched_setaffinity(0, before)


def _compare(name: str, options: Options) -> Row:
    arguments: Job = JOBS[name]()

    def on(count: int, seconds: float) -> float:
        with _on(options.processors, count):
            return speed(arguments, seconds).ns

    one, two = in_turns(options.seconds, partial(on, 1), partial(on, 2))
    return versus("one core", one, two, target=1.8)


def _processes(options: Options) -> pd.DataFrame:
    return compare(options.seconds)


def cores(options: Options) -> Cases:
    return {name: partial(_compare, name, options) for name in JOBS}


def processes(options: Options) -> Cases:
    return {"processes": partial(_processes, options)}
