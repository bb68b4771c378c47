"""Records a step with its ATen operations kept whole, since torch's own kernels will run them."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fedsgd.engines import trees
from fedsgd.engines.batched.calls import Call
from fedsgd.engines.ir import COMPARISONS
from fedsgd.engines.operations import FUNCTIONS
from fedsgd.engines.recorder import DTYPES, Recorder, has_decomposition, is_composite, tensors_in
from fedsgd.engines.refusal import Untraceable

# In the language of `ir`, picking a row of a tensor that many lanes share does not give each a copy of it.
_MOVES = frozenset({"clone", "_to_copy", "cat", "index", "index_select", "index_put", "_index_put_impl"})
# These are as quick in that language, and need no vmap there.
_ARITHMETIC = frozenset(
    {
        *FUNCTIONS,
        *COMPARISONS,
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "neg",
        "abs",
        "where",
        "fill",
        "sum",
        "mean",
    }
    | {"fmod", "remainder", "floor_divide", "maximum", "minimum", "__lshift__", "__rshift__"}
    | {f"{kind}_{name}" for kind in ("bitwise", "logical") for name in ("and", "or", "xor", "not")}
)
_VARYING = frozenset({torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output})
# Under vmap, an index past the end of one lane's embedding would read the next lane's. For the
# losses, vmap has no rule or one that warns, or their checks would be dropped with an unused value.
_DECOMPOSED = frozenset(
    {"embedding", "binary_cross_entropy", "nll_loss_forward", "nll_loss_backward", "log_sigmoid_backward"}
)


def _on_meta(value: Any) -> Any:
    return trees.map_tree(lambda _, x: x.to("meta") if isinstance(x, Tensor) else x, value)


class WholeRecorder(Recorder):
    dtypes = (*DTYPES, torch.float16, torch.bfloat16, torch.int16, torch.int8, torch.uint8)

    def _compute(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in([*args, *kwargs.values()])
        is_aten, varies = func.namespace == "aten", not _VARYING.isdisjoint(func.tags)
        if is_aten and (name in _MOVES or (name in _ARITHMETIC and all(x.dtype in DTYPES for x in inputs))):
            return self._lower(func, name, args, kwargs)
        if name in _DECOMPOSED or is_composite(func) or (varies and has_decomposition(func)):
            return self._decompose(func, args, kwargs)
        if not is_aten:
            raise Untraceable(f"it calls {func}, which may do more than compute its result")
        if varies:
            raise Untraceable(f"it calls {name}, whose result has a shape that varies")
        outputs = self._example_outputs(func, list(args), kwargs)
        if torch.Tag.pointwise in func.tags:
            args = self._promoted(args)
        call, operands = Call.of(func, args, kwargs)
        whole = self.graph.add(
            "check" if outputs is None else "call", [self._node(x) for x in operands], (), torch.bool, call
        )
        for place, output in enumerate(tensors_in(outputs)):
            if output.numel():
                self._bind(
                    output, self.graph.add("output", (whole,), tuple(output.shape), output.dtype, place)
                )
        return outputs

    def _example_outputs(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        def harmless(_: str, x: Any) -> Any:
            is_traced = isinstance(x, Tensor) and self.is_traced(x)
            return torch.full_like(x, int(x.is_floating_point())) if is_traced else x

        def own(_: str, x: Any) -> Tensor:
            if not isinstance(x, Tensor):
                raise Untraceable(f"it calls {func}, which gives a plain Python value")
            return torch.empty_like(x, device="cpu")

        args, kwargs = trees.map_tree(harmless, (args, kwargs))
        try:
            return trees.map_tree(own, func(*args, **kwargs))
        except RuntimeError:  # No one value suits all operations: a matrix of ones has no inverse.
            return trees.map_tree(own, func(*_on_meta(args), **_on_meta(kwargs)))

    def _promoted(self, args: Sequence[Any]) -> list[Any]:
        """A real scalar yields to the dtype of a vector beside it. In lanes it would be a vector itself."""
        vectors = [x.dtype for x in tensors_in(args) if x.dim() and x.is_floating_point()]
        with self:
            return [
                x.to(reduce(torch.promote_types, vectors))
                if vectors and isinstance(x, Tensor) and not x.dim() and x.is_floating_point()
                else x
                for x in args
            ]
