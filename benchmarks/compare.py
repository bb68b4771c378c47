"""Times fedsgd beside the JAX baselines, in one process."""

import inspect
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

import fedsgd
from benchmarks import baselines, stream_baselines, stream_workloads, workloads
from fedsgd.cooperation import Diffusion, TokenWalk
from fedsgd.datamodules import SyntheticClasses
from fedsgd.models import LogisticRegression
from fedsgd.optim import GradientDescent

BASELINES = baselines.WORKLOADS | stream_baselines.WORKLOADS
WORKLOADS = workloads.WORKLOADS | stream_workloads.WORKLOADS
REPEATS = 2  # The baseline too takes the better of two calls.


def sizes_of(name: str) -> dict[str, int]:
    return {key: entry.default for key, entry in inspect.signature(BASELINES[name]).parameters.items()}


def compare(name: str, seconds: float, overrides: dict[str, int], device: str) -> dict[str, Any]:
    """Unless `steps` is overridden, it is raised until the baseline takes about `seconds`."""
    sizes = {key: overrides.get(key, value) for key, value in sizes_of(name).items()}
    if "steps" not in overrides:
        trial = baselines.measure(BASELINES[name], **sizes)
        sizes["steps"] = max(
            100, round(sizes["steps"] * seconds / (trial["ns_per_update"] * trial["updates"] * 1e-7)) * 100
        )
    baseline = baselines.measure(BASELINES[name], **sizes)

    steps, runs = sizes.pop("steps"), sizes.pop("runs")
    with tempfile.TemporaryDirectory() as folder:  # So that logging to TensorBoard is timed too.
        settings: dict[str, Any] = {
            "steps": steps,
            "runs": runs,
            "engine": "fused",
            "device": device,
            "verbose": False,
        }
        results = [
            fedsgd.train(**WORKLOADS[name](**sizes), **settings, seed=seed, out=f"{folder}/{seed}")
            for seed in range(REPEATS)
        ]
    first = results[0].summary
    if first["updates"] != baseline["updates"]:
        raise RuntimeError(
            f"{name}: fedsgd made {first['updates']} updates, and the baseline {baseline['updates']}"
        )
    nanoseconds = min(result.summary["seconds"]["train"] for result in results) / first["updates"] * 1e9
    # With one run, the scatter of the curve's second half stands in for the error of its last point.
    curves = results[0].curves
    error = (
        curves["distance_stderr"].iloc[-1] if runs > 1 else curves["distance"].iloc[len(curves) // 2 :].std()
    )
    return {
        "workload": name,
        "runs": runs,
        "updates": first["updates"],
        "baseline ns": baseline["ns_per_update"],
        "fedsgd ns": nanoseconds,
        "ratio": baseline["ns_per_update"] / nanoseconds,
        "set-up s": first["seconds"]["setup"],
        "compile s": first["seconds"]["compile"],
        "baseline last": baseline["last_point"],
        "fedsgd last": first["final"]["distance"],
        "gap in errors": abs(baseline["last_point"] - first["final"]["distance"]) / (2**0.5 * error),
    }


def graph_costs(graph: Path) -> pd.DataFrame:
    """Logistic SGD by one token and by diffusion, with 20 features and 5 rows at each agent."""
    rows = []
    for method, (name, given, agents) in product(
        (TokenWalk, Diffusion), (("ring", "ring", 50), (graph.name, graph, None))
    ):
        cooperation = method(given)
        size = agents or cooperation.named_agents()
        settings: dict[str, Any] = {
            "cooperation": cooperation,
            "optimizer": GradientDescent(lr=0.01),
            "steps": 3 * 10**7 // (1 if method is TokenWalk else size),
            "metrics": [],
            "device": "cpu",
            "verbose": False,
        }
        data = SyntheticClasses(20, rows=5, agents=size)
        summaries = [
            fedsgd.train(LogisticRegression(l2=0.01), data, **settings).summary for _ in range(REPEATS)
        ]
        seconds = min(summary["seconds"]["train"] / summary["updates"] for summary in summaries)
        rows.append(
            {"method": method.__name__, "graph": name, **summaries[0]["graph"], "ns an update": 1e9 * seconds}
        )
    table = pd.DataFrame(rows)
    return table.assign(
        ratio=table["ns an update"] / table.groupby("method")["ns an update"].transform("first")
    )
