"""Partial orders, and the chain of Karzanov and Khachiyan over the rankings that respect one."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import networkx as nx
import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from fedsgd import checks
from fedsgd.engines import Draw
from fedsgd.engines.watch import Unwatched
from fedsgd.errors import SettingError

MAX_ITEMS = 300
_MOST_HEADS = 60_000
_MOST_LISTED = 100_000


def wilson_bound(items: int, epsilon: float = 0.25) -> float:
    """(4/π²)·n³·ln(n/ε), which the chain's mixing time never exceeds (Wilson, 2004)."""
    count = checks.count("items", items)
    return 4 / math.pi**2 * count**3 * math.log(count / checks.fraction("epsilon", epsilon))


class PartialOrder(Unwatched):
    """Each of `pairs` puts its first item before its second. A ranking lists places in `items`, best first.

    `before[a, b]` says whether the pairs imply that a comes before b.
    """

    def __init__(self, items: Sequence[Hashable], pairs: Iterable[tuple[Hashable, Hashable]]) -> None:
        self.items, places = list(items), {item: place for place, item in enumerate(items)}
        if not 2 <= len(places) == len(self.items) <= MAX_ITEMS:
            raise SettingError(f"There must be 2 to {MAX_ITEMS} different items, got {len(self.items)}")
        self._graph = nx.empty_graph(len(places), nx.DiGraph)
        try:
            self._graph.add_edges_from((places[first], places[second]) for first, second in pairs)
        except KeyError as error:
            raise SettingError(f"{error} is in a pair, but not among the items") from None
        if not nx.is_directed_acyclic_graph(self._graph):
            cycle = [str(self.items[place]) for place in self._short_cycle()]
            raise SettingError(f"The preferences go in a circle: {' > '.join([*cycle, cycle[0]])}")
        self.before = torch.from_numpy(nx.to_numpy_array(nx.transitive_closure_dag(self._graph), dtype=bool))
        self._first = torch.tensor(list(nx.lexicographical_topological_sort(self._graph)))

    def _short_cycle(self) -> list[int]:
        on_cycle = nx.find_cycle(self._graph)
        return min((nx.shortest_path(self._graph, second, first) for first, second in on_cycle), key=len)

    def start(self) -> Tensor:
        return self._first.clone()

    def advance(self, ranking: Tensor, draw: Draw) -> Tensor:
        """With probability ½, try to swap a random pair of neighbours. A refused swap is a step too."""
        choice = draw.integers(2 * (len(self.items) - 1))
        places = (choice >> 1) + torch.arange(2)
        pair = ranking[places]
        swaps = (choice & 1).bool() & ~self.before[pair[0], pair[1]]
        return ranking.scatter(0, places, torch.where(swaps, pair.flip(0), pair))

    def _heads(self) -> tuple[list[tuple[int, int]], dict[int, int], dict[int, int]] | None:
        """Every way to add an item to a possible head of a ranking, with heads as bit sets.

        Also the number of ways to reach each head, and to finish from it. None if there are too many.
        """
        needs = [sum(1 << int(a) for a in column.nonzero()) for column in self.before.T]
        reach, layer = defaultdict(int, {0: 1}), [0]
        moves: list[tuple[int, int]] = []
        for _ in self.items:
            first = len(moves)
            for head in layer:
                for item, need in enumerate(needs):
                    if head & need == need and not head >> item & 1:
                        reach[head | 1 << item] += reach[head]
                        moves.append((head, item))
                if len(reach) > _MOST_HEADS:
                    return None
            layer = list(dict.fromkeys(head | 1 << item for head, item in moves[first:]))
        finish = defaultdict(int, {layer[0]: 1})
        for head, item in reversed(moves):
            finish[head] += finish[head | 1 << item]
        return moves, reach, finish

    def count(self) -> int | None:
        """The number of rankings that respect the order, or None if it is too loose to count them."""
        return None if (heads := self._heads()) is None else heads[2][0]

    def precedence(self) -> np.ndarray | None:
        """The share of those rankings in which a comes before b, or None if they cannot be counted."""
        if (heads := self._heads()) is None:
            return None
        (moves, reach, finish), size = heads, len(self.items)
        shares = [reach[head] * finish[head | 1 << item] / finish[0] for head, item in moves]
        packed = np.frombuffer(
            b"".join(head.to_bytes(-(-size // 8), "little") for head, _ in moves), np.uint8
        )
        members = np.unpackbits(packed.reshape(len(moves), -1), axis=1, count=size, bitorder="little")
        added = sparse.csr_array(
            (shares, ([item for _, item in moves], range(len(moves)))), (size, len(moves))
        )
        return (added @ members).T

    def transition(self) -> tuple[list[tuple[int, ...]], sparse.csr_array]:
        """All rankings, and the chain's matrix over them."""
        if (count := self.count()) is None or count > _MOST_LISTED:
            raise SettingError(f"There are over {_MOST_LISTED:,} rankings, which is too many to list")
        rankings = sorted(map(tuple, nx.all_topological_sorts(self._graph)))
        numbers, gaps = {ranking: number for number, ranking in enumerate(rankings)}, len(self.items) - 1
        following = [
            numbers.get((*ranking[:j], ranking[j + 1], ranking[j], *ranking[j + 2 :]), number)
            for number, ranking in enumerate(rankings)
            for j in range(gaps)
        ]
        swaps = sparse.csr_array((np.ones(len(following)), (np.repeat(range(count), gaps), following)))
        return rankings, sparse.csr_array(sparse.eye_array(count) + swaps / gaps) / 2
