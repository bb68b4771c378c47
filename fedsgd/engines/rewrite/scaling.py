"""Keeps a vector that decays as a scale times a vector, so that a sparse row costs only its non-zeros.

A value that is linear in one such vector and in sparse rows is followed as a `_Linear`. Its dense form is
still in the graph, for whatever else reads it.
"""

from typing import NamedTuple

import torch

from fedsgd.engines.ir import Graph, Node, Region, is_constant, unshaped
from fedsgd.engines.primitives import DISPENSABLE, Column
from fedsgd.engines.rewrite.rebuilder import Rebuilder
from fedsgd.engines.rewrite.sparse_products import Product

# Beyond this factor from 1, the scale is multiplied into the vector.
_WIDEST_SCALE = 2.0**20
# The squared norm is summed anew before its error can pass this many roundings.
_MOST_ROUNDINGS = 2**14


class _Scaled(NamedTuple):
    """scale · vector. The single numbers are float64, or a small decay would be lost in float32."""

    vector: Node
    scale: Node
    #: The vector's squared norm, and the sum of the values that this has had since it was exact.
    square: Node
    wear: Node

    def dense(self) -> Node:
        return self.vector * self.scale


class _Linear(NamedTuple):
    """`scaled` plus each product times its factor."""

    scaled: _Scaled | None
    products: tuple[tuple[Product, Node], ...] = ()

    def apply(self, name: str, number: Node | float) -> _Linear:
        scaled = self.scaled and self.scaled._replace(scale=self.scaled.scale.apply(name, number))
        return _Linear(scaled, tuple((x, factor.apply(name, number)) for x, factor in self.products))

    def plus(self, other: _Linear) -> _Linear | None:
        scaled = self.scaled or other.scaled
        if self.scaled and other.scaled:
            if self.scaled.vector is not other.scaled.vector:
                return None
            scaled = self.scaled._replace(scale=self.scaled.scale + other.scaled.scale)
        # Each product is listed once, or a chain of steps would double the list at every step.
        factors = dict(self.products)
        for product, factor in other.products:
            factors[product] = factors[product] + factor if product in factors else factor
        return _Linear(scaled, tuple(factors.items()))


def _squared_norm(vector: Node) -> Node:
    graph = vector.graph
    wide = graph.cast(graph.reshape(vector, (vector.size,)), torch.float64)
    return graph.reshape(graph.reduce("sum", wide * wide, [0]), ())


class _Scaler(Rebuilder):
    """Scales the carries in `chosen`, and notes in `unfit` those whose next value is not linear."""

    def __init__(self, old: Graph, chosen: set[Node]) -> None:
        super().__init__(old)
        self._chosen, self.unfit = chosen, set[Node]()
        self._forms: dict[tuple[Region, Node], _Linear] = {}

    def _number(self, value: float) -> Node:
        return self.graph.constant(value, torch.float64)

    def _form(self, node: Node) -> _Linear | None:
        if is_constant(node, 0):
            return _Linear(None)
        found = (self._forms.get((region, unshaped(node))) for region in self.graph.region.outwards())
        return next(filter(None, found), None)

    def _known(self, node: Node, form: _Linear | None) -> Node:
        """A form may hold nodes of the current region, so it is known only there."""
        if form:
            self._forms[self.graph.region, unshaped(node)] = form
        return node

    def _plain(self, vector: Node) -> _Scaled:
        flat = self.graph.reshape(vector, (vector.size,))
        return _Scaled(flat, self._number(1), _squared_norm(flat), self._number(0))

    def _settled(self, node: Node) -> _Scaled | None:
        """The node as one scaled vector, with its products added in."""
        form = self._form(node)
        if not form or not form.scaled or not form.products:
            return form.scaled if form else None
        size = form.scaled.scale.apply("abs")
        is_usable = size.apply("lt", _WIDEST_SCALE) & size.apply("gt", 1 / _WIDEST_SCALE)
        vector, scale, square, wear = self.graph.loop(
            is_usable.apply("xor", 1), form.scaled, lambda _, *parts: self._plain(_Scaled(*parts).dense())
        )
        for product, factor in form.products:
            vector, growth = product.added_to(vector, factor / scale)
            wear, square = wear + square + (square + growth), square + growth
        is_worn = wear.apply("le", square * _MOST_ROUNDINGS).apply("xor", 1)
        norm = self.graph.loop(is_worn, [square, wear], lambda *_: self._plain(vector)[2:])
        self._known(node, _Linear(scaled := _Scaled(vector, scale, *norm)))
        return scaled

    def _dense(self, scaled: _Scaled, like: Node) -> Node:
        return self._known(self.graph.reshape(scaled.dense(), like.shape), _Linear(scaled))

    def operand(self, node: Node) -> Node:
        """Made where it is used, a dense copy costs nothing in a branch that is not taken."""
        form = self._form(node)
        return self._dense(form.scaled, node) if form and form.scaled and not form.products else node

    def rewrite(self, node: Node) -> Node:
        if node.op not in ("pointwise", "reduce") or not node.dtype.is_floating_point:
            return node
        if product := Product.of(node):
            return self._product(product, node)
        return self._known(node, self._linear(node)) if node.op == "pointwise" else self._norm(node)

    def _product(self, product: Product, node: Node) -> Node:
        if not product.is_over_columns:
            dense, _ = product.added_to(self.graph.zeros(node.size, node.dtype), self._number(1))
            return self._known(
                self.graph.reshape(dense, node.shape), _Linear(None, ((product, self._number(1)),))
            )
        form = self._form(product.other)
        if form and form.scaled and not form.products:
            flat = product._replace(other=form.scaled.vector).over_columns() * form.scaled.scale
        else:
            flat = product.over_columns()
        return self.graph.reshape(flat, node.shape)

    def _linear(self, node: Node) -> _Linear | None:
        name, forms = node.detail[0], [self._form(x) for x in node.args]
        if node.size == 1:
            return None
        if name == "neg":
            return forms[0] and forms[0].apply("mul", -1)
        if name in ("add", "sub") and forms[0] and forms[1]:
            return forms[0].plus(forms[1] if name == "add" else forms[1].apply("mul", -1))
        for place in {"mul": (0, 1), "div": (0,)}.get(name, ()):
            form, other = forms[place], node.args[1 - place]
            if form and any(form) and other.op == "view" and not any(other.detail[0]):
                return form.apply(name, self.graph.view(other, (), ()))
        return None

    def _norm(self, node: Node) -> Node:
        terms = unshaped(node.args[0])
        is_square = terms.op == "pointwise" and terms.detail == ("mul",) and terms.args[0] is terms.args[1]
        if node.detail == "sum" and node.size == 1 and is_square and (scaled := self._settled(terms.args[0])):
            return self.graph.cast(scaled.square * scaled.scale * scaled.scale, node.dtype)
        return node

    def parts(self, carry: Node, value: Node) -> list[Node]:
        return [*(self._settled(value) or self._plain(value))] if carry in self._chosen else [value]

    def whole(self, carry: Node, parts: list[Node]) -> Node:
        return self._dense(_Scaled(*parts), carry) if carry in self._chosen else parts[0]

    def yields(self, carry: Node, value: Node) -> list[Node]:
        if carry in self._chosen and not self._settled(value):
            self.unfit.add(carry)
        return self.parts(carry, value)

    def _columns(self, carry: Node, parts: list[Node]) -> list[Column]:
        """They keep the parts from one call to the next, so that rounding does not depend on the blocks."""
        outermost = [x for node in self.old.root.nodes if node.op == "loop" for x in node.detail.carries]
        if carry not in outermost or carry not in self._chosen:
            return []
        names = (f"{DISPENSABLE}{outermost.index(carry)}/{field}" for field in _Scaled._fields)
        return [
            Column(name, 1, x.shape, x.dtype, optional=True) for name, x in zip(names, parts, strict=True)
        ]

    def starts(self, carry: Node, value: Node) -> list[Node]:
        graph, parts = self.graph, self.parts(carry, value)
        if not (columns := self._columns(carry, parts)):
            return parts
        row = graph.constant(0, torch.int64)
        kept = _Scaled(*(graph.add("read", (row,), x.shape, x.dtype, x) for x in columns))
        differences = graph.cast(kept.dense().apply("ne", graph.reshape(value, (value.size,))), torch.int64)
        is_current = graph.reshape(graph.reduce("sum", differences, [0]), ()).apply("eq", 0)
        is_current &= kept.scale.apply("ne", 0)
        return [is_current.where(old, new) for old, new in zip(kept, parts, strict=True)]

    def results(self, carry: Node, parts: list[Node]) -> Node:
        for column, part in zip(self._columns(carry, parts), parts, strict=False):
            self.graph.add("write", (self.graph.constant(0, torch.int64), part), (), column.dtype, column)
        return self.whole(carry, parts)


def with_scaled_vectors(graph: Graph) -> Graph:
    """Tries it for each carry that could hold the weights of a sparse product."""
    widths = {matrix.shape[1] for matrix in graph.non_zeros}
    chosen = {
        node
        for node in graph.root.walk()
        if node.op == "carry" and node.dtype.is_floating_point and node.size > 1
        if any(node.size % width == 0 for width in widths)
    }
    while True:
        scaler = _Scaler(graph, chosen)
        scaled = scaler.rebuilt()
        if not scaler.unfit:
            return scaled
        chosen = chosen - scaler.unfit
