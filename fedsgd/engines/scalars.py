"""Python numbers whose value is known only when the kernel runs.

`tensor.item()`, a counter such as `self.t`, and a scheduled `group["lr"]` are all `Number`s during
a trace. They follow Python's arithmetic, and stay "weak" beside tensors, as Python's numbers do.
"""

import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from fedsgd.engines import trees
from fedsgd.engines.primitives import machine
from fedsgd.engines.refusal import Untraceable

_KINDS = {torch.float64: float, torch.int64: int}
_PLAIN = (int, float, np.float64, np.int64, np.bool_)


def tensor_of(value: Any) -> Tensor:
    return value.tensor if type(value) is Number else trees.as_tensor(value)


def number_from(tensor: Tensor) -> Any:
    """`tensor.item()`. A bool is decided on the spot, since code may test it with `is True`."""
    return machine().decide(tensor) if tensor.dtype == torch.bool else Number(tensor)  # type: ignore[attr-defined]


def _arithmetic(name: str, left: Any, right: Any) -> Any:
    if not all(isinstance(x, _PLAIN) for x in (left, right)):
        return NotImplemented
    x, y = tensor_of(left), tensor_of(right)
    operation = getattr(operator, name)
    whole = not (x.is_floating_point() or y.is_floating_point() or name in ("truediv", "pow"))
    x, y = (x.long(), y.long()) if whole else (x.double(), y.double())
    if name in ("truediv", "floordiv", "mod") and type(right) is Number:
        y = machine().require(
            y, y != 0, "a Python number was divided by zero, which only the eager engine can catch"
        )
    if name in ("floordiv", "mod") and not whole:  # A power of integers is held as a float.
        x = machine().require(x, x.abs() < 2.0**53, "a Python number outgrew 53 bits before % or //")
    result = operation(x, y)
    if whole and name in ("add", "sub", "mul"):
        fits = operation(x.double(), y.double()).abs() < 2.0**62
        result = machine().require(result, fits, "a Python integer outgrew 64 bits")
    return number_from(result)


def _unknown(use: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise Untraceable(f"it {use} a number that changes from step to step")

    return refuse


class Number:
    """An int or a float, held as a traced scalar tensor."""

    def __init__(self, tensor: Tensor) -> None:
        dtype = torch.float64 if tensor.is_floating_point() else torch.int64
        self.tensor = tensor.detach().reshape(()).to(dtype, copy=True)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return _KINDS[self.tensor.dtype]  # So that isinstance(t, int) answers as it does in Python.

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Number:
        return _arithmetic("mul", self, -1)

    def __pos__(self) -> Number:
        return self

    def __abs__(self) -> Number:
        return Number(self.tensor.abs())

    def __floor__(self) -> Number:
        return Number(self.tensor.floor().long())

    def __ceil__(self) -> Number:
        return Number(self.tensor.ceil().long())

    def __deepcopy__(self, memo: dict[int, Any]) -> Number:
        return self

    __float__ = _unknown("calls float(), or a function that needs a plain float, on")
    __int__ = __round__ = _unknown("calls int() or round() on")
    __index__ = _unknown("indexes a list, or counts a range, with")
    __hash__ = _unknown("looks up, in a dict or a set,")
    __str__ = __format__ = _unknown("prints or formats")
    __array__ = _unknown("gives NumPy")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = {"power": "pow", "absolute": "abs"}.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or options or not hasattr(torch, name) or any(map(_is_array, inputs)):
            self.__array__()
        return number_from(getattr(torch, name)(*(tensor_of(x).double() for x in inputs)))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_with_numbers(func, args, kwargs or {})


def _is_array(value: Any) -> bool:
    return not isinstance(value, _PLAIN)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_"):
    setattr(Number, f"__{_name.rstrip('_')}__", lambda a, b, name=_name: _arithmetic(name, a, b))
    setattr(Number, f"__r{_name.rstrip('_')}__", lambda a, b, name=_name: _arithmetic(name, b, a))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Number, f"__{_name}__", lambda a, b, name=_name: _arithmetic(name, a, b))


def has_numbers(*values: Any) -> bool:
    return any(type(x) is Number or (type(x) in (tuple, list) and has_numbers(*x)) for x in values)


def call_with_numbers(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a torch function with tensors in place of Numbers, in the dtype a Python number would take."""
    name = getattr(func, "__name__", "").rstrip("_")
    beside = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    widest = max(beside, key=lambda x: (x.is_floating_point(), x.dim() > 0, x.itemsize), default=None)

    def weak(value: Any) -> Tensor:
        example = value.__class__(1)
        dtype = torch.tensor(example).dtype if widest is None else torch.result_type(widest, example)
        return tensor_of(value).to(kwargs.get("dtype") or dtype, copy=True)

    def convert(value: Any) -> Any:
        return weak(value) if type(value) is Number else value

    if name in ("tensor", "as_tensor") and type(args[0]) is Number:
        return convert(args[0])
    if name in ("full", "full_like", "new_full"):
        *shape, value = args
        return func(*shape, value.__class__(1), **kwargs).fill_(value.tensor)
    if any(type(x) is not Number and has_numbers(x) for x in args):
        raise Untraceable(f"it gives {name} a list of numbers that change from step to step")
    if name in ("add", "sub") and len(args) == 3:  # The old form, x.add_(alpha, y).
        args, kwargs = (args[0], args[2]), {"alpha": args[1]}
    operands = [convert(x) for x in args]
    options = {key: convert(value) for key, value in kwargs.items()}
    # These take no tensor for their factor, so it goes into the operand that it scales.
    factor = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}.get(name, "")
    if isinstance(options.get(factor), Tensor):
        operands[1] = tensor_of(operands[1]).to(options[factor].dtype) * options.pop(factor)
    if name in ("clamp", "clip") and isinstance(args[0], Tensor):  # Its bounds must be of one kind.
        operands = [x if x is None or isinstance(x, Tensor) else weak(x) for x in operands]
        options = {key: x if x is None or isinstance(x, Tensor) else weak(x) for key, x in options.items()}
    return func(*operands, **options)


def _lifted(plain: Callable[..., Any], traced: Callable[..., Tensor]) -> Callable[..., Any]:
    def either(*args: Any, **kwargs: Any) -> Any:
        if (
            kwargs
            or not machine().tracing
            or not any(type(x) is Number or isinstance(x, Tensor) for x in args)
        ):
            return plain(*args, **kwargs)
        return number_from(traced(*(tensor_of(x).double() for x in args)))

    return either


def _extreme(plain: Callable[..., Any], better: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def pick(best: Any, other: Any) -> Any:
        x, y = tensor_of(best), tensor_of(other)
        dtype = torch.promote_types(x.dtype, y.dtype)
        x, y = x.to(dtype), y.to(dtype)
        return Number(torch.where(better(y, x), y, x))

    def either(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 and Number in map(type, args) and not kwargs and not any(map(_is_array, args)):
            return reduce(pick, args)
        return plain(*args, **kwargs)

    return either


_MATH = (
    "sqrt",
    "exp",
    "expm1",
    "log1p",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "tanh",
    "erf",
    "pow",
    "isfinite",
    "isnan",
)
# Each function's stand-in accepts Numbers too, and does exactly as the original without them.
STAND_INS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): _lifted(getattr(math, name), getattr(torch, name)) for name in _MATH},
    math.log: _lifted(math.log, lambda x, base=None: x.log() if base is None else x.log() / base.log()),
    min: _extreme(min, operator.lt),
    max: _extreme(max, operator.gt),
}


_ORIGINALS = {id(stand_in): plain for plain, stand_in in STAND_INS.items()}


def original(value: Any) -> Any:
    """The function that `value` stands in for, or else the value itself."""
    return _ORIGINALS.get(id(value), value)


@contextmanager
def math_on_numbers(imports: list[tuple[Any, str]]) -> Iterator[None]:
    """Let `math.sqrt(t)` and `min(t, 100)` take Numbers. These C functions offer no hook for that.

    `imports` are the other (namespace, name) places that hold one, after `from math import sqrt`.
    """
    homes = [(sys.modules[plain.__module__], plain.__name__) for plain in STAND_INS]
    with ExitStack() as stack:
        for namespace, name in homes + imports:
            stack.enter_context(patch.object(namespace, name, STAND_INS[original(getattr(namespace, name))]))
        yield
