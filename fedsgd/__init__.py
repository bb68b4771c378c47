"""Stochastic, federated and decentralised learning in ordinary PyTorch, at compiled speed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedsgd.errors import DivergenceError, FedSGDError, RankError, ResumeError, SettingError, StorageError

if TYPE_CHECKING:
    from fedsgd.training.analysis import Analysis, analyze
    from fedsgd.training.experiment import Experiment
    from fedsgd.training.result import Result
    from fedsgd.training.run import train
    from fedsgd.training.stored import load
    from fedsgd.training.study import Study
    from fedsgd.training.sweep import sweep

__all__ = [
    "Analysis",
    "DivergenceError",
    "Experiment",
    "FedSGDError",
    "RankError",
    "Result",
    "ResumeError",
    "SettingError",
    "StorageError",
    "Study",
    "analyze",
    "load",
    "sweep",
    "train",
]

# Imported at first use, so that `fedsgd --help` does not wait for torch and Lightning.
_HOMES = {
    "Analysis": "training.analysis",
    "analyze": "training.analysis",
    "load": "training.stored",
    "Study": "training.study",
    "sweep": "training.sweep",
    "Experiment": "training.experiment",
    "Result": "training.result",
    "train": "training.run",
}
_PACKAGES = (
    "chains",
    "cooperation",
    "data",
    "datamodules",
    "engines",
    "graphs",
    "links",
    "models",
    "optim",
    "samplers",
    "theory",
    "training",
)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"fedsgd.{name}")
    if name in _HOMES:
        return getattr(import_module(f"fedsgd.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fedsgd' has no attribute {name!r}")
