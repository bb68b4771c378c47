"""Finds products with sparse rows, and does them as loops over the non-zeros."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from fedsgd.engines.ir import Node, NonZeros, Shape, addressing, dense_strides, unshaped


class Strides(NamedTuple):
    """Along the rows of the sparse matrix, along its columns, and along the other factor's own axis."""

    row: int
    column: int
    own: int


class Product(NamedTuple):
    """Σ matrix[row, column] · other[row, column, own], over the columns or over the rows."""

    matrix: NonZeros
    columns: int
    is_over_columns: bool
    #: The length of the other factor's own axis.
    width: int
    other: Node
    offset: int
    strides: Strides
    result: Strides

    @classmethod
    def of(cls, node: Node) -> Product | None:
        if node.op == "reduce" and node.detail == "sum":
            shape, (terms, *place) = node.args[0].shape, addressing(node.args[0])
        else:
            shape, terms, place = node.shape, node, [dense_strides(node.shape), 0]
        if terms.op != "pointwise" or terms.detail != ("mul",) or not node.graph.non_zeros:
            return None
        left, right = (node.graph.view(factor, shape, *place) for factor in terms.args)  # type: ignore[arg-type]
        return cls._of_factors(left, right, node.shape) or cls._of_factors(right, left, node.shape)

    @classmethod
    def _of_factors(cls, sparse: Node, dense: Node, kept: Shape) -> Product | None:
        matrix, steps, start = addressing(sparse)
        if start or matrix not in matrix.graph.non_zeros:
            return None
        rows, columns = matrix.shape
        roles = {(rows, columns): "row", (columns, 1): "column"}
        axes = {
            roles.get((size, step), "other" if step else "own"): axis
            for axis, (size, step) in enumerate(zip(sparse.shape, steps, strict=True))
        }
        if len(axes) < len(steps) or axes.keys() - {"own"} != {"column", *["row"] * (rows > 1)}:
            return None

        def by_role(strides: Shape) -> Strides:
            return Strides(*(strides[axes[x]] if x in axes else 0 for x in Strides._fields))

        other, other_steps, offset = addressing(dense)
        strides, summed = by_role(other_steps), {role for role, axis in axes.items() if axis >= len(kept)}
        is_over_columns = summed == {"column"} and not strides.row
        if not is_over_columns and (summed != axes.keys() & {"row"} or strides.column):
            return None
        width = sparse.shape[axes["own"]] if "own" in axes else 1
        result = by_role(dense_strides(kept) + (0,) * len(summed))
        return cls(
            matrix.graph.non_zeros[matrix], columns, is_over_columns, width, other, offset, strides, result
        )

    def _along_row(self, row: Node, starts: list[Node], visit: Callable[..., list[Node]]) -> list[Node]:
        """`carries = visit(column, number, *carries)` for each non-zero of the row."""
        graph, matrix = row.graph, self.matrix
        first, end = (graph.gather(bounds, row, (), ()) for bounds in (matrix.starts, matrix.ends))

        def turn(index: Node, *carries: Node) -> list[Node]:
            entries = (
                graph.add("memory", (), (len(x),), x.dtype, x) for x in (matrix.columns, matrix.numbers)
            )
            column, number = (graph.gather(x, first + index, (), ()) for x in entries)
            return visit(
                graph.checked_index(column, self.columns), graph.cast(number, self.other.dtype), *carries
            )

        return graph.loop(end - first, starts, turn)

    def _over_rows(self, starts: list[Node], turn: Callable[..., list[Node]]) -> list[Node]:
        graph = self.other.graph
        return graph.loop(graph.constant(self.matrix.starts.size, torch.int64), starts, turn)

    def _own_axis(self, base: Node, offset: Node, stride: int) -> Node:
        return base.graph.gather(base, offset, (self.width,), (stride,))

    def over_columns(self) -> Node:
        """The flat result."""
        graph, dtype = self.other.graph, self.other.dtype

        def add(column: Node, number: Node, total: Node) -> list[Node]:
            offset = column * self.strides.column + self.offset
            return [total + self._own_axis(self.other, offset, self.strides.own) * number]

        def turn(row: Node, result: Node) -> list[Node]:
            (total,) = self._along_row(row, [graph.zeros(self.width, dtype)], add)
            return [graph.scatter(result, row * self.result.row, total, (self.result.own,))]

        return self._over_rows([graph.zeros(self.matrix.starts.size * self.width, dtype)], turn)[0]

    def added_to(self, vector: Node, factor: Node) -> tuple[Node, Node]:
        """`vector` plus `factor` times the flat sum over the rows, and the change in its squared norm."""
        graph = vector.graph

        def turn(row: Node, *carries: Node) -> list[Node]:
            slopes = (
                self._own_axis(self.other, row * self.strides.row + self.offset, self.strides.own) * factor
            )

            def add(column: Node, number: Node, vector: Node, growth: Node) -> list[Node]:
                offset, step = column * self.result.column, slopes * number
                old = self._own_axis(vector, offset, self.result.own)
                old, new = (graph.cast(x, torch.float64) for x in (old, old + step))
                growth = growth + (new - old) * (new + old)
                return [graph.scatter(vector, offset, step, (self.result.own,), add=True), growth]

            return self._along_row(row, [*carries], add)

        vector, growth = self._over_rows([unshaped(vector), graph.zeros(self.width, torch.float64)], turn)
        return vector, graph.reshape(graph.reduce("sum", growth, [0]), ())
