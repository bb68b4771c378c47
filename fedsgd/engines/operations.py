"""The table of ATen operations, each written in the language of `ir`.

Views, in-place variants and composite operations need no entry: the tracer reads views off their
strides, splits `x.op_()` into `op` and a copy, and takes torch's own decompositions for the rest.

A rule takes the graph, an example of the output, and the operation's arguments in schema order
with nodes in place of tensors. Arguments that the rule does not name must be at their defaults.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsgd.engines.ir import COMPARISONS, Graph, Node, Shape, addressing, broadcast_shapes, dense_strides
from fedsgd.engines.refusal import Untraceable

Operand = Node | float
Axes = Sequence[int] | int | None
Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}

# Real functions of one argument that back ends provide under the same name.
FUNCTIONS = (
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _direct(name: str, g: Graph, out: Tensor, *operands: Operand) -> Node:
    return g.cast(operands[0], out.dtype).apply(name, *operands[1:])


def _rounding(name: str, g: Graph, out: Tensor, x: Node) -> Node:
    return x.apply(name) if x.dtype.is_floating_point else x


def _compare(name: str, g: Graph, out: Tensor, x: Node, y: Operand) -> Node:
    examples: list[Any] = [
        torch.empty((1,) * len(v.shape), dtype=v.dtype) if isinstance(v, Node) else v for v in (x, y)
    ]
    return g.cast(x, torch.result_type(*examples)).apply(name, y)


RULES |= {name: partial(_direct, name) for name in (*FUNCTIONS, "mul", "neg", "abs", "atan2")}
RULES |= {name: partial(_rounding, name) for name in ("floor", "ceil", "trunc", "round")}
RULES |= {name: partial(_compare, name) for name in COMPARISONS}
RULES |= {"maximum": partial(_direct, "max"), "minimum": partial(_direct, "min")}
RULES |= {
    f"{kind}_{name}": partial(_direct, name)
    for kind in ("bitwise", "logical")
    for name in ("and", "or", "xor")
}
RULES |= dict.fromkeys(("__lshift__", "bitwise_left_shift"), partial(_direct, "shift_left"))
RULES |= dict.fromkeys(("__rshift__", "bitwise_right_shift"), partial(_direct, "shift_right"))


@rule("clone", "_to_copy")
def _convert(g: Graph, out: Tensor, x: Node, *options: Any) -> Node:
    return g.cast(x, out.dtype)


@rule("fill")
def _fill(g: Graph, out: Tensor, x: Node, value: Operand) -> Node:
    return g.cast(value, out.dtype)


@rule("add")
def _add(g: Graph, out: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Node:
    return g.cast(x, out.dtype) + g.cast(y, out.dtype) * alpha


@rule("sub")
def _sub(g: Graph, out: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Node:
    return g.cast(x, out.dtype) - g.cast(y, out.dtype) * alpha


@rule("rsub")
def _rsub(g: Graph, out: Tensor, x: Operand, y: Operand, alpha: float = 1) -> Node:
    return _sub(g, out, y, x, alpha)


def _divisor(g: Graph, y: Operand, dtype: torch.dtype) -> Node:
    y = g.cast(y, dtype)
    return y if dtype.is_floating_point else y.require(y.apply("ne", 0), "an integer was divided by zero")


@rule("fmod")
def _fmod(g: Graph, out: Tensor, x: Operand, y: Operand) -> Node:
    return g.cast(x, out.dtype).apply("fmod", _divisor(g, y, out.dtype))


def _sign_differs(rest: Node, y: Node) -> Node:
    return rest.apply("ne", 0) & rest.apply("lt", 0).apply("xor", y.apply("lt", 0))


@rule("remainder")
def _remainder(g: Graph, out: Tensor, x: Operand, y: Operand) -> Node:
    rest = _fmod(g, out, x, y)
    return _sign_differs(rest, g.cast(y, out.dtype)).where(rest + y, rest)


@rule("floor_divide")
def _floor_divide(g: Graph, out: Tensor, x: Operand, y: Operand) -> Node:
    x, y, rest = g.cast(x, out.dtype), _divisor(g, y, out.dtype), _fmod(g, out, x, y)
    if not out.dtype.is_floating_point:
        return x / y - _sign_differs(rest, y)
    # floor(x / y) would make 1 // 0.1 equal to 10, where Python and torch give 9.
    return y.apply("eq", 0).where(x / y, ((x - rest) / y - _sign_differs(rest, y)).apply("round"))


@rule("div")
def _div(g: Graph, out: Tensor, x: Operand, y: Operand, rounding: str | None = None) -> Node:
    if rounding == "floor":
        return _floor_divide(g, out, x, y)
    quotient = g.cast(x, out.dtype) / _divisor(g, y, out.dtype)
    return _rounding("trunc", g, out, quotient) if rounding else quotient


@rule("reciprocal")
def _reciprocal(g: Graph, out: Tensor, x: Node) -> Node:
    return g.constant(1, out.dtype) / x


@rule("rsqrt")
def _rsqrt(g: Graph, out: Tensor, x: Node) -> Node:
    return _reciprocal(g, out, _direct("sqrt", g, out, x))


@rule("pow")
def _pow(g: Graph, out: Tensor, x: Operand, power: Operand) -> Node:
    x = g.cast(x, out.dtype)
    if isinstance(power, Node) and power.op == "constant":
        power = power.detail
    if not isinstance(power, Node):
        if power in (0, 1, 2, 3, 4):
            return math.prod([x] * int(power), start=g.constant(1, out.dtype))
        if power == 0.5:
            return x.apply("sqrt")
        if power in (-0.5, -1, -2):
            return _reciprocal(g, out, _pow(g, out, x, -power))
    if not out.dtype.is_floating_point:
        raise Untraceable("it raises an integer tensor to a large or varying power")
    if x.op == "constant" and 0 < x.detail < 1 and isinstance(power, Node):
        # A decay such as 0.9**t soon underflows, which is the C library's slowest case.
        vanishes = g.cast(power, out.dtype).apply("gt", -750 / math.log(x.detail))
        return vanishes.where(
            g.constant(0, out.dtype), x.apply("pow", vanishes.where(g.constant(0, out.dtype), power))
        )
    return x.apply("pow", power)


@rule("sigmoid")
def _sigmoid(g: Graph, out: Tensor, x: Node) -> Node:
    return _reciprocal(g, out, _direct("neg", g, out, x).apply("exp") + 1)


@rule("sign", "sgn")
def _sign(g: Graph, out: Tensor, x: Node) -> Node:
    return x.apply("gt", 0).where(g.constant(1, x.dtype), x.apply("lt", 0).where(g.constant(-1, x.dtype), 0))


@rule("relu")
def _relu(g: Graph, out: Tensor, x: Node) -> Node:
    return x.apply("lt", 0).where(g.constant(0, x.dtype), x)


@rule("isnan")
def _isnan(g: Graph, out: Tensor, x: Node) -> Node:
    return x.apply("ne", x)


@rule("bitwise_not", "logical_not")
def _not(g: Graph, out: Tensor, x: Node) -> Node:
    return g.cast(x, out.dtype).apply("xor", -1)


@rule("where")
def _where(g: Graph, out: Tensor, condition: Node, x: Operand, y: Operand) -> Node:
    return g.cast(condition, torch.bool).where(g.cast(x, out.dtype), y)


@rule("clamp", "clamp_min")
def _clamp(g: Graph, out: Tensor, x: Node, low: Operand | None, high: Operand | None = None) -> Node:
    x = g.cast(x, out.dtype)
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


@rule("clamp_max")
def _clamp_max(g: Graph, out: Tensor, x: Node, high: Operand) -> Node:
    return _clamp(g, out, x, None, high)


def _axes(x: Node, axes: Axes) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
    return [axis % len(x.shape) for axis in listed] if x.shape else []


def _reduction(name: str, g: Graph, out: Tensor, x: Node, *options: Any) -> Node:
    # The options are the axes, keepdim and a dtype, of which `out` already shows the last two.
    axes = options[0] if options and not isinstance(options[0], torch.dtype) else None
    return g.reshape(g.reduce(name, g.cast(x, out.dtype), _axes(x, axes)), out.shape)


RULES |= {
    operation: partial(_reduction, name)
    for operation, name in {"sum": "sum", "prod": "prod", "amax": "max", "amin": "min"}.items()
}
RULES |= {"any": partial(_reduction, "max"), "all": partial(_reduction, "min")}


@rule("mean")
def _mean(g: Graph, out: Tensor, x: Node, *options: Any) -> Node:
    return _reduction("sum", g, out, x, *options) / (x.size // out.numel())


@rule("var")
def _var(g: Graph, out: Tensor, x: Node, axes: Axes, correction: float | None, keepdim: bool) -> Node:
    count = x.size // out.numel()
    centred = x - g.reduce("sum", x, _axes(x, axes)) / count
    freedom = max(0, count - (1 if correction is None else correction))
    return _reduction("sum", g, out, centred * centred, axes) / freedom


@rule("var_mean")
def _var_mean(g: Graph, out: Any, x: Node, axes: Axes, correction: float | None, keepdim: bool) -> Any:
    return _var(g, out[0], x, axes, correction, keepdim), _mean(g, out[1], x, axes)


@rule("linalg_vector_norm")
def _norm(g: Graph, out: Tensor, x: Node, order: float, axes: Axes, *options: Any) -> Node:
    x = g.cast(x, out.dtype)
    if math.isinf(order):
        return _reduction("max" if order > 0 else "min", g, out, x.apply("abs"), axes)
    if order == 0:
        return _reduction("sum", g, out, x.apply("ne", 0), axes)
    powers = _pow(g, out, x if order == 2 else x.apply("abs"), order)
    return _pow(g, out, _reduction("sum", g, out, powers, axes), 1 / order)


def _along(g: Graph, shape: Sequence[int], axis: int) -> Node:
    """Each element's position along one axis."""
    return g.view(g.iota(shape[axis]), shape, [place == axis for place in range(len(shape))])


def _first_extreme(name: str, g: Graph, out: Tensor, x: Node, axis: int | None, keepdim: bool) -> Node:
    if axis is None or not x.shape:
        x, axis = g.reshape(x, (x.size,)), 0
    axis %= len(x.shape)
    found = x.apply("eq", g.reduce(name, x, [axis])) | x.apply("ne", x)
    return _reduction("min", g, out, found.where(_along(g, x.shape, axis), x.shape[axis]), axis)


def _extreme(name: str, g: Graph, out: Any, x: Node, axis: int | None = None, keepdim: bool = False) -> Any:
    if axis is None:
        return _reduction(name, g, out, x)
    return _reduction(name, g, out[0], x, axis), _first_extreme(name, g, out[1], x, axis, keepdim)


for _name in ("max", "min"):
    RULES |= {_name: partial(_extreme, _name), f"arg{_name}": partial(_first_extreme, _name)}


@rule("mm", "bmm", "mv", "dot")
def _matmul(g: Graph, out: Tensor, x: Node, y: Node) -> Node:
    if len(y.shape) > 1:
        x, y = g.reshape(x, (*x.shape, 1)), g.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    return _reduction("sum", g, out, x * y, -1 if len(y.shape) == 1 else -2)


@rule("addmm", "addmv")
def _addmm(g: Graph, out: Tensor, bias: Node, x: Node, y: Node, beta: float, alpha: float) -> Node:
    product = _matmul(g, out, x, y) * alpha
    return product + bias * beta if beta else product


@rule("cat")
def _cat(g: Graph, out: Tensor, pieces: list[Node], axis: int) -> Node:
    return pieces[0] if len(pieces) == 1 else g.joined([g.cast(x, out.dtype) for x in pieces], axis)


@rule("constant_pad_nd")
def _pad(g: Graph, out: Tensor, x: Node, widths: list[int], value: float) -> Node:
    if min(widths) < 0:
        raise Untraceable("it pads by a negative width")
    strides = dense_strides(out.shape)
    start = sum(width * stride for width, stride in zip(widths[::2], reversed(strides), strict=False))
    filled = g.broadcast(g.constant(value, out.dtype), out.shape)
    return g.scatter(filled, g.constant(start, torch.int64), x, strides)


@rule("slice_scatter")
def _slice_scatter(g: Graph, out: Tensor, x: Node, part: Node, axis: int, *bounds: int | None) -> Node:
    start, _, step = slice(*bounds).indices(x.shape[axis])
    strides = list(dense_strides(x.shape))
    offset = g.constant(start * strides[axis], torch.int64)
    strides[axis] *= step
    return g.scatter(x, offset, part, strides)


def _indexed_places(
    g: Graph, x: Node, strides: Shape, indices: Sequence[Node | None], wrap: bool = True
) -> tuple[Node, Shape, Shape]:
    """Offsets, shape and strides of the elements that advanced indexing selects."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Untraceable("it indexes with a mask, which gives a shape that varies; torch.where avoids that")
    offsets = g.constant(0, torch.int64)
    for axis, index in given.items():
        offsets = offsets + g.checked_index(index, x.shape[axis], wrap) * strides[axis]
    picked = broadcast_shapes(*(index.shape for index in given.values()))
    rest = [axis for axis in range(len(x.shape)) if axis not in given]
    # The picked dimensions stay in place only when the indices are next to each other.
    split = min(given) if max(given) - min(given) < len(given) else 0
    before, after = rest[:split], rest[split:]
    return (
        g.reshape(g.broadcast(offsets, picked), picked + (1,) * len(after)),
        (*(x.shape[axis] for axis in before), *picked, *(x.shape[axis] for axis in after)),
        (*(strides[axis] for axis in before), *(0,) * len(picked), *(strides[axis] for axis in after)),
    )


@rule("index")
def _index(g: Graph, out: Tensor, x: Node, indices: Sequence[Node | None]) -> Node:
    return _pick(g, x, indices, wrap=True)


def _pick(g: Graph, x: Node, indices: Sequence[Node | None], wrap: bool) -> Node:
    base, strides, start = addressing(x)
    offsets, shape, steps = _indexed_places(g, x, strides, indices, wrap)
    return g.gather(base, offsets + start, shape, steps)


@rule("index_select")
def _index_select(g: Graph, out: Tensor, x: Node, axis: int, index: Node) -> Node:
    indices = [None] * (axis % len(x.shape)) + [index]
    return g.reshape(_pick(g, x, indices, wrap=False), out.shape)


@rule("index_put", "_index_put_impl")
def _index_put(g: Graph, out: Tensor, x: Node, indices: list[Any], values: Node, add: bool, *_: Any) -> Node:
    mask = indices[0]
    if len(indices) == 1 and mask.dtype == torch.bool and values.size == 1:
        mask = g.reshape(mask, mask.shape + (1,) * (len(x.shape) - len(mask.shape)))
        values = g.reshape(g.cast(values, x.dtype), ())
        return mask.where(x + values if add else values, x)
    offsets, shape, strides = _indexed_places(g, x, dense_strides(x.shape), indices)
    return g.scatter(x, offsets, g.broadcast(values, shape), strides, add)


def _places_along(g: Graph, x: Node, axis: int, index: Node) -> tuple[Node, list[int]]:
    strides = list(dense_strides(x.shape))
    offsets = g.checked_index(index, x.shape[axis]) * strides[axis]
    strides[axis] = 0
    return offsets, strides


@rule("gather")
def _gather(g: Graph, out: Tensor, x: Node, axis: int, index: Node) -> Node:
    offsets, strides = _places_along(g, x, axis, index)
    return g.gather(x, offsets, index.shape, strides)


def _scatter(add: bool, g: Graph, out: Tensor, x: Node, axis: int, index: Node, source: Operand) -> Node:
    offsets, strides = _places_along(g, x, axis, index)
    source = g.cast(source, x.dtype)
    values = g.view(source, index.shape, dense_strides(source.shape) or (0,) * len(index.shape))
    return g.scatter(x, offsets, values, strides, add)


RULES |= {"scatter": partial(_scatter, False), "scatter_add": partial(_scatter, True)}


@rule("flip")
def _flip(g: Graph, out: Tensor, x: Node, axes: list[int]) -> Node:
    for axis in _axes(x, axes):
        x = _index_select(g, out, x, axis, g.constant(x.shape[axis] - 1, torch.int64) - g.iota(x.shape[axis]))
    return x
