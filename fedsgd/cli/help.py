"""What --help prints: an overview, the names of one kind of part, or one part's arguments."""

import re
import textwrap

from fedsgd.cli import catalogue
from fedsgd.parts import HOMES
lazy from fedsgd.cli.build import find_class, parser_for
lazy from fedsgd.plot_settings import PlotSettings

WIDTH = 100
OVERVIEW = """\
usage: fedsgd train [--PART NAME] [--PART.ARGUMENT VALUE] [--SETTING VALUE] [--config FILE]
       fedsgd analyze [the same] [--target ERROR] [--target_metric msd]   safe steps, no training
       fedsgd predict RUN FILE [--out FILE] [--model PATH]                a run's model on new rows
       fedsgd plot RUN [RUN ...] [--out FILE] [--plot.SETTING VALUE]      finished runs together

Parts, by short name or by import path (my_rules.SignMomentum). With no --data, a demonstration:
  --model        what is learned: LinearRegression, LogisticRegression, MLP, ...
  --data         who holds which samples: Table, LibSVM, SyntheticLinear, ...
  --sampler      which samples an agent sees: MiniBatch (default), Bernoulli, Markov, ...
  --optimizer    GradientDescent (default), ProjectedSubgradient, any of torch's, ...; --scheduler
  --cooperation  who exchanges what: Centralized (default), Federated, TokenWalk, Diffusion, ...
  --compression, --channel, --privacy, --attack, --fusion: what happens to the messages
Settings:
  --steps 1000   steps of each run: rounds for Federated, hops for TokenWalk
  --runs 1       Monte-Carlo repeats on the same problem; --seed 0 fixes it and every draw
  --points 100   logged points of the --metrics, such as [msd,regret]; by default the usual ones
  --engine auto  or fused, batched, eager; --dtype float32 or float64, by default the model's own
  --device auto  or cpu, cuda
  --devices 1    processes on each machine, with --num_nodes 1 machines
  --out FOLDER   for the run's files; by default a new one in runs/
  --resume RUN   go on with a run or a study, perhaps with more --steps; --checkpoint_seconds 60
  --config FILE  YAML whose keys are these flags; flags win over it
  --sweep K=A,B  a study over numbers or parts, such as optimizer.lr=0.1,0.01; repeatable
  --plot.x step  or samples, scalars, messages, bits; --plot --help lists the figure's settings

A kind's names:      fedsgd train --cooperation --help
A part's arguments:  fedsgd train --cooperation Federated --help
"""
_CITATION = re.compile(r" \([^()]*\d{4}\)")


def _names(kind: str) -> str:
    entries = catalogue.entries(kind)
    own = {name: entry for name, entry in entries.items() if entry.home.startswith("fedsgd")}
    column = max(map(len, own), default=0)
    lines = [f"--{kind} takes an import path, or one of:"]
    for name, entry in own.items():
        summary = _CITATION.sub("", entry.summary).replace("`", "")
        lines.append(f"  {name:{column}}  {textwrap.shorten(summary, WIDTH - column - 4, placeholder=' …')}")
    if of_torch := ", ".join(name for name in entries if name not in own):
        lines += textwrap.wrap(f"torch's: {of_torch}", WIDTH, initial_indent="  ", subsequent_indent="    ")
    return "\n".join([*lines, f"Its arguments: fedsgd train --{kind} NAME --help\n"])


def _arguments(kind: str, name: str) -> str:
    if kind == "plot":
        parser = parser_for(PlotSettings, kind)
        parser.usage = "fedsgd train [flags], or fedsgd plot RUN [RUN ...] [flags]"
        return parser.format_help()
    return parser_for(find_class(kind, name), kind).format_help()


def text(arguments: list[str]) -> str:
    """For the arguments beside --help, as in `cooperation`, `--cooperation` or `--cooperation Federated`."""
    pages = []
    for place, argument in enumerate(arguments):
        kind, _, name = argument.removeprefix("--").partition("=")
        if kind in (*HOMES, "plot") and (argument.startswith("--") or not place):
            name = name or next(iter(arguments[place + 1 :]), "")
            is_named = kind == "plot" or (name and not name.startswith("--"))
            pages.append(_arguments(kind, name) if is_named else _names(kind))
    return "\n".join(pages) or OVERVIEW
