"""Runs the chosen groups row by row, and prints the worst ratio first.

It imports no library until the script has chosen the cores.
"""

import math
import re
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from operator import itemgetter
from pathlib import Path
from typing import Any

lazy import pandas as pd

Row = dict[str, Any]
#: By name, what measures each row. One that returns a DataFrame gets a table of its own.
Cases = dict[str, Callable[[], Any]]

# Each group is the function of that name in a module, from `Options` to `Cases`.
GROUPS = {
    "workloads": ("against_jax", "13 workloads against hand-written JAX"),
    "sizes": ("against_jax", "the six main ones at other sizes"),
    "features": ("features", "every built-in part against plain SGD in fedsgd, and its compile times"),
    "engines": ("engines", "--engine auto against the best engine"),
    "user_rule": ("user_rule", "a user's optimizer against the built-in, and against a PyTorch loop"),
    "cores": ("cores", "two cores against one"),
    "peers": ("peers", "scikit-learn, a PyTorch loop and pfl"),
    "commands": ("commands", "help, mistyped flags and small runs, each in a new process"),
    "readers": ("readers", "files against pandas and scikit-learn"),
    "studies": ("studies", "what theory, a sweep and checkpoints cost"),
    "processes": ("cores", "on request: several processes against one"),
    "scaling": ("scaling", "on request: how time and memory grow with the job"),
    "graph": ("scaling", "on request: a token and diffusion on a graph file, and on a ring"),
}
USUAL = [name for name, (_, about) in GROUPS.items() if not about.startswith("on request")]
# Last points that lie more standard errors apart than this suggest different problems.
_WIDEST_GAP = 4
_FIRST_COLUMNS = ("group", "row", "ratio", "target", "fedsgd", "baseline", "unit", "against")


class Unavailable(Exception):
    """What was asked for does not exist, or needs something that is not here."""


@dataclass
class Options:
    seconds: float
    device: str = "cpu"
    workloads: Sequence[str] = ()
    sizes: dict[str, int] = field(default_factory=dict)
    data: Path | None = None
    pfl: str | None = None
    graph: Path | None = None
    #: All that the process could use before it was pinned.
    processors: Sequence[int] = ()


def needed(path: Path | None, how: str) -> Path:
    if path is None or not path.exists():
        raise Unavailable(f"it needs {how}")
    return path


def versus(against: str, baseline: float, own: float, unit: str = "ns", target: float = math.nan) -> Row:
    """Two times, and the ratio that fedsgd aims at. Nanoseconds are for an update."""
    values = baseline / own, target, own, baseline, unit, against
    return dict(zip(_FIRST_COLUMNS[2:], values, strict=True))


def _cases(groups: Sequence[str], options: Options) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    for group in groups:
        try:
            module = import_module(f"benchmarks.{GROUPS[group][0]}")
        except ModuleNotFoundError as error:
            print(f"{group} is skipped: {error}. Try: pip install -e '.[benchmark]'", file=sys.stderr)
        else:
            yield from ((group, name, case) for name, case in getattr(module, group)(options).items())


def _outcome(measure: Callable[[], Any]) -> Any:
    try:
        return measure()
    except Unavailable as reason:
        return {"skipped": str(reason)}
    except Exception as error:
        traceback.print_exc(limit=-3)
        return {"failed": f"{type(error).__name__}: {error}"[:300]}


def _text(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _verdicts(rows: list[Row]) -> Iterator[str]:
    timed = [row for row in rows if "against" in row]
    for group in dict.fromkeys(row["group"] for row in timed):
        own = [row for row in timed if row["group"] == group]
        ratios = [row["ratio"] for row in own]
        missed = "; ".join(row["row"] for row in own if row["ratio"] < row["target"])
        yield (
            f"{group}: geometric mean {_text(statistics.geometric_mean(ratios))}, minimum "
            f"{_text(min(ratios))}, {sum(row['took s'] for row in own):.0f} s."
            + f" Under target: {missed}."
            * bool(missed)
        )
        if compiled := [row for row in own if "warm s" in row]:
            for column in ("cold s", "warm s"):
                slowest = max(compiled, key=itemgetter(column))
                yield f"  slowest compile, {column}: {_text(slowest[column])} for {slowest['row']}"
    for row in rows:
        if row.get("gap", 0) > _WIDEST_GAP:
            yield f"{row['group']}, {row['row']}: the last points are {row['gap']:.1f} standard errors apart"
        for state in {"skipped", "failed"} & row.keys():
            yield f"{row['group']}, {row['row']}: {state}: {row[state]}"


def report(groups: Sequence[str], options: Options, only: str = "", csv: Path | None = None) -> list[Row]:
    """A row that fails, or Ctrl-C, loses none of the others."""
    if not (cases := [case for case in _cases(groups, options) if re.search(only, case[1])]):
        raise Unavailable("there is no such row")
    rows: list[Row] = []
    tables = []
    with suppress(KeyboardInterrupt):
        for place, (group, name, measure) in enumerate(cases, 1):
            started, outcome = time.perf_counter(), _outcome(measure)
            if isinstance(outcome, pd.DataFrame):
                tables.append(outcome)
            for found in outcome.to_dict("records") if isinstance(outcome, pd.DataFrame) else [outcome]:
                found["took s"] = time.perf_counter() - started
                rows.append({"group": group, "row": name} | found)
                shown = ", ".join(f"{key} {_text(x)}" for key, x in found.items() if not pd.isna(x))
                print(f"[{place}/{len(cases)}] {group}, {name}: {shown}", file=sys.stderr, flush=True)
            if csv:
                pd.DataFrame(rows).to_csv(csv, index=False)
    if timed := [row for row in rows if "against" in row]:
        # The rest is for checking, and would make the table too wide.
        columns = [*_FIRST_COLUMNS, "net ratio", "cold s", "warm s", "gap", "note"]
        tables.append(pd.DataFrame(timed).filter(columns).sort_values("ratio"))
    for table in tables:
        print(table.to_string(index=False, float_format=_text, na_rep=""), end="\n\n")
    print(*_verdicts(rows), sep="\n")
    return rows
