"""The `fedsgd` command. `fedsgd train` is also `python scripts/train.py`."""

import os
import sys
import traceback

from fedsgd.errors import FedSGDError, SettingError

HELP = """\
usage: fedsgd train [--PART NAME] [--PART.ARGUMENT VALUE] [--SETTING VALUE] [--config FILE]
       fedsgd analyze [the same flags] [--target ERROR] [--target_metric msd|excess_risk]
       fedsgd predict RUN FILE [--out FILE] [--model PATH]
       fedsgd plot RUN [RUN ...] [--out FILE] [--plot.SETTING VALUE]

With no --data, it runs a demonstration: federated logistic regression on real data.
analyze trains nothing. It prints the constants, the safe steps and the way to a target error.
predict applies a run's preprocessing and model to new rows. plot draws finished runs together.

Parts, each by short name or by import path (my_rules.SignMomentum):
  --model        LinearRegression LogisticRegression SoftmaxRegression LinearSVM RobustRegression
                 Ranking MLP ConvNet
  --data         Table LibSVM BreastCancer SyntheticLinear SyntheticClasses SyntheticSigns TimeSeries
                 Autoregression SystemIdentification Preferences Comparisons
  --sampler      MiniBatch (default) FullBatch Sequential Shuffled Bernoulli Markov Queue Sticky
                 AgeChain MLMC
  --optimizer    GradientDescent (default) ProjectedSubgradient MirrorDescent, or any of torch's
  --scheduler    any of torch's, such as CosineAnnealingLR
  --cooperation  Centralized (default) Alone
    a server     Federated (FedAvg) FedSGD FedProx FedNova SCAFFOLD FedAvgM FedAdagrad FedAdam FedYogi
                 PerFedAvg LeastSquaresFusion
    a token      TokenWalk MCSAG MLMCWalk
    neighbours   DGD Diffusion EXTRA ExactDiffusion DIGing NEXT AugDGM PushSum Gossip
                 MultitaskDiffusion DiffusionMAML
  --compression  TopK RandK QSGD
  --channel      Channel, with --channel.drop and --channel.noise
  --privacy      PerSample PerAgent
  --attack       SignFlip RandomMessages InnerProduct ALIE
  --fusion       Median TrimmedMean GeometricMedian Krum

Settings:
  --steps 1000   steps of each run: rounds for Federated, hops for TokenWalk
  --runs 1       Monte-Carlo repeats on the same problem
  --seed 0       fixes the problem and every draw
  --points 100   logged points
  --engine auto  auto, fused, batched or eager
  --device auto  auto, cpu or cuda
  --dtype        float32 or float64; by default the model's own
  --metrics      such as [msd,regret]; by default the usual ones that apply
  --out          the folder for the run's files; by default a new one in runs/
  --resume RUN   go on with a run or a study, perhaps with more --steps; alone, with the one in --out
  --checkpoint_seconds 60
  --config FILE  YAML whose keys are these flags; flags win over it
  --sweep K=A,B  a study over numbers or parts, such as optimizer.lr=0.1,0.01; repeatable
  --plot.x step  or samples, scalars, messages, bits; also --plot.y db, --plot.log_x true, --plot.format pdf

A part's own arguments: fedsgd train --cooperation Federated --help
"""
_ON_RUNS = ("predict", "plot")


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


def _run(command: str, arguments: list[str]) -> None:
    if asked := {"--help", "-h"} & set(arguments):
        others = [argument for argument in arguments if argument not in asked]
        print(HELP if command in _ON_RUNS else _help(others), end="")
        return
    if command in _ON_RUNS:
        from fedsgd.cli import on_runs

        return getattr(on_runs, command)(arguments)
    from fedsgd.cli import commands, settings

    getattr(commands, command)(settings.gather(arguments))


def _explained(error: Exception) -> str:
    """An error that nobody foresaw is most often in the user's own code, so name their line."""
    from fedsgd.engines.refusal import users_line

    cause = "".join(traceback.format_exception_only(error)).strip()
    return f"{cause}{users_line(error)}\nSet FEDSGD_TRACEBACK=1 to see the whole traceback."


def main(arguments: list[str] | None = None) -> None:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command not in ("train", "analyze", *_ON_RUNS, "--help", "-h"):
            raise SettingError(f"There is no command {command!r}. Try: fedsgd train --help")
        _run(command, [command] if command.startswith("-") else rest)
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted.", file=sys.stderr)
        sys.exit(130)
    except Exception as error:
        if os.environ.get("FEDSGD_TRACEBACK"):
            raise
        sys.exit(f"error: {error if isinstance(error, FedSGDError) else _explained(error)}")
