"""The output folder of a run."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import yaml

from fedsgd.errors import SettingError
from fedsgd.training.result import Result

_OURS = (
    "config.yaml",
    "curves.csv",
    "curves.png",
    "curves.pdf",
    "curves.svg",
    "theory.csv",
    "agents.csv",
    "visits.png",
    "model.pt",
    "summary.json",
    "checkpoint.ckpt",
    "hparams.yaml",
    "events.out.*",
)


class RunFolder:
    """Refuses a place that already holds any of a run's files."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoint = self.path / "checkpoint.ckpt"
        if self.path.is_file():
            raise SettingError(f"out: {self.path} is a file, not a folder")
        if taken := [file.name for pattern in _OURS for file in self.path.glob(pattern)]:
            raise SettingError(
                f"out: {self.path} already holds a run ({taken[0]}). Choose another folder, or remove it."
            )

    def claim(self, settings: dict[str, Any]) -> None:
        """Write config.yaml. If two runs start together, only one succeeds."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / "config.yaml").open("x", encoding="utf-8") as file:
                yaml.safe_dump(settings, file, sort_keys=False, allow_unicode=True)
        except OSError as error:
            raise SettingError(f"out: cannot write to {self.path}: {error}") from error

    def release(self) -> None:
        """Undo `claim`, when nothing came of it."""
        (self.path / "config.yaml").unlink()
        with suppress(OSError):  # It holds other files.
            self.path.rmdir()

    def write_curves(self, result: Result) -> None:
        result.curves.to_csv(self.path / "curves.csv", index=False)
        if len(result.theory.columns) > 1:
            result.theory.to_csv(self.path / "theory.csv", index=False)

    def write_outcome(self, result: Result) -> None:
        torch.save(dict(result.model.state_dict()), self.path / "model.pt")
        if len(result.agents) > 1:
            result.agents.to_csv(self.path / "agents.csv", index=False)
        self._write_summary(result.summary)

    def write_study(self, curves: pd.DataFrame, summary: dict[str, Any]) -> None:
        curves.to_csv(self.path / "curves.csv", index=False)
        self._write_summary(summary)

    def write_figure(self, save: Callable[[Path], object], ending: str) -> None:
        for suffix in {"png", ending}:
            save(self.path / f"curves.{suffix}")

    def _write_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps(_finite(summary), indent=2)
        (self.path / "summary.json").write_text(text + "\n", encoding="utf-8")


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
