"""Checks of settings. Each returns the clean value, or raises an error that names the setting."""

import math
import os
from collections.abc import Callable, Collection
from dataclasses import fields
from numbers import Real
from typing import Any

import numpy as np

from fedsgd.errors import SettingError


def _finite(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise SettingError(f"{name} must be a finite number, got {value!r}")
    return float(value)


def positive(name: str, value: float) -> float:
    if _finite(name, value) <= 0:
        raise SettingError(f"{name} must be positive, got {value!r}")
    return float(value)


def non_negative(name: str, value: float) -> float:
    if _finite(name, value) < 0:
        raise SettingError(f"{name} must not be negative, got {value!r}")
    return float(value)


def fraction(name: str, value: float) -> float:
    if not 0 < _finite(name, value) <= 1:
        raise SettingError(f"{name} must be above 0 and at most 1, got {value!r}")
    return float(value)


def below_one(name: str, value: float) -> float:
    if not 0 <= _finite(name, value) < 1:
        raise SettingError(f"{name} must be at least 0 and below 1, got {value!r}")
    return float(value)


def count(name: str, value: float, least: int = 1, most: float = math.inf) -> int:
    """A whole number, which may be written as a float such as 1e6."""
    if _finite(name, value) < least or value != int(value):
        raise SettingError(f"{name} must be a whole number of at least {least}, got {value!r}")
    if value > most:
        raise SettingError(f"{name} must be at most {most:,}, got {value!r}")
    if value >= 2**63:
        raise SettingError(f"{name} must be below 2**63, got {value!r}")
    return int(value)


def one_or_each[T](check: Callable[[str, Any], T], name: str, value: Any) -> T | list[T]:
    """One value for all agents, or a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return (
        [check(name, entry) for entry in value]
        if isinstance(value, list | tuple | range)
        else check(name, value)
    )


def switch(name: str, value: bool) -> bool:
    """The text "false" would count as true."""
    if value not in (True, False):
        raise SettingError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: str, options: Collection[str]) -> str:
    if value not in options:
        raise SettingError(f"{name} must be one of {', '.join(options)}; got {value!r}")
    return value


def numbers(name: str, value: Any) -> np.ndarray:
    """A finite float64 array from a list, an array, a tensor or a DataFrame."""
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise SettingError(f"{name} must be an array of numbers: {error}") from error
    if not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0].tolist()
        raise SettingError(f"{name} holds a missing or infinite value at index {place}")
    return array


def vector(name: str, value: Any) -> np.ndarray:
    array = np.atleast_1d(numbers(name, value))
    if array.ndim > 1 or not array.size:
        raise SettingError(f"{name} must be a vector of numbers, but its shape is {array.shape}")
    return array


def steps(name: str, value: Any) -> np.ndarray:
    """One count of steps, or an array of them."""
    array = numbers(name, value)
    if not array.size or (array < 0).any() or (array != array.round()).any():
        raise SettingError(f"{name} must be whole numbers of at least 0, got {value!r:.80}")
    return array.astype(np.int64)


def filled[T](kind: type[T], settings: dict[str, Any], prefix: str = "") -> T:
    """A dataclass with these settings, all of which it must know."""
    known = [entry.name for entry in fields(kind)]  # type: ignore[arg-type]
    if unknown := [name for name in settings if name not in known]:
        raise SettingError(
            f"There is no setting '{prefix}{unknown[0]}'. The settings are: {', '.join(known)}."
        )
    return kind(**settings)


def fits_in_memory(what: str, size: float, advice: str) -> None:
    """Refuse an allocation of `size` bytes that would take over a quarter of the machine's memory."""
    limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 4
    if size > limit:
        raise SettingError(
            f"{what} would take {size / 1e9:,.1f} GB, and the limit is a quarter of this machine's "
            f"memory ({limit / 1e9:,.1f} GB). {advice}"
        )
