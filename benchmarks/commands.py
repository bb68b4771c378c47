"""How long a user waits for a command, from the start of its process to the end."""

import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

from benchmarks.report import Cases, Options, Row, versus
from benchmarks.timing import empty_cache, seconds_of

ROOT = Path(__file__).resolve().parents[1]
ANSWER_SECONDS, RUN_SECONDS = 1, 3
_SMALL = "--model LogisticRegression --model.l2 0.01 --data SyntheticClasses --data.rows 270 --steps 1000"
_SMALL_IN_PYTHON = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
from fedsgd import datamodules, models, train
train(models.LogisticRegression(l2=0.01), datamodules.SyntheticClasses(rows=270), out="run")
"""
_TRAIN = str(ROOT / "scripts" / "train.py")
# The flags, and a part of the answer.
ANSWERS = {
    "--help": "usage",
    "--cooperation --help": "Federated",
    "--stepz 3": "Did you mean",
    "--cooperation Federatd": "Did you mean",
    "--model.l3 1": "Did you mean",
}
RUNS = {
    "a small run": (_TRAIN, *_SMALL.split()),
    "a small run in Python": ("-c", _SMALL_IN_PYTHON),
    "the demonstration": (_TRAIN,),
}


def _python(*arguments: str, says: str = "") -> None:
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if says not in done.stdout + done.stderr or (done.returncode and not says):
        raise RuntimeError(done.stderr[-250:])


@cache
def _import_seconds(repeats: int) -> float:
    return seconds_of(partial(_python, "-c", "import torch, lightning"), repeats)


def _answer(flags: str) -> Row:
    took = seconds_of(partial(_python, _TRAIN, *flags.split(), says=ANSWERS[flags]))
    return versus("the limit", ANSWER_SECONDS, took, "s", target=1)


def _run(name: str, repeats: int) -> Row:
    with empty_cache():  # The first call fills it.
        took = seconds_of(partial(_python, *RUNS[name]), 1 + repeats)
    imports = _import_seconds(repeats)
    row = versus(f"imports + {RUN_SECONDS} s", imports + RUN_SECONDS, took, "s", target=1)
    return row | {"note": f"{took - imports:.2f} s over the imports"}


def commands(options: Options) -> Cases:
    answers: Cases = {flags: partial(_answer, flags) for flags in ANSWERS}
    return answers | {name: partial(_run, name, 1 if options.seconds < 1 else 2) for name in RUNS}
