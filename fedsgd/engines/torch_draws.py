"""Serves dropout, `torch.randn` and their like from a `Draw`, so that all engines see the same values.

Inside `drawing_from`, the seed of torch's generator counts the random operations so far. Code that
saves and restores the generator, as activation checkpointing does, so gets the same values again.
What is not served here is left to torch, and a trace refuses it: rare distributions, a generator
of the user's own, and draws after the user has seeded torch's.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedsgd.engines.primitives import machine
from fedsgd.engines.randomness import Draw
from fedsgd.engines.recorder import DispatchMode, untraced

_MOST_OPERATIONS = 2**32
_SEED_OF_TRACES = 0x2545F4914F6CDD1D
_DRAWING_NAMES = re.compile(
    "rand|dropout|bernoulli|normal_?$|uniform|exponential|gumbel|attention|lstm|gru|rnn"
)


def _uniform(draw: Draw, like: Tensor, given: dict[str, Any]) -> Tensor:
    # Whole multiples of the dtype's precision, since rounding a float64 could give 1.
    resolution = torch.finfo(like.dtype).eps / 2
    low, high = given.get("from", 0), given.get("to", 1)
    return low + (high - low) * resolution * (draw.uniform(like.shape) / resolution).floor()


def _normal(draw: Draw, like: Tensor, given: dict[str, Any]) -> Tensor:
    return given.get("mean", 0) + given.get("std", 1) * draw.normal(like.shape)


def _bernoulli(draw: Draw, like: Tensor, given: dict[str, Any]) -> Tensor:
    p = given.get("p", given["self"])
    if isinstance(p, Tensor):
        p = machine().require(p, (p >= 0) & (p <= 1), "a probability lies outside 0 … 1")
    return draw.bernoulli(p, like.shape)


def _integers(draw: Draw, like: Tensor, given: dict[str, Any]) -> Tensor | None:
    low, high = given.get("low", 0), given["high"]
    is_served = isinstance(high, int) and 0 < high - low <= 2**31
    return low + draw.integers(high - low, like.shape) if is_served else None


def _exponential(draw: Draw, like: Tensor, given: dict[str, Any]) -> Tensor:
    return (-draw.uniform(like.shape)).log1p() / -given["lambd"]


def _permutation(draw: Draw, like: Tensor, given: dict[str, Any]) -> Tensor:
    return draw.uniform(like.shape).argsort()


_DISTRIBUTIONS: dict[str, Callable[[Draw, Tensor, dict[str, Any]], Tensor | None]] = {
    **dict.fromkeys(("rand", "rand_like", "uniform_"), _uniform),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_"), _normal),
    **dict.fromkeys(("bernoulli", "bernoulli_"), _bernoulli),
    **dict.fromkeys(("randint", "randint_like"), _integers),
    "exponential_": _exponential,
    "randperm": _permutation,
}


def _result(name: str, given: dict[str, Any]) -> Tensor:
    """The tensor that the operation fills."""
    if name.endswith("_"):
        return given["self"]
    if "self" in given:
        return torch.empty_like(given["self"], dtype=given.get("dtype"))
    if operands := [x for x in given.values() if isinstance(x, Tensor)]:  # A normal's mean and deviation.
        return torch.empty_like(sum(operands[1:], operands[0]))
    # The schemas give their default, int64, as a number.
    dtype = torch.int64 if isinstance(given["dtype"], int) else given["dtype"]
    return torch.empty(given["size"] if "size" in given else given["n"], dtype=dtype)


class _Operations(DispatchMode):
    def __init__(self, source: Draw, first_seed: int, depth: int) -> None:
        super().__init__()
        self._source, self._first_seed, self._depth = source, first_seed, depth

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        count = torch.initial_seed() - self._first_seed
        is_ours = 0 <= count < _MOST_OPERATIONS and kwargs.get("generator") is None and "out" not in kwargs
        # A trace sees the body of a `loop` once, so it could not count the draws there.
        if name in _DISTRIBUTIONS and is_ours and machine().depth == self._depth:
            given = self.arguments(func, args, kwargs)
            result = _result(name, given)
            if result.is_complex() or not result.numel():
                return func(*args, **kwargs)
            if (values := _DISTRIBUTIONS[name](self._source.at(count), result, given)) is not None:
                torch.default_generator.manual_seed(self._first_seed + count + 1)
                return result.copy_(values)
        return func(*args, **kwargs)


@cache
def _may_draw(name: str) -> bool:
    return bool(_DRAWING_NAMES.search(name))


class _Functions(TorchFunctionMode):
    """Watching ATen operations is slow, so it is done only inside the functions that may draw."""

    def __init__(self, source: Callable[[], Draw], first_seed: int) -> None:
        super().__init__()
        self._source, self._first_seed, self._depth = source, first_seed, machine().depth
        self._operations: _Operations | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if self._operations is None and _may_draw(name):
            self._operations = _Operations(self._source(), self._first_seed, self._depth)
        if self._operations is None or not (_may_draw(name) or name in ("grad", "backward")):
            return func(*args, **(kwargs or {}))
        with self._operations:
            return func(*args, **(kwargs or {}))


@contextmanager
def drawing_from(source: Callable[[], Draw]) -> Iterator[None]:
    """Torch's random operations take their values from `source()`, which is called when first needed."""
    generator = torch.default_generator
    # Eagerly, what is left to torch must differ from call to call. Only the count since this seed matters.
    first_seed = _SEED_OF_TRACES if machine().tracing else int(torch.randint(2**62, ()))
    with untraced():
        state = generator.get_state()
    generator.manual_seed(first_seed)
    try:
        with _Functions(source, first_seed):
            yield
    finally:
        with untraced():
            generator.set_state(state)
