"""Samplers that drop or weigh the batches of another one."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.engines import Draw, loop, when
from fedsgd.errors import SettingError
from fedsgd.parts import called_with, is_current
from fedsgd.samplers.base import Feed, Gradient, Sampler
from fedsgd.samplers.plain import MiniBatch

MAX_LEVELS = 40


class _Stacked(Sampler):
    def _stack_on(self, source: Sampler | None, default: Sampler) -> None:
        if not isinstance(source, Sampler | None):
            raise SettingError(f"sampler.source must be a fedsgd sampler, got {source!r}")
        self.source, self.inner = source, source or default

    def nominal_batch_size(self, default: int) -> int:
        return self.inner.nominal_batch_size(default)

    def _inner_samples(self, rows: int) -> float:
        is_counted = is_current(self, "samples_per_update", after=("estimate",))
        return self.inner.samples_per_update(rows) if is_counted else math.nan

    def prepare(self, sizes: Tensor | None) -> None:
        self.inner.prepare(sizes)

    def row_law(self) -> Tensor | None:
        return self.inner.row_law()

    def start(self, rows: Tensor, draw: Draw, agent: Tensor | int = 0) -> Any:
        return called_with(self.inner.start, rows, draw, agent=agent)


class Bernoulli(_Stacked):
    """Each batch arrives with probability p, and its gradient is then divided by p.

    A missing batch skips the optimizer, so the weights and the optimizer's state stay as they are.
    In a hand-written loop, divide the loss by `p` yourself.

    Args:
        p: The probability that a batch arrives, as a whole.
        batch_size: Rows in each batch, drawn independently.
        source: Another sampler to draw the batches. It moves on whether or not they arrive.
    """

    def __init__(self, p: float, batch_size: int = 1, source: Sampler | None = None) -> None:
        self.p = checks.fraction("sampler.p", p)
        self._stack_on(source, MiniBatch(batch_size))
        if type(self.inner).estimate is not Sampler.estimate:
            raise SettingError(
                f"Bernoulli cannot drop the batches of {type(source).__name__}; make it the source instead"
            )
        self.batch_size = batch_size
        if batch_size not in (1, self.nominal_batch_size(1)):
            raise SettingError("sampler.batch_size belongs on the source, when there is one")
        self.variance = (self.inner.variance + 1 - self.p) / self.p
        self.amplification = self.inner.amplification / self.p

    def estimate(self, state: Any, feed: Feed, draw: Draw) -> tuple[Any, Gradient]:
        state, indices = self.inner.advance(state, feed.rows, draw)
        arrived = draw.at("arrival").bernoulli(self.p)
        value = when(arrived, lambda _: feed.gradient(indices, draw) * (1 / self.p), feed.zero)
        if (skip := feed.skip) and indices is not None:
            when(~arrived, lambda _: skip(indices), None)
        return state, Gradient(value, arrived)

    def samples_per_update(self, rows: int) -> float:
        return self.p * self._inner_samples(rows)


def multilevel(
    levels: int, draw: Draw, take: Callable[[Any, Tensor], tuple[Any, Tensor]], state: Any, zero: Tensor
) -> tuple[Any, Tensor]:
    """The next state and the MLMC estimate, where `take(state, place)` gives a stream's next gradient."""
    # The lowest set bit of a random word is 2ʲ⁻¹ with probability 2⁻ʲ.
    word = draw.words()
    half = word & -word
    half = torch.where((half > 0) & (half < 2**levels), half, 0)

    def add(place: Tensor, carry: tuple[Any, Tensor]) -> tuple[Any, Tensor]:
        # 2ʲ(g⁽ʲ⁾ − g⁽ʲ⁻¹⁾) is the second half's sum less the first's. g⁽⁰⁾ cancels the very first.
        state, gradient = take(carry[0], place)
        return state, carry[1] + torch.where(place >= half, 1, torch.where(place == 0, 0, -1)) * gradient

    return loop((2 * half).clamp(min=1), add, (state, zero))


class MLMC(_Stacked):
    """A multi-level Monte-Carlo gradient, for data of unknown mixing time.

        ĝ = g⁽⁰⁾ + 2ʲ(g⁽ʲ⁾ − g⁽ʲ⁻¹⁾), or just g⁽⁰⁾ if j > levels

    g⁽ʲ⁾ is the mean gradient over the next 2ʲ batches, and j ≥ 1 is drawn with probability 2⁻ʲ. So ĝ has the
    mean of g⁽ˡᵉᵛᵉˡˢ⁾, at a mean cost of about `levels` batches.

    Assumes: a source that mixes well within 2ˡᵉᵛᵉˡˢ batches.
    Source: Dorfman and Levy (2022), "Adapting to mixing time in stochastic optimization with Markovian data".

    Args:
        levels: The highest j. For T steps, the theory takes ⌊log₂ T⌋.
        source: The sampler whose batches it reads, in order. By default single random rows.
    """

    def __init__(self, levels: int = 10, source: Sampler | None = None) -> None:
        self.levels = checks.count("sampler.levels", levels, most=MAX_LEVELS)
        self._stack_on(source, MiniBatch())
        self.variance = (1 + self.levels) * self.inner.variance
        self.amplification = (1 + self.levels) * self.inner.amplification

    def over(self, *args: Any, **kwargs: Any) -> Any:
        raise SettingError("MLMC gives its rows different weights, which a DataLoader cannot pass on")

    def estimate(self, state: Any, feed: Feed, draw: Draw) -> tuple[Any, Gradient]:
        def take(state: Any, place: Tensor) -> tuple[Any, Tensor]:
            state, gradient = self.inner.estimate(state, feed, draw.at(place))
            return state, gradient.value

        state, total = multilevel(self.levels, draw.at("level"), take, state, feed.zero)
        return state, Gradient(total)

    def samples_per_update(self, rows: int) -> float:
        return (self.levels + 2.0**-self.levels) * self._inner_samples(rows)
