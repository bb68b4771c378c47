"""Writes out the turns of a short loop, so that they become one pass over their vectors."""

import torch

from fedsgd.engines.ir import Node, is_repeated
from fedsgd.engines.rewrite.rebuilder import Rebuilder

_MOST_TURNS, _MOST_NODES = 4, 60


def _is_short(loop: Node) -> bool:
    count, body = loop.args[0], loop.detail.nodes
    is_plain = len(body) <= _MOST_NODES and not any(node.op in ("loop", "each") for node in body)
    return count.op == "constant" and count.detail <= _MOST_TURNS and is_plain and is_repeated(loop)


class Unroller(Rebuilder):
    def _loop(self, node: Node) -> None:
        if not _is_short(node):
            return super()._loop(node)
        values = [self._copies[start] for start in node.args[1:]]
        for turn in range(node.args[0].detail):
            for inner in node.detail.nodes:
                self._copies.pop(inner, None)
            ends = self._turn(node.detail, self.graph.constant(turn, torch.int64), values)
            values = [self.graph.reshape(end, old.shape) for end, old in zip(ends, values, strict=True)]
        self._results[node] = values
