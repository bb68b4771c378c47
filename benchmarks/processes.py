"""What a second process gains, from rounds that are too small to share up to large ones."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

lazy from fedsgd.cli.main import main

_SMALL = "--model LogisticRegression --data.features 20 --cooperation.local_steps 10"
_IMAGES = "--data.features 784 --data.classes 10 --sampler.batch_size 32 --dtype float32"
# Each with the rounds that it takes for one of `seconds`.
JOBS = {
    "logistic": (_SMALL, 10_000),
    "logistic, 10 runs": (f"{_SMALL} --runs 10", 6_000),
    "logistic, cohort of 10,000": (f"{_SMALL} --data.agents 10000", 300),
    "softmax": (f"--model SoftmaxRegression {_IMAGES}", 400),
    "softmax, Median": (f"--model SoftmaxRegression {_IMAGES} --fusion Median", 60),
    "MLP, 5 local steps": (f"--model MLP {_IMAGES} --cooperation.local_steps 5", 8),
}
_SHARED = (
    "--data SyntheticClasses --data.rows 40 --data.agents 100 --cooperation Federated --optimizer.lr 0.01"
)


def _train(jobs: list[list[str]]) -> None:
    for flags in jobs:
        main(["train", *flags])


def _summaries(processes: int, seconds: float) -> list[dict[str, Any]]:
    """Each process has one thread, and may use any core."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            f"{_SHARED} {flags} --steps {max(5, round(rounds * seconds))} --points 1 --metrics [] "
            f"--device cpu --devices {processes} --out {place}".split()
            for place, (flags, rounds) in enumerate(JOBS.values())
        ]
        variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
        subprocess.run(
            [sys.executable, "-c", f"from {__name__} import _train; _train({jobs})"],
            env=os.environ | variables,
            cwd=folder,
            check=True,
            capture_output=True,
            preexec_fn=lambda: os.sched_setaffinity(0, range(os.cpu_count() or 1)),
        )
        return [
            json.loads(Path(folder, str(place), "summary.json").read_text()) for place in range(len(JOBS))
        ]


def compare(seconds: float) -> pd.DataFrame:
    rows = []
    for name, *summaries in zip(JOBS, _summaries(1, seconds), _summaries(2, seconds), strict=True):
        one, two = (1e3 * summary["seconds"]["train"] / summary["steps"] for summary in summaries)
        shared, rounds = summaries[1]["processes"], summaries[1]["steps"]
        rows.append(
            {
                "job": name,
                "shared": shared["shared"],
                "ms a round in one": one,
                "in two": two,
                "of which exchange": 1e3 * shared.get("exchange_seconds", 0) / rounds,
                "bytes a round": shared.get("bytes_a_round", 0),
                "ratio": one / two,
            }
        )
    return pd.DataFrame(rows)
