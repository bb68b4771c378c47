"""`fedsgd.load`: a result or a study from its folder. Nothing in the folder is run or imported."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from fedsgd.errors import SettingError, StorageError
from fedsgd.objective import copy_of
from fedsgd.parts import UNRECORDED, built_in_class, called_with
from fedsgd.theory.problem import Model, build_for
from fedsgd.training.costs import COSTS
from fedsgd.training.folder import RunFolder
from fedsgd.training.result import Result
from fedsgd.training.storage import original_text, read_tensors
from fedsgd.training.study import Cell, Study

_COUNTS = ("step", "agent", "rows", "test_rows")
_TITLED = ("model", "data", "sampler", "optimizer", "cooperation")


def _table(path: Path, steps: Any = (), names: tuple[str, ...] = ()) -> pd.DataFrame:
    """All columns but `names` hold numbers. A file that was not written has only its `step`."""
    if not path.is_file():
        return pd.DataFrame({"step": pd.Series(steps, dtype="int64")})
    try:
        # The default parser of pandas 2 loses a number's last digit, and takes the name NA for a gap.
        text = pd.read_csv(path, dtype=str, na_filter=False)
        words = {name: text[name].map(original_text) for name in names if name in text}
        kinds = {name: "int64" if name in _COUNTS else float for name in text if name not in words}
        return text.replace("", "nan").astype(dict.fromkeys(kinds, float)).astype(kinds).assign(**words)
    except ValueError as error:
        raise StorageError(f"{path} is damaged: {error}") from error


def _unfinished(config: dict[str, Any], curves: pd.DataFrame, state: dict[str, Any]) -> dict[str, Any]:
    """The summary of a run that was killed, or that diverged."""
    last = curves.iloc[-1]
    return {
        "finished": False,
        "steps": int(last["step"]),
        "runs": config.get("runs", 1),
        "final": last[curves.columns[1::2]].dropna().to_dict(),
        **state.get("about", {}),
        "notes": ["The run did not finish."],
    }


def _made(maker: Any, config: dict[str, Any], sizes: dict[str, Any]) -> nn.Module:
    stored = {key.removeprefix("model."): x for key, x in config.items() if key.startswith("model.")}
    arguments = {name: x for name, x in stored.items() if x != UNRECORDED}
    if lost := stored.keys() - arguments.keys() - {"features", "classes", "state"}:
        raise SettingError(
            f"The run could not record model.{min(lost)}, so give load a module and not a class"
        )
    if hasattr(maker, "build"):
        return maker(**arguments)
    wanted = {name: sizes[name] for name in ("features", "classes") if arguments.get(name) is None}
    return called_with(partial(maker, **arguments if isinstance(maker, type) else {}), **wanted)


def _model(
    given: Model | None, config: dict[str, Any], summary: dict[str, Any], weights: Any
) -> nn.Module | None:
    cls = built_in_class("model", config.get("model"))
    if weights is None or not (given or cls):
        return None
    # The earliest folders have no sizes, and no built-in models but the linear ones.
    width = next(iter(weights.values())).shape[-1]
    sizes = summary.get("sizes") or {
        "features": width,
        "classes": len(summary.get("labels", ())) or None,
        "shape": [width],
    }
    with torch.random.fork_rng(devices=[]):
        module = copy_of(given) if isinstance(given, nn.Module) else _made(given or cls, config, sizes)
        build_for(module, sizes)
    try:
        module.to(next(x.dtype for x in weights.values() if x.is_floating_point())).load_state_dict(weights)
    except RuntimeError as error:
        raise SettingError(f"The run's weights do not fit {type(module).__name__}: {error}") from error
    return module.eval()


def _checkpoint(folder: RunFolder) -> dict[str, Any]:
    """A run that has ended needs it only for `weights` and `optimum`."""
    try:
        return folder.checkpoint() or {}
    except StorageError as error:
        if folder.summary() is None:
            raise
        print(f"{error} The result goes without it.", file=sys.stderr)
        return {}


def _result(folder: RunFolder, model: Model | None) -> Result:
    config, path, checkpoint = folder.config(), folder.path, _checkpoint(folder)
    state = checkpoint.get("fedsgd", {})
    curves, summary = _table(path / "curves.csv"), folder.summary()
    if summary is None and len(curves) < len(state.get("curves", ())):
        curves = pd.DataFrame(state["curves"])
    if not len(curves):
        raise SettingError(f"The run in {path} stopped before it had stored any result")
    if summary is None:
        summary = _unfinished(config, curves, state)
        weights = {
            name.removeprefix("model."): x for name, x in checkpoint.get("state_dict", {}).items()
        } or None
    else:
        weights = read_tensors(path / "model.pt")
        state = state if state.get("step") == summary["steps"] else {}  # Else it has been extended since.
        if summary["steps"] < config.get("steps", 0):
            summary["finished"] = False
    lr = config.get("optimizer.lr")
    return Result(
        curves=curves,
        theory=_table(path / "theory.csv"),
        costs=_table(path / "costs.csv", curves["step"]).reindex(columns=["step", *COSTS]),
        agents=_table(path / "agents.csv", names=("name", "node")).drop(columns="step", errors="ignore"),
        model=_model(model, config, summary, weights),  # type: ignore[arg-type]
        weights=state.get("weights"),
        optimum=state.get("optimum"),
        summary=summary,
        title=" · ".join(str(config.get(kind)).rpartition(".")[2] for kind in _TITLED),
        lr=lr if isinstance(lr, int | float) else None,
        _walk=None,
        _data=built_in_class("data", config.get("data")),
    )


def _recover_costs(cell: Cell, study: Path) -> None:
    """In the earliest folders, only the study's own table has them."""
    if cell.result and cell.result.costs["samples"].isna().all() and (study / "curves.csv").is_file():
        table = pd.read_csv(study / "curves.csv", dtype={"cell": str})
        rows = table[table["cell"] == cell.name].reindex(columns=["step", *COSTS])
        cell.result.costs = cell.result.costs[["step"]].merge(rows, on="step", how="left")


def _study(path: Path, summary: dict[str, Any], model: Model | None) -> Study:
    cells = []
    for entry in summary["cells"]:
        cell = Cell(
            entry["labels"], {}, status=entry["status"], error=entry.get("error", ""), folder=entry["folder"]
        )
        folder = RunFolder(path / Path(cell.folder).name, resume=True) if cell.folder else None
        if folder and (folder.latest.exists() or (folder.path / "curves.csv").exists()):
            cell.result = result = _result(folder, model)
            _recover_costs(cell, path)
            if cell.status == "pending":  # The study stopped before it could note this cell's outcome.
                is_done = result.is_finished and result.summary["steps"] == entry["steps"]
                cell.status = (
                    "interrupted" if not is_done else "diverged" if result.has_blown_up else "finished"
                )
        cells.append(cell)
    return Study(cells)


def load(run: str | Path, model: Model | None = None) -> Result | Study:
    """What `train` or `sweep` gave, from the folder that it wrote.

    Args:
        run: The folder.
        model: For a model that is not built in: a module like it, or its class. Without this, the result
            of such a run has no `model`.
    """
    path = Path(run).expanduser()
    if not (path / "config.yaml").is_file():
        raise SettingError(f"There is no run in {path}: it has no config.yaml")
    folder = RunFolder(path, resume=True)
    if "sweep" not in folder.config():
        return _result(folder, model)
    if (summary := folder.summary()) is None:
        raise SettingError(f"The study in {path} stopped before its first cell")
    return _study(path, summary, model)
