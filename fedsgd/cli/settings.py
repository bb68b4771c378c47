"""Gathers settings from flags and YAML files into one flat dict, such as {"model.l2": "0.01"}."""

from collections.abc import Iterator
from typing import Any

import yaml

from fedsgd import files
from fedsgd.errors import SettingError
from fedsgd.parts import UNRECORDED

Settings = dict[str, Any]

DEFAULT_PARTS: Settings = {
    "sampler": "MiniBatch",
    "optimizer": "GradientDescent",
    "cooperation": "Centralized",
}
DEMONSTRATION: Settings = {
    "model": "LogisticRegression",
    "model.l2": 0.01,
    "data": "BreastCancer",
    "data.agents": 10,
    "data.test_fraction": 0.2,
    "cooperation": "Federated",
    "cooperation.local_steps": 5,
    "cooperation.participation": 0.5,
    "steps": 10_000,
    "runs": 20,
}


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML would let the last of two equal keys win in silence."""
        keys = [key.value for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"the key {repeated[0]} appears twice")
        return super().construct_mapping(node, deep)


def _flattened(mapping: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested keys join with dots. jsonargparse's `class_path` and `init_args` are understood too."""
    for key, value in mapping.items():
        name = prefix if key in ("class_path", "init_args") else f"{prefix}.{key}".lstrip(".")
        if isinstance(value, dict):
            yield from _flattened(value, name)
        else:
            yield name, value


def _read(path: str) -> Settings:
    try:
        contents = yaml.load(files.read_text("config", path), _Loader)
    except yaml.YAMLError as error:
        raise SettingError(f"config: {path} is not valid YAML: {error}") from error
    if not isinstance(contents, dict):
        raise SettingError(f"config: {path} must hold lines of the form `flag: value`")
    return dict(_flattened(contents))


def _flags(arguments: list[str]) -> Iterator[tuple[str, str]]:
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith("--"):
            raise SettingError(f"Expected a flag such as --steps, got {argument!r}")
        key, has_value, value = argument[2:].partition("=")
        if not has_value and (value := next(remaining, "--")).startswith("--"):
            raise SettingError(f"--{key} needs a value")
        yield key, value


def _overlay(below: Settings, above: Settings) -> Settings:
    """Naming another class for a part drops the arguments that were meant for the old one."""
    replaced = tuple(f"{key}." for key in above if below.get(key, above[key]) != above[key])
    return {key: value for key, value in below.items() if not key.startswith(replaced)} | above


def gather(arguments: list[str]) -> Settings:
    """Flags win over files, and later files over earlier. With no `data`, the demonstration lies beneath."""
    flags = list(_flags(arguments))
    layers = [_read(value) for key, value in flags if key == "config"]
    layers.append({key: value for key, value in flags if key != "config"})
    settings = dict(
        DEFAULT_PARTS if any("data" in layer for layer in layers) else DEFAULT_PARTS | DEMONSTRATION
    )
    for layer in layers:
        settings = _overlay(settings, layer)
    if unrecorded := [key for key, value in settings.items() if value == UNRECORDED]:
        raise SettingError(
            f"{unrecorded[0]} was given from Python in a form that the config could not record"
        )
    return settings
