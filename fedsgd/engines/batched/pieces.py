"""Traces a function that has loops, and compiles the straight pieces between their ends.

So a loop's body is compiled once, however many turns it takes.
"""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from fedsgd.engines.gpu.numerics import fixed_order

Values = dict[fx.Node, Any]

# On a GPU, or once compiled, these add in an order that varies, unless torch is told otherwise. Telling it
# so for all pieces would make each write to a table sort its indices.
_ATOMIC = re.compile(
    r"(scatter|index)_(add|reduce)|^put|^cumsum|embedding|histc|col2im|unpool"
    r"|(pool|pad|upsample|unfold|grid_sampler).*backward"
)
_INDEX_PUTS = frozenset({"index_put", "_unsafe_index_put"})

_library = torch.library.Library("fedsgd", "FRAGMENT")
_library.define("loop_start(Tensor[] carries, int turns) -> Tensor[]")
_library.define("loop_end(Tensor[] carries) -> Tensor[]")
_START, _END = torch.ops.fedsgd.loop_start.default, torch.ops.fedsgd.loop_end.default
for _mark in (_START, _END):
    torch.library.register_fake(
        _mark, lambda carries, *_: [torch.empty_like(x) for x in carries], lib=_library
    )


def repeated(turns: int, body: Callable[[Tensor, list[Tensor]], list[Tensor]], starts: list[Tensor]) -> Any:
    """For a function that `Pieces` traces: `carries = body(index, carries)`, so many times."""

    def own(carries: Sequence[Tensor]) -> list[Tensor]:
        return [carry.clone(memory_format=torch.contiguous_format) for carry in carries]

    index, *carries = _START(own([starts[0].new_zeros(1, dtype=torch.int64), *starts]), turns)
    return _END(own([index + 1, *body(index, carries)]))[1:]


def compiled(module: fx.GraphModule) -> Callable[..., Any]:
    # `deterministic` keeps timings from choosing the order of a sum.
    return torch.compile(module, fullgraph=True, dynamic=False, options={"deterministic": True})


def _name(node: fx.Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _is_atomic(node: fx.Node) -> bool:
    if _name(node) in _INDEX_PUTS:
        return node.args[3:4] == (True,)  # Whether it accumulates.
    if _name(node) == "max_pool2d_with_indices_backward":
        window, stride, _, dilation = node.args[2:6]
        return stride not in ([], window) or dilation not in ([1], [1, 1])  # Whether windows may overlap.
    return bool(_ATOMIC.search(_name(node)))


def _is_free(node: fx.Node) -> bool:
    """Each piece makes such a value for itself, so that no piece hands on a view of another tensor."""
    is_view = getattr(node.target, "is_view", False) or _name(node) == "_unsafe_view"
    is_part = node.target is operator.getitem and _is_free(node.all_input_nodes[0])
    return is_view or is_part or node.op == "get_attr"


class _Piece:
    def __init__(self, whole: fx.GraphModule, nodes: list[fx.Node]) -> None:
        graph, inside = fx.Graph(), set(nodes)
        copies: Values = {}
        self._inputs: list[fx.Node] = []

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies:
                if node in inside or _is_free(node):
                    copies[node] = graph.node_copy(node, copy)
                else:
                    with graph.inserting_before():  # At the very start.
                        copies[node] = graph.placeholder(f"input_{len(self._inputs)}")
                    self._inputs.insert(0, node)
            return copies[node]

        def is_handed_on(node: fx.Node) -> bool:
            return any(is_handed_on(user) if _is_free(user) else user not in inside for user in node.users)

        for node in nodes:
            copy(node)
        self._outputs = [node for node in nodes if is_handed_on(node)]
        graph.output([copies[node] for node in self._outputs])
        self._function = compiled(fx.GraphModule(whole, graph))
        self._is_atomic = any(map(_is_atomic, nodes))

    def __call__(self, values: Values) -> None:
        with fixed_order(self._is_atomic):
            outputs = self._function(*(values[node] for node in self._inputs))
        values.update(zip(self._outputs, outputs, strict=True))


@dataclass
class _Loop:
    start: Any
    body: list[_Piece | _Loop]
    end: Any

    def __call__(self, values: Values) -> None:
        def hand_to(mark: fx.Node, carries: list[Tensor]) -> None:
            values.update((part, carries[part.args[1]]) for part in mark.users)  # type: ignore[index]

        sources, turns = self.start.args
        for _ in range(turns):
            hand_to(self.start, [values[node] for node in sources])
            for part in self.body:
                part(values)
            sources = self.end.args[0]
        hand_to(self.end, [values[node] for node in sources])


def _parts(whole: fx.GraphModule, nodes: Iterator[fx.Node]) -> tuple[list[_Piece | _Loop], fx.Node]:
    """Those up to the end of the present loop or of the function, and the node that marks that end."""
    parts: list[_Piece | _Loop] = []
    straight: list[fx.Node] = []
    while True:
        node = next(nodes)
        if node.target in (_START, _END) or node.op == "output":
            parts += [_Piece(whole, straight)] if straight else []
            if node.target is not _START:
                return parts, node
            parts.append(_Loop(node, *_parts(whole, nodes)))
            straight = []
        elif not (node.op == "placeholder" or _is_free(node) or _is_carry(node)):
            straight.append(node)


def _is_carry(node: fx.Node) -> bool:
    return node.target is operator.getitem and node.all_input_nodes[0].target in (_START, _END)


def _calls(parts: list[_Piece | _Loop]) -> int:
    return sum(part.start.args[1] * _calls(part.body) if isinstance(part, _Loop) else 1 for part in parts)


class Pieces:
    """Repeats `function(*inputs)`, which gives nothing and changes some of these tensors in place.

    It is traced on tensors that have no values, so it cannot ask for one.
    """

    def __init__(self, function: Callable[..., None], inputs: Sequence[Tensor]) -> None:
        whole = make_fx(lambda tensors: function(*tensors), tracing_mode="fake")(list(inputs))
        for node in whole.graph.find_nodes(op="call_function", target=torch.ops.aten.index_put_.default):
            node.replace_all_uses_with(node.args[0])  # It is the same tensor.
        whole.graph.eliminate_dead_code()  # An operation that raised, and was then done another way.
        self._inputs = dict(zip(whole.graph.find_nodes(op="placeholder"), inputs, strict=True))
        self._parts, _ = _parts(whole, iter(whole.graph.nodes))
        #: How many compiled pieces one call runs.
        self.calls = _calls(self._parts)

    def __call__(self) -> None:
        values = dict(self._inputs)
        for part in self._parts:
            part(values)
