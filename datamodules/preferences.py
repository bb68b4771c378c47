"""Who is preferred to whom: as a partial order whose rankings are sampled, or as single comparisons."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsgd import checks, files
from fedsgd.chains import Mixing, PartialOrder, wilson_bound
from fedsgd.data import AgentData, Dependent, RowData, Rows
from fedsgd.data.dependent import has_settled, long_run
from fedsgd.data.sources import Batch
from fedsgd.engines import Draw
from fedsgd.errors import SettingError

from .ballots import Tally, read_preferences


class Preferences(AgentData):
    """Rankings that respect a partial order, from the chain of Karzanov and Khachiyan. For `Ranking`.

    Args:
        path: A PrefLib file of ballots, or a table with the columns winner and loser.
        pairs: In place of a file, (better, worse) pairs. Each counts as a ballot.
        majority: One item comes before another if at least this share of the ballots that compare them agree.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        pairs: Sequence[Sequence[Any]] | None = None,
        majority: float = 2 / 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.pairs = None if path is None else files.existing("data.path", path), pairs
        self.majority = checks.fraction("data.majority", majority)
        if majority <= 0.5:
            raise SettingError(f"data.majority must be above 0.5, got {majority!r}")

    def _order_of(self, tally: Tally) -> PartialOrder:
        share, wins, items = Fraction(self.majority).limit_denominator(10**6), tally.wins, tally.items
        agreed = [
            (a, b) for (a, b), won in wins.items() if won and won >= share * (won + wins.get((b, a), 0))
        ]
        try:
            return PartialOrder(items, [(items[a], items[b]) for a, b in agreed])
        except SettingError as error:
            advice = "Raise data.majority, or use Comparisons" if share < 1 else "Use Comparisons"
            raise SettingError(f"{error}. {advice}, which needs no order.") from None

    def order(self) -> PartialOrder:
        return self._order_of(read_preferences(self.path, self.pairs))

    def create(self, agents: int | None, seed: int) -> Dependent:
        order = self._order_of(tally := read_preferences(self.path, self.pairs))
        size = len(order.items)
        places = torch.triu_indices(size, size, 1).T.contiguous()
        shares = torch.full((1, len(places)), 1 / len(places), dtype=torch.float64)

        def start(agent: Tensor, draw: Draw) -> Tensor:
            return order.start()

        def advance(ranking: Tensor, agent: Tensor, w: Tensor, draw: Draw) -> tuple[Tensor, Batch]:
            ranking = order.advance(ranking, draw)
            return ranking, (ranking[places][None], shares)

        def move(ranking: Tensor, agent: Tensor, w: Tensor, draw: Draw) -> tuple[Tensor, Batch]:
            return order.advance(ranking, draw), (ranking[None], shares[:, 0])

        @cache
        def sampled(seed: int) -> tuple[np.ndarray, bool]:
            """How often each item comes before each other one, and whether the chains had mixed."""
            rows = long_run(
                start,
                move,
                agents=1,
                w=shares,
                seed=seed,
                rows=2**13,
                gap=min(size**3 // 16, 10**6 // size) + 1,
            )
            positions = rows.features.argsort(1)
            ahead = [(positions[:, [a]] < positions).double().mean(0) for a in range(size)]
            return torch.stack(ahead).numpy(), has_settled(replace(rows, features=positions))

        def law(precedence: np.ndarray) -> Rows:
            """The mean loss depends only on how often each pair occurs, so a single row holds it."""
            pairs = torch.from_numpy(np.argwhere(precedence))
            weights = torch.from_numpy(precedence[precedence > 0]) / len(places)
            return Rows(
                pairs[None], weights[None], torch.ones(1, dtype=torch.int64), width=size, report=tally.report
            )

        exact = order.precedence()
        fixed = f"{order.before.sum():,} of the {len(places):,} pairs"
        note = f"Majorities of {self.majority:.3g}, and what they imply, fix the order of {fixed}."
        return Dependent(
            agents or 1,
            start,
            advance,
            replace(law(sampled(seed)[0] if exact is None else exact), notes=[note]),
            second_law=None if exact is not None else lambda: law(sampled(seed + 1)[0]),
            mixing=partial(Mixing.of, partial(wilson_bound, size)),
            samples=partial(long_run, start, advance, agents=1, w=shares, seed=seed, rows=0, gap=size * 8),
            is_bounded=True,
            no_risk=""
            if exact is not None or sampled(seed)[1]
            else "the rankings are too many to count, and mix too slowly to sample",
        )


class Comparisons(RowData):
    """One row for each time that a ballot puts one item above another. With `Ranking`, this is Bradley-Terry.

    Args:
        path: A PrefLib file of ballots, or a table with the columns winner and loser.
        pairs: In place of a file, (better, worse) pairs.
    """

    def __init__(
        self, path: str | Path | None = None, pairs: Sequence[Sequence[Any]] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.pairs = None if path is None else files.existing("data.path", path), pairs

    def create(self, agents: int | None, seed: int) -> Rows:
        tally = read_preferences(self.path, self.pairs)
        checks.fits_in_memory("The comparisons", 100 * sum(tally.wins.values()), "Use fewer ballots.")
        pairs = np.repeat(list(tally.wins), list(tally.wins.values()), axis=0)
        rows = self.dealt({"features": pairs[:, None], "targets": np.ones((len(pairs), 1))}, agents, seed)
        return replace(rows, width=len(tally.items), report=tally.report)
