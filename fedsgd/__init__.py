"""Stochastic, federated and decentralised learning in ordinary PyTorch, at compiled speed."""

from fedsgd.errors import DivergenceError, FedSGDError, RankError, ResumeError, SettingError, StorageError

# Imported at first use, so that `fedsgd --help` does not wait for torch and Lightning.
lazy from fedsgd import (
    chains,
    cooperation,
    data,
    datamodules,
    engines,
    graphs,
    links,
    models,
    optim,
    samplers,
    theory,
    training,
)
lazy from fedsgd.training.analysis import Analysis, analyze
lazy from fedsgd.training.experiment import Experiment
lazy from fedsgd.training.result import Result
lazy from fedsgd.training.run import train
lazy from fedsgd.training.stored import load
lazy from fedsgd.training.study import Study
lazy from fedsgd.training.sweep import sweep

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
