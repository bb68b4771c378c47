"""Keeps a vector in the pieces that it is joined from, such as the weights and the bias.

A step cuts the vector of all weights into parameters and joins them again, for the gradient and for the
optimizer. With the pieces kept apart, these copies fall away.
"""

from functools import reduce
from itertools import accumulate

from fedsgd.engines.ir import COMBINERS, Graph, Node, is_constant, is_repeated, unshaped
from fedsgd.engines.rewrite.rebuilder import Rebuilder

_MOST_PIECES = 16  # Each is a statement of its own to compile.


def _joined_from(node: Node) -> list[Node]:
    """The pieces, if the node is their concatenation."""
    pieces: list[Node] = []
    node = unshaped(node)
    end = node.size
    while node.op == "scatter" and node.detail == ((1,), False):
        node, offsets, values = node.args
        end -= values.size
        if not is_constant(offsets, end):
            return []
        pieces.insert(0, values)
    return pieces if node.op == "undefined" and end == 0 else []


class Splitter(Rebuilder):
    def __init__(self, old: Graph) -> None:
        super().__init__(old)
        #: The sizes of the pieces, by the size of the whole.
        self._cuts: dict[int, list[int]] = {}
        for node in old.root.walk():
            if node.op == "scatter" and is_repeated(node) and 1 < len(_joined_from(node)) <= _MOST_PIECES:
                self._cuts.setdefault(node.size, [piece.size for piece in _joined_from(node)])

    def _is_joined(self, node: Node) -> bool:
        return [piece.size for piece in _joined_from(node)] == self._cuts.get(node.size)

    def _pieces(self, node: Node) -> list[Node]:
        if self._is_joined(node):
            return _joined_from(node)
        sizes = self._cuts[node.size]
        offsets = accumulate(sizes, initial=0)
        return [self.graph.view(node, (size,), (1,), at) for size, at in zip(sizes, offsets, strict=False)]

    def rewrite(self, node: Node) -> Node:
        if node.op not in ("pointwise", "view", "reduce") or not any(map(self._is_joined, node.args)):
            return node
        if node.op == "view":
            return self._within_a_piece(node)
        if len(node.args[0].shape) > 1:
            return node
        groups = zip(*map(self._pieces, node.args), strict=True)
        if node.op == "reduce":
            totals = [self.graph.reshape(self.graph.reduce(node.detail, x, [0]), ()) for (x,) in groups]
            return reduce(lambda total, other: total.apply(COMBINERS[node.detail], other), totals)
        name, *extra = node.detail
        return self.graph.joined(
            [self.graph.pointwise(name, *x, dtype=node.dtype, extra=(*extra,)) for x in groups]
        )

    def _within_a_piece(self, view: Node) -> Node:
        strides, offset = view.detail
        reaches = [(size - 1) * stride for size, stride in zip(view.shape, strides, strict=True)]
        for piece in self._pieces(view.args[0]):
            if offset >= 0 and min(reaches, default=0) >= 0 and offset + sum(reaches) < piece.size:
                return self.graph.view(piece, view.shape, strides, offset)
            offset -= piece.size
        return view

    def _is_split(self, carry: Node) -> bool:
        return len(carry.shape) == 1 and carry.size in self._cuts

    def parts(self, carry: Node, value: Node) -> list[Node]:
        return self._pieces(value) if self._is_split(carry) else [value]

    def whole(self, carry: Node, parts: list[Node]) -> Node:
        return self.graph.joined(parts) if self._is_split(carry) else parts[0]
