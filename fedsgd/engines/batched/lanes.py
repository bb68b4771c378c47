"""The values of many turns at once. A lane is one run, or one turn of an `each` within one run.

A value's first dimension is the lane. It has a single entry where all lanes hold the same.
"""

from typing import Any

from torch import Tensor

from fedsgd.engines.ir import Node


def taken(value: Tensor, origins: Tensor) -> Tensor:
    """The value in other lanes, given where each of them comes from."""
    if value.shape[0] == 1:
        return value
    if 0 not in value.stride():
        return value.index_select(0, origins)
    core = value[(slice(None), *(slice(None if stride else 1) for stride in value.stride()[1:]))]
    return core.index_select(0, origins).expand(-1, *value.shape[1:])


class Lanes(dict[Node, Any]):
    """The values in some lanes. One that belongs to the lanes around them is fetched at its first use."""

    def __init__(self, origins: Tensor, outer: Lanes | None = None) -> None:
        """Lane i lies in lane `origins[i]` of `outer`. With no outer lanes, that is the number of its run."""
        super().__init__()
        self.origins, self.outer, self.count = origins, outer, origins.shape[0]
        self.runs: Tensor = origins if outer is None else taken(outer.runs, origins)

    def find(self, node: Node) -> tuple[Lanes, Tensor | None]:
        """The lanes that hold the node, and which of them each lane here lies in, unless that is plain."""
        if node in self:
            return self, None
        assert self.outer is not None
        holder, origins = self.outer.find(node)
        if holder[node].shape[0] == 1:
            return holder, None
        return holder, self.origins if origins is None else origins[self.origins]

    def __missing__(self, node: Node) -> Tensor:
        holder, origins = self.find(node)
        self[node] = value = holder[node] if origins is None else taken(holder[node], origins)
        return value
