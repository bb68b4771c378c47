"""The pointwise operations on scalars and vectors.

The C library computes one lane at a time, so the functions that dominate learning and sampling
(exp, log, tanh, sine and cosine) are series here, accurate to a few units in the last place.
"""

import math
from collections.abc import Callable, Sequence

from fedsgd.engines.cpu.builder import Value
from fedsgd.engines.operations import FUNCTIONS

# Adding this to a double rounds it to a whole number, which then sits in the low bits.
_ROUNDER = 1.5 * 2.0**52
# ln 2 and π, each as a sum of parts short enough to be multiplied by a whole number exactly.
_LN2 = (float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33"))
_PI = (
    float.fromhex("0x1.921fb544p+1"),
    float.fromhex("0x1.0b4611a6p-33"),
    float.fromhex("0x1.3198a2e037073p-68"),
)
_LARGE_ANGLE = 1e5


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Estrin's scheme, whose chain of dependent operations is only logarithmic in the degree."""
    terms = [x.builder.literal(coefficient, x.kind) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [high.fma(x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _bits(x: Value) -> Value:
    return x.convert("bitcast", "i64")


def _power_of_two(exponent: Value) -> Value:
    return (exponent + 1023).apply("shift_left", 52).convert("bitcast", "double")


def _library(name: str, *operands: Value) -> Value:
    builder = operands[0].builder
    lanes = max(operand.lanes for operand in operands)
    calls = [builder.call(name, "double", 1, *(x.lane(place) for x in operands)) for place in range(lanes)]
    return builder.vector(calls)


def _except_where(unusual: Value, result: Value, name: str, x: Value) -> Value:
    """`result`, with the C library's answer in the rare lanes that a series cannot serve."""
    builder = x.builder
    address = builder.variable(result)
    with builder.only_if(unusual.any(), rare=True):
        builder.store(address, unusual.select(_library(name, x), result))
    return builder.load(address, "double", result.lanes)


def _reduced(x: Value) -> tuple[Value, Value]:
    """2ⁿ and a small r, with x = n·ln 2 + r."""
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    return _power_of_two(_bits(shifted)), whole.fma(-_LN2[1], whole.fma(-_LN2[0], x))


def _exp(x: Value) -> Value:
    scale, rest = _reduced(x)
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(14)])
    return _except_where(_abs(x).apply("gt", 700), series * scale, "exp", x)


def _tanh(x: Value) -> Value:
    # With m = e^2x − 1, taken without cancellation near 0, it is m/(m + 2). Past ±20 it rounds to ±1.
    bounded = x.apply("gt", 20).select(20, x.apply("lt", -20).select(-20, x))
    scale, rest = _reduced(bounded + bounded)
    series = rest * _polynomial(rest, [1 / math.factorial(power) for power in range(1, 15)])
    grown = series.fma(scale, scale - 1)
    return grown / (grown + 2)


def _log(x: Value) -> Value:
    # x = m·2^e with m between √½ and √2, and ln m = 2·atanh((m − 1)/(m + 1)).
    exponent = (_bits(x) - 0x3FE6A09E667F3BCD).apply("shift_right", 52)
    mantissa = (_bits(x) - exponent.apply("shift_left", 52)).convert("bitcast", "double")
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / (2 * power + 1) for power in range(11)])
    usual = x.apply("ge", 2.0**-1022).apply("and", x.apply("lt", math.inf))
    return _except_where(usual.apply("xor", 1), exponent.cast("double").fma(math.log(2), series), "log", x)


def _log1p(x: Value) -> Value:
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return _log(rounded) + lost.apply("ne", lost).select(0, lost)


def _wave(name: str, x: Value) -> Value:
    # sin x = ±sin(x − nπ) and cos x = ±sin(x − (n − ½)π), the sign by the parity of n.
    half = 0.5 * (name == "cos")
    shifted = x.fma(1 / math.pi, half) + _ROUNDER
    turns, rest = shifted - _ROUNDER - half, x
    for part in _PI:
        rest = turns.fma(-part, rest)
    series = rest * _polynomial(rest * rest, [(-1) ** n / math.factorial(2 * n + 1) for n in range(11)])
    signed = _bits(series).apply("xor", _bits(shifted).apply("shift_left", 63)).convert("bitcast", "double")
    return _except_where(_abs(x).apply("gt", _LARGE_ANGLE), signed, name, x)


def _abs(x: Value) -> Value:
    return x.builder.intrinsic("fabs", x) if x.is_float else x.apply("lt", 0).select(-x, x)


def _extreme(comparison: str, x: Value, y: Value) -> Value:
    picked = x.apply(comparison, y).select(x, y)  # This is y if either is NaN.
    return x.apply("ne", x).select(x, picked) if x.is_float else picked


def _shift(name: str, x: Value, count: Value) -> Value:
    """As in torch, a count outside the width shifts everything out. To LLVM it would be poison."""
    last = int(x.kind[1:]) - 1
    outside = count.apply("lt", 0).apply("or", count.apply("gt", last))
    shifted = x.apply(name, outside.select(last, count))
    return outside.select(0, shifted) if name == "shift_left" else shifted


_SERIES: dict[str, Callable[[Value], Value]] = {
    "exp": _exp,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "sin": lambda x: _wave("sin", x),
    "cos": lambda x: _wave("cos", x),
}
_INTRINSICS = {"sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "roundeven"}


def from_library(name: str, *operands: Value) -> Value:
    return _library(name, *(operand.cast("double") for operand in operands)).cast(operands[0].kind)


def compute(name: str, x: Value, *others: Value) -> Value:
    """The pointwise operation of `ir` with this name."""
    if name in _INTRINSICS:
        return x.builder.intrinsic(_INTRINSICS[name], x)
    # Code such as floor(log(t, 3)) counts on the C library's very rounding, and one lane is as fast there.
    if name in _SERIES and (name, x.lanes) != ("log", 1):
        return _SERIES[name](x.cast("double")).cast(x.kind)
    if name in FUNCTIONS or name in ("pow", "atan2"):
        return from_library(name, x, *others)
    match name:
        case "neg":
            return -x
        case "abs":
            return _abs(x)
        case "max" | "min":
            return _extreme("gt" if name == "max" else "lt", x, *others)
        case "where":
            return x.select(*others)
        case "shift_left" | "shift_right":
            return _shift(name, x, *others)
    return x.apply(name, *others)
