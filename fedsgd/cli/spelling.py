"""Refuses mistyped flags and names, with a hint at what was meant. It does not import torch."""

import difflib
from collections.abc import Collection
from dataclasses import fields

from fedsgd.cli import catalogue
from fedsgd.cli.settings import NOTHING, Settings
from fedsgd.errors import SettingError
from fedsgd.parts import HOMES, kind_of
from fedsgd.settings import RunSettings

# The flags that the commands take out of the settings before the parts are built.
_OF_COMMANDS = ("config", "out", "sweep", "resume", "checkpoint_seconds", "devices", "num_nodes", "plot")
_OF_ANALYZE = ("target", "target_metric")


def _suggestion(word: str, options: Collection[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word, options, n=1)
    # In a word as short as l2, one wrong character is too many for difflib.
    close = close or [
        one
        for one in options
        if len(one) == len(word) > 1 and sum(map(str.__ne__, one, word, strict=True)) == 1
    ]
    return (
        f" Did you mean {prefix}{close[0]}?"
        if close
        else f" The choices are: {', '.join(options) or 'none'}."
    )


def _owner_of(name: str, key: str) -> str:
    """A hint at the built-in part that does take this argument."""
    for kind in HOMES.keys() & {kind_of(key)} if key else HOMES:
        if owners := [short for short, entry in catalogue.entries(kind).items() if name in entry.arguments]:
            return f" --{key or kind}.{name} belongs to {', '.join(owners[:3])}."
    return ""


def _arguments_of_kind(kind: str) -> list[str]:
    return list(dict.fromkeys(name for entry in catalogue.entries(kind).values() for name in entry.arguments))


def unknown_name(key: str, name: str, known: Collection[str]) -> SettingError:
    return SettingError(f"--{key}: there is no {kind_of(key)} named {name!r}.{_suggestion(name, known)}")


def unknown_flag(key: str, name: str, known: Collection[str], part: str = "") -> SettingError:
    """Of the flag --key.name, or --name, where the class called `part` takes only the `known` names."""
    prefix, owner = f"--{key}." if key else "--", f" for {part}" if key and part else ""
    options = known or _arguments_of_kind(kind_of(key))
    hint = _owner_of(name, key) or _suggestion(name, options, prefix)
    return SettingError(f"There is no flag {prefix}{name}{owner}.{hint}")


def _check_part(kind: str, given: Settings) -> None:
    name = "" if given.get(kind) in NOTHING else str(given[kind])
    arguments = [key.split(".")[1] for key in given if key.startswith(f"{kind}.")]
    if "." in name or not (name or arguments):  # Only importing a user's class tells what it takes.
        return
    if not (found := catalogue.entry(kind, name)):
        if not (names := catalogue.entries(kind)):
            return
        if name:
            raise unknown_name(kind, name, names)
    known = found.arguments if found else _arguments_of_kind(kind)
    # A sweep may bring in other classes.
    if not given["sweep"] and (unknown := [argument for argument in arguments if argument not in known]):
        raise unknown_flag(kind, unknown[0], known, name)


def check(command: str, given: Settings) -> None:
    """Refuses only what is sure to be wrong. Building the parts finds the rest."""
    own = _OF_ANALYZE if command == "analyze" else ()
    known = [*(entry.name for entry in fields(RunSettings)), *HOMES, *_OF_COMMANDS, *own]
    if unknown := [key for key in given if key.partition(".")[0] not in known]:
        raise unknown_flag("", unknown[0], known)
    for kind in HOMES:
        _check_part(kind, given)
