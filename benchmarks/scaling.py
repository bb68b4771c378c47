"""How time and memory grow with the job, and with the graph."""

import multiprocessing
import resource
import shlex
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd

import fedsgd
from benchmarks.report import Cases, Options, needed
from benchmarks.timing import job, speed
from fedsgd.cooperation import Diffusion, Federated
from fedsgd.datamodules import SyntheticClasses
from fedsgd.models import LogisticRegression


def _job(rows: int = 1000, features: int = 20, agents: int = 1, **settings: Any) -> dict[str, Any]:
    return {"data": SyntheticClasses(features, rows=rows, agents=agents), "steps": 10**6, **settings}


# What grows, its two sizes, and the job of each.
CASES: dict[str, tuple[int, int, Callable[[int], dict[str, Any]]]] = {
    "steps": (10**6, 10**8, lambda size: _job(steps=size)),
    "rows": (10**5, 10**6, lambda size: _job(rows=size)),
    "features": (200, 2000, lambda size: _job(rows=10**4, features=size)),
    "runs": (1000, 10**4, lambda size: _job(runs=size, steps=10**4)),
    "agents of FedAvg": (
        10**5,
        10**6,
        lambda size: _job(2, agents=size, cooperation=Federated(10, 100 / size), steps=10**5),
    ),
    "the same, without metrics": (
        10**5,
        10**6,
        lambda size: _job(2, agents=size, cooperation=Federated(10, 100 / size), steps=10**5, metrics=[]),
    ),
    "agents of Diffusion": (
        10**4,
        10**5,
        lambda size: _job(2, agents=size, cooperation=Diffusion(), steps=500),
    ),
}


def _peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _measure(name: str, size: int) -> dict[str, float]:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        job = CASES[name][2](size)
        summary = fedsgd.train(
            LogisticRegression(l2=0.01), **job, device="cpu", out=folder, verbose=False
        ).summary
    return {
        "s": time.perf_counter() - started,
        "training s": summary["seconds"]["train"],
        "MB": _peak_megabytes(),
    }


def _growth() -> pd.DataFrame:
    """Whole runs with default metrics and a folder, each in a fresh process. The imports are not timed."""
    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, (*sizes, _) in CASES.items():
            small, large = (pool.submit(_measure, name, size).result() for size in sizes)
            growth = {f"× {key}": large[key] / small[key] for key in small}
            rows.append({"grows": name, "from": sizes[0], "to": sizes[1], **large, **growth})
    return pd.DataFrame(rows)


def _graph_costs(file: Path, seconds: float) -> pd.DataFrame:
    """Logistic SGD by one token and by diffusion, with 5 rows at each agent."""
    graphs = {"ring": "ring --data.agents 50", file.name: shlex.quote(str(file))}
    rows = []
    for method, steps in (("TokenWalk", 10**6), ("Diffusion", 1000)):
        for name, graph in graphs.items():
            flags = f"--data.rows 5 --steps {steps} --cooperation {method} --cooperation.graph {graph}"
            found = speed(job(flags), seconds)
            rows.append({"method": method, "graph": name, **found.summary["graph"], "ns an update": found.ns})
    table = pd.DataFrame(rows)
    on_ring = table.groupby("method")["ns an update"].transform("first")
    return table.assign(**{"× ring": table["ns an update"] / on_ring})


def scaling(options: Options) -> Cases:
    return {"growth": _growth}


def graph(options: Options) -> Cases:
    return {"costs": lambda: _graph_costs(needed(options.graph, "--graph FILE"), options.seconds)}
