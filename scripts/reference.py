"""Write docs/reference/ from the docstrings."""

import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from docstring_parser import DocstringStyle, parse

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from fedsgd.parts import parameters  # noqa: E402


class Page(NamedTuple):
    title: str
    module: str
    introduction: str
    #: The names under each heading, in order. One from another module has its whole path.
    groups: dict[str, str]


PAGES = {
    "models": Page(
        "Models",
        "fedsgd.models",
        "h is a row of features, y its target, and w all weights as one vector. A loss is that of one row. "
        "See also [Neural networks](../neural.md).",
        {
            "Linear": "LinearModel LinearRegression RobustRegression LogisticRegression LinearSVM "
            "SoftmaxRegression",
            "Others": "Ranking MLP ConvNet",
        },
    ),
    "data": Page(
        "Data",
        "fedsgd.datamodules",
        "See [Your own data](../data.md) and [Dependent data](../dependent.md) for the formats and examples.",
        {
            "Bases": "fedsgd.data.AgentData fedsgd.data.RowData",
            "Rows": "Table Arrays LibSVM BreastCancer TimeSeries Comparisons",
            "Synthetic": "SyntheticLinear SyntheticClasses SyntheticSigns",
            "Processes": "Autoregression SystemIdentification Preferences Process",
        },
    ),
    "samplers": Page(
        "Samplers",
        "fedsgd.samplers",
        "ĝ is the estimate of an agent's gradient. See [Choosing a method](../choosing.md#the-sampler).",
        {
            "Plain": "MiniBatch FullBatch Sequential Shuffled",
            "Chains": "Markov Queue Sticky AgeChain",
            "On another sampler": "Bernoulli MLMC",
        },
    ),
    "optimizers": Page(
        "Optimizers",
        "fedsgd.optim",
        "g is the gradient that the optimizer is handed, and μ_t the step size at step t. Training supplies "
        "`params`. See [Choosing a method](../choosing.md#the-optimizer).",
        {"Rules": "GradientDescent ProjectedSubgradient MirrorDescent", "Bases": "Optimizer Averaging"},
    ),
    "cooperations": Page(
        "Cooperations",
        "fedsgd.cooperation",
        "Agent k of K has the risk J_k, the weight p_k and the gradient estimate ĝ_k. Each rule is written "
        "for `GradientDescent`, and another optimizer takes the place of each step by lr.\n\n"
        "On a graph, row k of w is agent k's model, row k of ∇(w) its gradient there, W_kl the weight that "
        "agent k gives to agent l, and π the Perron vector of W. The limits of stability are for agents with "
        "the one curvature δ and a fixed symmetric W, whose least eigenvalue is λ.\n\n"
        "See [Choosing a method](../choosing.md#the-cooperation).",
        {
            "Baselines": "Centralized Alone",
            "With a server": "Federated FedSGD FedProx FedNova SCAFFOLD FedAvgM FedAdagrad FedAdam FedYogi "
            "PerFedAvg LeastSquaresFusion",
            "With neighbours": "NetworkMethod DGD Diffusion PushSum EXTRA ExactDiffusion DIGing NEXT AugDGM "
            "Gossip MultitaskDiffusion DiffusionMAML",
            "With a token": "TokenWalk MCSAG MLMCWalk",
        },
    ),
    "links": Page(
        "Links",
        "fedsgd.links",
        "Δ_k is agent k's message, and a_k its weight in the sum. See [Links](../links.md).",
        {
            "The channel": "Channel",
            "Shorter messages": "Compression TopK RandK QSGD",
            "Differential privacy": "PerSample PerAgent",
            "Attacks": "Attack SignFlip RandomMessages InnerProduct ALIE",
            "Robust fusion": "Median TrimmedMean GeometricMedian Krum",
        },
    ),
    "python": Page(
        "Functions and results",
        "fedsgd",
        "See [Training](../training.md#python) for examples.",
        {"Functions": "train sweep analyze load", "What they give": "Result Analysis"},
    ),
}


def _found(module: str, name: str) -> Any:
    home, _, name = name.rpartition(".")
    return getattr(import_module(home or module), name)


def _escaped(text: str) -> str:
    """Formulas are plain text, in which Markdown must not find emphasis or a table's edge."""
    pieces = " ".join(text.split()).split("`")
    pieces[::2] = [re.sub(r"[*|]|<(?=\w)|(?<![^\W_])_", r"\\\g<0>", piece) for piece in pieces[::2]]
    return "`".join(pieces)


def _own_docstring(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")


def _prose(docstring: str) -> Iterator[str]:
    """The paragraphs before the arguments. An indented one is an equation."""
    head = re.split(r"^(?:Args|Attributes|Raises):$", docstring, flags=re.M)[0].rstrip()
    for paragraph in head.split("\n\n"):
        if paragraph.startswith(" "):
            yield f"```text\n{textwrap.dedent(paragraph)}\n```"
            continue
        for piece in filter(None, re.split(r"^(?=Assumes:|Source:)", paragraph, flags=re.M)):
            yield re.sub(r"^(Assumes|Source):", r"**\1**:", _escaped(piece))


def _described(thing: Any) -> dict[str, str]:
    entries = parse(thing.__doc__ or "", DocstringStyle.GOOGLE).params
    return {entry.arg_name: _escaped(entry.description or "") for entry in entries}


def _choices(annotation: Any) -> list[Any]:
    inner = get_args(annotation)
    return list(inner) if get_origin(annotation) is Literal else [x for one in inner for x in _choices(one)]


def _default(parameter: inspect.Parameter) -> str:
    if (value := parameter.default) is parameter.empty:
        return "required"
    if value in (None, ()):
        return ""
    return f"`{value:.4g}`" if isinstance(value, float) else f"`{value}`"


def _row(parameter: inspect.Parameter, text: str) -> str:
    if parameter.kind is parameter.VAR_KEYWORD:
        return f"| `**{parameter.name}` | | {text} |"
    if any(str(choice) not in text for choice in _choices(parameter.annotation)):
        text += f" One of {', '.join(f'`{choice}`' for choice in _choices(parameter.annotation))}."
    return f"| `{parameter.name}` | {_default(parameter)} | {text} |"


def _arguments(thing: Any, listed: list[Any]) -> Iterator[str]:
    """A table of its own arguments. Those of a base that has an entry are left to that entry."""
    owners = thing.__mro__ if inspect.isclass(thing) else (thing,)
    named = parameters(thing) if inspect.isclass(thing) else inspect.signature(thing).parameters
    base = next((owner for owner in owners[1:] if owner in listed), None)
    inherited = parameters(base) if base else {}
    ours = [owner for owner in owners if owner.__module__.startswith("fedsgd")]
    texts = {name: text for owner in reversed(ours) for name, text in _described(owner).items()}
    own = [name for name in named if name not in inherited or name in _described(thing)]
    if missing := [name for name in own if name not in texts]:
        raise SystemExit(f"The docstring of {thing.__name__} does not describe {', '.join(missing)}.")
    if rows := [_row(named[name], texts[name]) for name in own if name != "params"]:
        yield "\n".join(["| Argument | Default | Means |", "|---|---|---|", *rows])
    if base and len(own) < len(named):
        yield f"It takes the arguments of [`{base.__name__}`](#{base.__name__.lower()}){' too' * bool(rows)}."


def _entry(thing: Any, listed: list[Any]) -> Iterator[str]:
    yield f"### {thing.__name__}"
    yield from _prose(docstring := _own_docstring(thing))
    if "Attributes:" in docstring:
        rows = [f"| `{name}` | {text} |" for name, text in _described(thing).items()]
        yield "\n".join(["| Attribute | Is |", "|---|---|", *rows])
    else:
        yield from _arguments(thing, listed)
    if errors := parse(thing.__doc__, DocstringStyle.GOOGLE).raises:
        rows = [f"| `{error.type_name}` | {_escaped(error.description or '')} |" for error in errors]
        yield "\n".join(["| Raises | When |", "|---|---|", *rows])


def text_of(page: Page) -> str:
    groups = {title: [_found(page.module, x) for x in names.split()] for title, names in page.groups.items()}
    listed = [thing for things in groups.values() for thing in things]
    contents = [
        f"- {title}: " + ", ".join(f"[{x.__name__}](#{x.__name__.lower()})" for x in things)
        for title, things in groups.items()
    ]
    blocks = [
        "<!-- Written by scripts/reference.py. Change the docstrings, and run `make docs`. -->",
        f"# {page.title}",
        f"In `{page.module}`. {page.introduction}",
        "\n".join(contents),
    ]
    for title, things in groups.items():
        blocks += [f"## {title}", *(block for thing in things for block in _entry(thing, listed))]
    return "\n\n".join(blocks) + "\n"


def main() -> None:
    for name, page in PAGES.items():
        (ROOT / "docs" / "reference" / f"{name}.md").write_text(text_of(page), encoding="utf-8")


if __name__ == "__main__":
    main()
