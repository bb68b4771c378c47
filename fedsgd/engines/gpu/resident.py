"""Keeps a table's row in registers through a loop that touches no other row of it.

Such are an optimizer's state and a sampler's place. In memory, each turn would wait for the last
turn's store to come back, and for the barriers around it.
"""

from collections import defaultdict

import torch

from fedsgd.engines.gpu.arithmetic import compute
from fedsgd.engines.gpu.expressions import Buffer
from fedsgd.engines.gpu.source import Value
from fedsgd.engines.gpu.statements import Statements, contents_of
from fedsgd.engines.gpu.tiles import block_shape
from fedsgd.engines.ir import Node, dense_strides
from fedsgd.engines.primitives import Column


def fixed_rows(loop: Node) -> dict[Column, Node]:
    """The columns of which the loop touches one row, each with that row's number before it is checked."""
    inside = dict.fromkeys(loop.detail.walk())
    in_eaches = {node for each in inside if each.op == "each" for node in each.detail.walk()}
    rows: defaultdict[Column, set[Node | None]] = defaultdict(set)
    for node in inside:
        if node.op in ("read", "write"):
            row = node.args[0]
            if row in inside and row.op == "pointwise" and row.detail[0] == "require":
                row = row.args[0]
            is_fixed = node not in in_eaches and (row not in inside or row.op == "constant")
            rows[node.detail].add(row if is_fixed else None)
    return {column: row for column, (row, *others) in rows.items() if row and not others}


class ResidentRow:
    """Loaded before the loop. It is stored afterwards only if it was written, as it may be another lane's."""

    def __init__(self, outer: Statements, column: Column, number: Value, place: Buffer) -> None:
        source, self._shape, self._place = outer.source, column.shape, place
        self._outer, self._may_be_written = outer, False
        # A number that is out of range is reported where the loop uses it, if it ever does.
        exists = source.apply(f"({{0}} >= 0) & ({{0}} < {column.rows})", number, dtype=torch.bool)
        first = outer.where(exists).whole(column.shape, contents_of(place, dense_strides(column.shape)))
        self._exists, self._value = exists, source.variable(first, outer.tile(column.shape).block)
        self._is_written = source.variable(
            source.literal(False, torch.bool), block_shape(source, outer.scope.team, ())
        )

    def read(self) -> Value:
        return self._outer.source.variable(self._value, self._value.shape)

    def write(self, value: Value, active: tuple[Value, ...]) -> None:
        source, self._may_be_written = self._outer.source, True
        writes = source.all_of([self._exists, *active])
        source.assign(self._value, compute(source, "where", writes, value, self._value))
        source.assign(self._is_written, compute(source, "or", self._is_written, writes))

    def store(self) -> None:
        if self._may_be_written:
            self._outer.where(self._is_written).fill(self._place, self._shape, lambda *_: self._value)
