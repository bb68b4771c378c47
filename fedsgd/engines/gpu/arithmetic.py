"""The pointwise operations and the reductions, on scalars and blocks, with torch's meaning."""

from collections.abc import Callable

import torch

from fedsgd.engines.gpu.source import TYPES, Source, Value
from fedsgd.engines.ir import COMPARISONS, Shape
from fedsgd.engines.operations import FUNCTIONS

# Triton's own float32 division, square root, exp and the like are approximations. These are not.
LIBDEVICE = {name: name for name in (*FUNCTIONS, "pow", "atan2", "fmod", "floor", "ceil", "trunc")} | {
    "sqrt": "sqrt_rn",
    "div": "div_rn",
    "round": "rint",
}
_SYMBOLS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
_BITS = {torch.float64: torch.int64, torch.float32: torch.int32}
_ON_BOOLEANS = {"add": "or", "max": "or", "sub": "xor", "mul": "and", "min": "and", "div": "and"}


def cast(source: Source, x: Value, dtype: torch.dtype) -> Value:
    if x.dtype == dtype:
        return x
    return source.apply("{} != 0" if dtype == torch.bool else f"{{}}.to({TYPES[dtype]})", x, dtype=dtype)


def _shift(source: Source, name: str, x: Value, count: Value) -> Value:
    """As in torch, a count outside the width shifts everything out."""
    symbol, last = "<<" if name == "shift_left" else ">>", 8 * x.dtype.itemsize - 1
    if count.literal is not None and 0 <= count.literal <= last:
        return source.apply(f"{{}} {symbol} {{}}", x, count)
    outside = source.apply(f"({{0}} < 0) | ({{0}} > {last})", count, dtype=torch.bool)
    count = compute(source, "where", outside, source.literal(last, x.dtype), count)
    shifted = source.apply(f"{{}} {symbol} {{}}", x, count)
    return (
        compute(source, "where", outside, source.literal(0, x.dtype), shifted) if symbol == "<<" else shifted
    )


def compute(source: Source, name: str, *operands: Value) -> Value:
    """The pointwise operation of `ir` with this name."""
    x = operands[0]
    if x.dtype == torch.bool:
        name = _ON_BOOLEANS.get(name, name)
    if name in _SYMBOLS:
        dtype = torch.bool if name in COMPARISONS else x.dtype
        return source.apply(f"{{}} {_SYMBOLS[name]} {{}}", *operands, dtype=dtype)
    if name in LIBDEVICE and x.dtype.is_floating_point:
        return source.apply(f"libdevice.{LIBDEVICE[name]}({', '.join(['{}'] * len(operands))})", *operands)
    match name:
        case "where":
            return source.apply("tl.where({}, {}, {})", *operands)
        case "neg":  # Triton's -x is 0 - x, which is wrong in the sign of zero.
            return source.apply("{} * -1", x)
        case "abs":
            return source.apply("tl.abs({})", x)
        case "max" | "min":  # NaN if either is.
            symbol = ">" if name == "max" else "<"
            return source.apply(
                f"tl.where(({{0}} {symbol} {{1}}) | ({{0}} != {{0}}), {{0}}, {{1}})", *operands
            )
        case "div" | "fmod":  # Both round as C does. Only masked or failed lanes have a zero divisor.
            symbol = "//" if name == "div" else "%"
            return source.apply(f"{{0}} {symbol} tl.where({{1}} == 0, 1, {{1}})", *operands)
    return _shift(source, name, *operands)


def fold(source: Source, name: str, x: Value, axis: int | None, keep: bool = False) -> Value:
    """The reduction of `ir` with this name, over one axis of a block or over all. It may `keep` it."""
    if x.dtype == torch.bool:
        name = {"sum": "max", "prod": "min"}.get(name, name)
        return cast(source, fold(source, name, cast(source, x, torch.int32), axis, keep), torch.bool)
    shape: Shape = ()
    if axis is not None:
        axis %= len(x.shape)
        shape = x.shape[:axis] + (1,) * keep + x.shape[axis + 1 :]
    if shape == x.shape:
        return x
    call = f"tl.reduce({x}, {axis}, multiply" if name == "prod" else f"tl.{name}({x}, {axis}"
    folded = source.pure(f"{call}, keep_dims={keep})", x.dtype, shape)
    if name in ("max", "min") and x.dtype.is_floating_point:  # Triton's pass over a NaN.
        has_nan = fold(source, "max", compute(source, "ne", x, x), axis, keep)
        return compute(source, "where", has_nan, source.literal(torch.nan, x.dtype), folded)
    return folded


def only_one(source: Source, x: Value, is_it: Value, total: Callable[[Value], Value]) -> Value:
    """The one element of each `total` at which `is_it` holds, exactly: the sum of its bits and zeros."""
    bits = _BITS.get(x.dtype, x.dtype)
    word = source.apply(f"{{}}.to({TYPES[bits]}, bitcast=True)", x, dtype=bits)
    word = total(compute(source, "where", is_it, word, source.literal(0, bits)))
    return source.apply(f"{{}}.to({TYPES[x.dtype]}, bitcast=True)", word, dtype=x.dtype)
