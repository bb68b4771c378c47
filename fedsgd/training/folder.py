"""The output folder of a run."""

import fcntl
import json
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import yaml

from fedsgd import checks, files
from fedsgd.errors import SettingError, StorageError
from fedsgd.training.storage import read_tensors, replace_file, require_known, write_table
lazy from fedsgd.training.result import Result

_EVENTS = "events.out.*"
_OURS = (
    "config.yaml",
    "curves.csv",
    "curves.png",
    "curves.pdf",
    "curves.svg",
    "theory.csv",
    "costs.csv",
    "agents.csv",
    "visits.png",
    "model.pt",
    "summary.json",
    "checkpoint.ckpt",
    "previous.ckpt",
    "hparams.yaml",
    _EVENTS,
)


class RunFolder:
    """Refuses a place that already holds any of a run's files, unless that run is to be resumed."""

    def __init__(self, path: str | Path, *, resume: bool = False) -> None:
        self.path = Path(path).expanduser()
        self._config, self._lock = self.path / "config.yaml", -1
        self.latest, self._previous = self.path / "checkpoint.ckpt", self.path / "previous.ckpt"
        if self.path.is_file():
            raise SettingError(f"out: {self.path} is a file, not a folder")
        self.is_resumed = resume and self._config.is_file()
        if not self.is_resumed and (taken := self._taken()):
            advice = "Resume it, choose" if self._config.is_file() else "Choose"
            raise SettingError(
                f"out: {self.path} already holds a run ({taken}). {advice} another folder, or remove it."
            )

    @classmethod
    def of(cls, out: str | Path | None, resume: bool) -> RunFolder | None:
        if checks.switch("resume", resume) and out is None:
            raise SettingError("resume needs the run's folder as out")
        return None if out is None else cls(out, resume=resume)

    def _taken(self) -> str | None:
        return next((file.name for pattern in _OURS for file in self.path.glob(pattern)), None)

    def lock(self) -> None:
        """Keep other processes out until `unlock`, or until this one ends in any way."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if self._lock < 0:
                self._lock = os.open(self.path, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.unlock()
            raise SettingError(f"out: another training is writing to {self.path}") from None
        except OSError as error:
            if self._lock < 0:  # Otherwise it is a cluster's file system, which may have no locks.
                raise SettingError(f"out: cannot write to {self.path}: {error}") from error

    def unlock(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
        self._lock = -1

    def claim(self, settings: dict[str, Any]) -> None:
        """Write config.yaml. If two runs start together, only one succeeds."""
        self.lock()
        if not self.is_resumed and self._taken():
            raise SettingError(f"out: another run has just taken {self.path}")
        self.write_config(settings)

    def write_config(self, settings: dict[str, Any]) -> None:
        text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        replace_file(self._config, lambda file: file.write(text.encode()))

    def release(self) -> None:
        """Undo `claim`, when nothing came of it."""
        if not self.is_resumed:
            self._config.unlink()
            with suppress(OSError):  # It holds other files.
                self.path.rmdir()

    def config(self) -> dict[str, Any]:
        try:
            settings = yaml.safe_load(files.read_text("run", self._config))
        except yaml.YAMLError as error:
            raise StorageError(f"{self._config} is damaged: {error}") from error
        if not isinstance(settings, dict):
            raise StorageError(f"{self._config} is damaged: it holds no settings")
        return settings

    def summary(self) -> dict[str, Any] | None:
        if not (path := self.path / "summary.json").is_file():
            return None
        try:
            summary = json.loads(files.read_text("run", path))
            require_known(summary["format"], path)
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise StorageError(f"{path} is damaged: {error}") from error
        return dict(summary)

    def checkpoint(self) -> dict[str, Any] | None:
        """The latest one, if there is any."""
        latest, previous = self.latest, self._previous
        if not (path := latest if latest.exists() else previous).exists():
            return None
        advice = f" Remove it, and {previous.name} takes its place." * (path == latest and previous.exists())
        contents = read_tensors(path, advice)
        if not isinstance(contents, dict) or "fedsgd" not in contents:
            raise StorageError(f"{path} is no checkpoint of fedsgd")
        require_known(contents["fedsgd"].get("format"), path)
        return contents

    def write_checkpoint(self, contents: dict[str, Any]) -> None:
        contents["fedsgd"]["events"] = {file.name: file.stat().st_size for file in self.path.glob(_EVENTS)}
        replace_file(self.latest, lambda file: torch.save(contents, file), backup=self._previous)

    def rewind_events(self, sizes: dict[str, int]) -> None:
        """Drop what TensorBoard was told after the checkpoint, since those steps are taken again."""
        for file in self.path.glob(_EVENTS):
            if file.name not in sizes:
                file.unlink()
            elif file.stat().st_size > sizes[file.name] and not file.is_symlink():
                os.truncate(file, sizes[file.name])
        # TensorBoard reads files in the order of their names, which tell the second and then the process.
        time.sleep(1 - time.time() % 1 if any(f".{int(time.time())}." in name for name in sizes) else 0)

    def write_curves(self, result: Result) -> None:
        (self.path / "summary.json").unlink(missing_ok=True)  # It would describe other curves.
        write_table(self.path / "curves.csv", result.curves)
        write_table(self.path / "costs.csv", result.costs)
        if len(result.theory.columns) > 1:
            write_table(self.path / "theory.csv", result.theory)

    def write_outcome(self, result: Result) -> None:
        assert result.model
        weights = dict(result.model.state_dict())
        replace_file(self.path / "model.pt", lambda file: torch.save(weights, file))
        if len(result.agents) > 1:
            write_table(self.path / "agents.csv", result.agents)
        self.write_summary(result.summary)

    def write_study(self, curves: pd.DataFrame, summary: dict[str, Any]) -> None:
        write_table(self.path / "curves.csv", curves)
        self.write_summary(summary)

    def write_figure(self, save: Callable[[Path], object], ending: str) -> None:
        for suffix in {"png", ending}:
            save(self.path / f"curves.{suffix}")

    def write_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps(_finite(summary), indent=2) + "\n"
        replace_file(self.path / "summary.json", lambda file: file.write(text.encode()))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return [_finite(entry) for entry in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
