"""Turns flat settings into parts. jsonargparse reads each class's signature, and checks the values."""

import contextlib
import inspect
import json
import os
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser

from fedsgd.cli.settings import NOTHING, Settings
from fedsgd.cli.spelling import unknown_flag, unknown_name
from fedsgd.errors import FedSGDError, SettingError
from fedsgd.parts import ABSTRACT, FACTORIES, HOMES, NESTED, OPTIONAL, SUPPLIED, base_of, kind_of, parameters
from fedsgd.plot_settings import PlotSettings
from fedsgd.settings import RunSettings


def built_in(kind: str) -> dict[str, type]:
    members = [item for home in HOMES[kind] for item in vars(import_module(home)).items()]
    return {
        name: cls
        for name, cls in members
        if inspect.isclass(cls) and issubclass(cls, base_of(kind)) and name not in ABSTRACT and name[0] != "_"
    }


def find_class(key: str, name: Any) -> type:
    """A built-in by its short name, or any class by its import path, also from the current folder."""
    kind, (module, _, attribute) = kind_of(key), str(name).rpartition(".")
    if not module:
        if attribute not in (known := built_in(kind)):
            raise unknown_name(key, attribute, known)
        return known[attribute]
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        cls = getattr(import_module(module), attribute)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise SettingError(f"--{key}: cannot import {name}: {error}") from error
    if not inspect.isclass(cls) or not issubclass(cls, base_of(kind)):
        raise SettingError(
            f"--{key}: {name} is not a subclass of {base_of(kind).__module__}.{base_of(kind).__name__}"
        )
    return cls


def takes(name: Any, key: str) -> bool:
    """Whether the part of this name has the argument in a key such as optimizer.lr."""
    kind, argument, *_ = key.split(".")
    return name not in NOTHING and argument in parameters(find_class(kind, name))


def parser_for(cls: type, key: str) -> ArgumentParser:
    """A parser of the class's arguments, as --key.name."""
    parser = ArgumentParser(
        exit_on_error=False,
        add_help=False,
        usage=f"fedsgd train --{key} {cls.__name__} [flags]" if key else None,
    )
    kind, named = kind_of(key), parameters(cls)
    skipped = {*SUPPLIED.get(kind, ())}
    if kind == "model":  # The data gives these, unless a flag does.
        skipped |= {
            name
            for name in ("features", "classes")
            if name in named and named[name].default is inspect.Parameter.empty
        }
    parser.add_class_arguments(
        cls, key or None, fail_untyped=False, skip=skipped & named.keys(), sub_configs=False
    )
    return parser


def _number_if_written_so(value: Any) -> Any:
    """1e6 may stand for a whole number, and plain YAML takes 1e-3 for text."""
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(yaml.YAMLError):
            value = yaml.safe_load(value)
    if isinstance(value, list):
        return [_number_if_written_so(entry) for entry in value]
    if isinstance(value, str) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            number = float(value)
            return int(number) if number.is_integer() else number
    return value


def _parse(cls: type, key: str, given: Settings) -> Settings:
    """All of the class's arguments by name, from those given and the defaults."""
    parser, prefix = parser_for(cls, key), f"{key}." * bool(key)
    known = [name.removeprefix(prefix) for name in parser.get_defaults(skip_validation=True).keys()]  # noqa: SIM118
    flags = []
    for name, value in given.items():
        if name not in known:
            raise unknown_flag(key, name, known, cls.__name__)
        is_path = name.endswith("path")
        value = value if is_path else _number_if_written_so(value)
        flags.append(
            f"--{prefix}{name}={value if isinstance(value, str) else json.dumps(value, default=str)}"
        )
    try:
        parsed = parser.parse_args(flags)
    except ArgumentError as error:
        raise SettingError(_short(error)) from error
    return {name: parsed[prefix + name] for name in known}


def _short(error: ArgumentError) -> str:
    """jsonargparse explains each member of a union type on lines of its own."""
    lines = [line.strip(" -") for line in str(error).splitlines()]
    expected = list(dict.fromkeys(line for line in lines[1:] if line.startswith(("Expected", "Got value"))))
    return " ".join([lines[0].replace("Parser key", "Bad value for"), "; ".join(expected)]).strip()


def build_part(key: str, settings: Settings, resolved: Settings) -> Any:
    """The part named by `settings[key]`. All its settings, defaults included, go into `resolved`."""
    cls, kind = find_class(key, settings[key]), kind_of(key)
    given = {
        name.removeprefix(f"{key}."): value for name, value in settings.items() if name.startswith(f"{key}.")
    }
    inner = [name for name in NESTED if name in parameters(cls) and given.get(name) not in NOTHING]
    inner = inner if kind in ("sampler", "cooperation") else []
    arguments = _parse(
        cls, key, {name: value for name, value in given.items() if name.partition(".")[0] not in inner}
    )
    resolved[key] = str(settings[key])
    resolved |= {f"{key}.{name}": value for name, value in arguments.items()}
    arguments |= {name: build_part(f"{key}.{name}", settings, resolved) for name in inner}
    if kind in FACTORIES:
        return partial(cls, **arguments)
    try:
        part = cls(**arguments)
    except FedSGDError:
        raise
    except (ValueError, TypeError) as error:
        raise SettingError(f"--{key} {cls.__name__}: {error}") from error
    # Parts make their paths absolute, so that the saved config works from any folder.
    resolved |= {
        f"{key}.{name}": [*map(str, path)] if isinstance(path, list) else str(path)
        for name in arguments
        if isinstance(path := getattr(part, name, None), Path)
        or (isinstance(path, list) and any(isinstance(entry, Path) for entry in path))
    }
    return part


def plot_arguments(settings: Settings) -> Settings:
    """Takes the --plot.* flags out of the settings, and gives those that were there by name."""
    if "plot" in settings:
        raise SettingError(f"--plot takes no value. Try --plot.{', --plot.'.join(parameters(PlotSettings))}")
    given = {key.removeprefix("plot."): settings.pop(key) for key in [*settings] if key.startswith("plot.")}
    given |= {"y": str(given["y"]).lower()} if "y" in given else {}
    title = {"title": str(given.pop("title"))} if given.get("title") is not None else {}
    return {
        name: value for name, value in _parse(PlotSettings, "plot", given).items() if name in given
    } | title


def check_run_settings(settings: Settings) -> None:
    """Their values, which need no torch to be checked."""
    _parse(RunSettings, "", {key: settings[key] for key in parameters(RunSettings) if key in settings})


def build(settings: Settings, built: dict[str, Any] | None = None) -> tuple[dict[str, Any], Settings]:
    """The arguments of `fedsgd.train`, and the same as settings for config.yaml.

    Calls that share `built` get the same objects for parts with the same settings.
    """
    run = _parse(
        RunSettings, "", {key: value for key, value in settings.items() if key.partition(".")[0] not in HOMES}
    )
    if settings.get("sampler") is None and settings.get("data") not in NOTHING:
        settings = settings | {"sampler": find_class("data", settings["data"]).default_sampler}  # type: ignore[attr-defined]
    if "channel" not in settings and any(key.startswith("channel.") for key in settings):
        settings = settings | {"channel": "Channel"}  # It is the only one of its kind.
    named = [kind for kind in HOMES if settings.get(kind) not in NOTHING]
    for kind in HOMES:
        if kind not in named and (
            kind not in OPTIONAL or any(key.startswith(f"{kind}.") for key in settings)
        ):
            raise SettingError(f"--{kind} is missing. The choices are: {', '.join(built_in(kind))}.")
    built = {} if built is None else built
    parts: dict[str, Any] = {}
    resolved: Settings = {}
    for kind in named:
        own = repr(
            sorted((key, repr(value)) for key, value in settings.items() if key.partition(".")[0] == kind)
        )
        if own not in built:
            described: Settings = {}
            built[own] = build_part(kind, settings, described), described
        parts[kind] = built[own][0]
        resolved |= built[own][1]
    return parts | run, resolved | run
