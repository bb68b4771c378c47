"""`fedsgd train`, which is also `python scripts/train.py`."""

import os
import sys
import time
import traceback
from pathlib import Path

from fedsgd.errors import FedSGDError, SettingError

HELP = """\
usage: fedsgd train [--PART NAME] [--PART.ARGUMENT VALUE] [--SETTING VALUE] [--config FILE]

With no --data, it runs a demonstration: federated logistic regression on real data.

Parts, each by short name or by import path (my_rules.SignMomentum):
  --model        LinearRegression LogisticRegression SoftmaxRegression LinearSVM RobustRegression
  --data         SyntheticLinear SyntheticClasses LibSVM BreastCancer
  --sampler      MiniBatch (default) FullBatch Sequential Bernoulli Markov MLMC
  --optimizer    GradientDescent (default) ProjectedSubgradient, or any of torch's, such as Adam
  --scheduler    any of torch's, such as CosineAnnealingLR
  --cooperation  Centralized (default) Alone Federated SCAFFOLD TokenWalk DIGing

Settings:
  --steps 1000   steps of each run: rounds for Federated, hops for TokenWalk
  --runs 1       Monte-Carlo repeats on the same problem
  --seed 0       fixes the problem and every draw
  --points 100   logged points
  --engine auto  auto, fused or eager
  --dtype        float32 or float64; by default the model's own
  --metrics      such as [risk,msd]; by default all that apply
  --out          the folder for the run's files; by default a new one in runs/
  --config FILE  YAML whose keys are these flags; flags win over it

A part's own arguments: fedsgd train --cooperation Federated --help
"""


def _help(arguments: list[str]) -> str:
    if not arguments:
        return HELP
    from fedsgd.cli import build, settings

    given = settings.gather(arguments)
    keys = [
        key for key in build.HOMES if any(argument.partition("=")[0] == f"--{key}" for argument in arguments)
    ]
    return (
        "\n".join(build.parser_for(build.find_class(key, given[key]), key).format_help() for key in keys)
        or HELP
    )


def _unused_folder() -> Path:
    stem = time.strftime("%Y-%m-%d_%H-%M-%S")
    path = Path("runs") / stem
    return path.with_name(f"{stem}_{os.getpid()}") if path.exists() else path


def _train(arguments: list[str]) -> None:
    if asked := {"--help", "-h"} & set(arguments):
        print(_help([argument for argument in arguments if argument not in asked]), end="")
        return
    from fedsgd.cli.build import build
    from fedsgd.cli.settings import gather

    given = gather(arguments)
    out = str(given.pop("out", None) or _unused_folder())
    settings, config = build(given)
    from fedsgd.training.run import train

    print(
        " · ".join(config[kind] for kind in ("model", "data", "sampler", "optimizer", "cooperation")),
        flush=True,
    )
    train(**settings, out=out, config=config)
    print(f"Wrote {out}. To see the curves: tensorboard --logdir {out}")


def _explained(error: Exception) -> str:
    """An error that nobody foresaw is most often in the user's own code, so name their line."""
    from fedsgd.engines.refusal import users_line

    cause = "".join(traceback.format_exception_only(error)).strip()
    return f"{cause}{users_line(error)}\nSet FEDSGD_TRACEBACK=1 to see the whole traceback."


def main(arguments: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command not in ("train", "--help", "-h"):
            raise SettingError(f"There is no command {command!r}. Try: fedsgd train --help")
        _train(rest if command == "train" else [command])
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if os.environ.get("FEDSGD_TRACEBACK"):
            raise
        sys.exit(f"error: {error if isinstance(error, FedSGDError) else _explained(error)}")
