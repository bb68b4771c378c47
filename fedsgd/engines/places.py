"""Indices as sums of loop counters, which lets a back end follow a view at no cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedsgd.engines.ir import Node, coordinates


@dataclass(frozen=True)
class Place:
    """An index of the form constant + step·lane + Σ factor·counter. The counters are a back end's values."""

    constant: int = 0
    step: int = 0
    counters: tuple[tuple[Any, int], ...] = ()


Position = tuple[Place, ...]


def combine(position: Position, factors: Sequence[int], constant: int = 0) -> Place:
    """constant + Σ factor·place."""
    step, counters = 0, dict[Any, int]()
    for place, factor in zip(position, factors, strict=True):
        constant += factor * place.constant
        step += factor * place.step
        for counter, inner in place.counters if factor else ():
            counters[counter] = counters.get(counter, 0) + factor * inner
    return Place(constant, step, tuple(counters.items()))


def behind(view: Node, position: Position) -> tuple[Node, Position]:
    """The base of a view that crosses no dimension, and the position in it."""
    base = view.args[0]
    start, *steps = coordinates(base.shape, view.shape, *view.detail) or [()]
    return base, tuple(
        combine(position, [step[axis] for step in steps], first) for axis, first in enumerate(start)
    )
