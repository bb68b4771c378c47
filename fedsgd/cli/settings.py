"""Gathers settings from flags and YAML files into one flat dict, such as {"model.l2": "0.01"}."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from fedsgd import files
from fedsgd.errors import SettingError
from fedsgd.parts import HOMES, UNRECORDED
lazy from fedsgd.cli.build import takes

Settings = dict[str, Any]

NOTHING = (None, "null", "none", "None")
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
        for key, _ in node.value:  # A name such as `no` or `0.10` stays as it was written.
            key.tag = key.tag if key.value == "<<" else "tag:yaml.org,2002:str"
        for key, value in node.value:
            is_path = key.value in ("out", "resume") and value.tag.endswith((":int", ":float"))
            # YAML 1.1 reads the label `no` as false, and 010 as eight.
            is_word = value.tag.endswith(":bool") and value.value.lower() not in ("true", "false")
            if is_word or is_path:
                value.tag = "tag:yaml.org,2002:str"
            elif value.tag.endswith(":int") and value.value.isdecimal():
                value.value = str(int(value.value))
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
    if (swept := contents.pop("sweep", None) or {}) == UNRECORDED:
        raise SettingError(
            f"config: {path} is of a sweep made in Python; its cells have configs of their own"
        )
    swept = swept if isinstance(swept, dict) else _sweeps(swept if isinstance(swept, list) else [swept])
    swept |= {
        key.removeprefix("sweep."): contents.pop(key) for key in [*contents] if str(key).startswith("sweep.")
    }
    return dict(_flattened(contents)) | {
        "sweep": {str(key): _axis(key, values) for key, values in swept.items()}
    }


def _axis(key: str, values: Any) -> Any:
    """A swept key's list of values, or its named groups of settings."""
    if isinstance(values, dict):
        if not all(isinstance(group, dict | None) for group in values.values()):
            raise SettingError(
                f"sweep: names under {key} must hold settings. For an argument, write {key}.NAME: [A, B]"
            )
        return {name: dict(_flattened(group or {})) for name, group in values.items()}
    return _split(values) if isinstance(values, str) else values


def _split(text: str) -> list[str]:
    """At the commas outside brackets, so that a value may itself be a list."""
    values, depth = [""], 0
    for character in text:
        depth += (character == "[") - (character == "]")
        if character == "," and not depth:
            values.append("")
        else:
            values[-1] += character
    if len(values) == 1 and text.startswith("[") and text.endswith("]"):  # The values, written as a list.
        return _split(text[1:-1])
    return [value.strip() for value in values]


def _sweeps(texts: list[Any]) -> Settings:
    swept: Settings = {}
    for text in map(str, texts):
        key, _, values = text.partition("=")
        if not key or "" in _split(values):
            raise SettingError(f"--sweep takes KEY=A,B,C, such as optimizer.lr=0.1,0.01; got {text!r}")
        if key in swept:
            raise SettingError(f"--sweep names {key} twice; list all its values in one")
        swept[key] = _split(values)
    return swept


def flags_of(arguments: list[str]) -> Iterator[tuple[str, str]]:
    followers = [*arguments[1:], "--"]
    is_bare = [
        one == "--resume" and after.startswith("--") for one, after in zip(arguments, followers, strict=False)
    ]
    remaining = ("--resume=true" if bare else one for one, bare in zip(arguments, is_bare, strict=True))
    for argument in remaining:
        if not argument.startswith("--"):
            raise SettingError(f"Expected a flag such as --steps, got {argument!r}")
        key, has_value, value = argument[2:].partition("=")
        if not has_value and (value := next(remaining, "--")).startswith("--"):
            raise SettingError(f"--{key} needs a value")
        yield key, value


def _overlay(below: Settings, above: Settings) -> Settings:
    """Naming another class for a part drops the arguments that were meant for the old one.

    Giving a key one value ends an earlier sweep over it.
    """
    swept = below.get("sweep", {})
    replaced = tuple(
        f"{key}." for key in above if below.get(key, above[key]) != above[key] and key not in swept
    )
    kept = {key: value for key, value in below.items() if not key.startswith(replaced)}
    # A sweep gave its arguments to each class that takes them, so the one now chosen keeps its own.
    for kind in swept.keys() & above.keys() & HOMES.keys():
        kept = {
            key: value
            for key, value in kept.items()
            if not key.startswith(f"{kind}.") or takes(above[kind], key)
        }
    still_swept = {key: values for key, values in swept.items() if key not in above}
    for key, groups in still_swept.items():
        if isinstance(groups, dict):
            still_swept[key] = {
                name: {k: v for k, v in group.items() if k not in above} for name, group in groups.items()
            }
    return kept | above | {"sweep": still_swept | above["sweep"]}


def _names_data(layer: Settings) -> bool:
    groups = [group for axis in layer["sweep"].values() if isinstance(axis, dict) for group in axis.values()]
    return any("data" in settings for settings in (layer, layer["sweep"], *groups))


def _stored(run: str, flags: Settings) -> Settings:
    """The settings of a run that is resumed. A folder's word alone is no reason to import code."""
    if not (config := Path(run).expanduser() / "config.yaml").is_file():
        raise SettingError(
            f"--resume: there is no run in {run}. To start one if need be, give --out {run} --resume"
        )
    if Path(flags.get("out", run)).resolve() != Path(run).resolve():
        raise SettingError("A run is resumed in its own folder, so leave out --out, or copy the folder first")
    stored = _read(str(config))
    groups = [group for axis in stored["sweep"].values() if isinstance(axis, dict) for group in axis.values()]
    for key, names in (item for layer in (stored, stored["sweep"], *groups) for item in layer.items()):
        for name in names if isinstance(names, list) else [names]:
            # A dotted name may stand for a class or a function, except in the data and the figure.
            is_name = re.fullmatch(r"[^\W\d]\w*(\.\w+)+", str(name).strip()) and not key.startswith(
                ("data.", "plot.")
            )
            if (is_name or "class_path" in str(name)) and flags.get(key) != name:
                raise SettingError(
                    f"The run uses {name}, which is imported only if you name it. "
                    f"Use --config {config} --out {run} --resume"
                )
    return stored


def gather(arguments: list[str]) -> Settings:
    """Flags win over files, and later files over earlier. With no `data`, the demonstration lies beneath."""
    flags = list(flags_of(arguments))
    layers = [_read(value) for key, value in flags if key == "config"]
    if (run := dict(flags).get("resume", "false")).lower() not in ("true", "false"):
        layers.insert(0, _stored(run, dict(flags)))
        flags += [("resume", "true"), ("out", run)]
    swept = _sweeps([value for key, value in flags if key == "sweep"])
    if both := swept.keys() & dict(flags).keys():
        raise SettingError(f"--{both.pop()} is given one value, and is swept as well")
    layers.append({key: value for key, value in flags if key != "config"} | {"sweep": swept})
    settings = dict(DEFAULT_PARTS if any(map(_names_data, layers)) else DEFAULT_PARTS | DEMONSTRATION)
    for layer in layers:
        settings = _overlay(settings, layer)
    graph = settings.get("cooperation.graph")
    is_demonstration = not any(_names_data(layer) or "data.agents" in layer for layer in layers)
    if is_demonstration and isinstance(graph, str) and os.path.isfile(graph):
        del settings["data.agents"]  # The file says how many.
    if not any("sampler" in layer for layer in layers):
        del settings["sampler"]  # The data chooses.
    if unrecorded := [key for key, value in settings.items() if value == UNRECORDED]:
        raise SettingError(
            f"{unrecorded[0]} was given from Python in a form that the config could not record"
        )
    return settings
