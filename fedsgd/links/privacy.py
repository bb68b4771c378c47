"""Clipping and Gaussian noise, for a sample's or for a whole agent's differential privacy."""

from typing import Any

from torch import Tensor

from fedsgd import checks
from fedsgd.engines import Draw, each, when
from fedsgd.errors import SettingError
from fedsgd.samplers import Feed, FullBatch, Gradient, MiniBatch, Sampler
from fedsgd.samplers.subsets import independent_picks, room_for


class Privacy:
    """
    Args:
        clip: The largest norm of one contribution.
        noise: The noise's standard deviation, as a multiple of what one contribution can add to a sum.
        delta: The δ at which ε is reported.
    """

    def __init__(self, clip: float = 1.0, noise: float = 1.0, delta: float = 1e-5) -> None:
        self.clip = checks.positive("privacy.clip", clip)
        self.noise = checks.non_negative("privacy.noise", noise)
        self.delta = checks.below_one("privacy.delta", checks.positive("privacy.delta", delta))

    def clipped(self, vectors: Tensor) -> Tensor:
        return vectors * (self.clip / vectors.norm(dim=-1, keepdim=True).clamp(min=self.clip))

    def noise_like(self, total: Tensor, draw: Draw) -> Tensor:
        return self.noise * self.clip * draw.normal(len(total)).to(total.dtype)


class PerAgent(Privacy):
    """A trusted server clips each agent's message, and adds noise to their sum (McMahan et al., 2018)."""


class PerSample(Privacy):
    """DP-SGD: each agent clips each sample's gradient, and adds noise to their sum (Abadi et al., 2016).

    Each row then joins a batch on its own, with the chance batch_size/rows, as the accountant assumes.
    """


class PrivateBatches(Sampler):
    """Takes a sampler's place under `PerSample`."""

    def __init__(self, privacy: PerSample, sampler: Sampler, sizes: Tensor | None) -> None:
        if sizes is None:
            raise SettingError("PerSample privacy needs a finite set of rows; synthetic data takes data.rows")
        if type(sampler) not in (MiniBatch, FullBatch):
            raise SettingError(
                f"PerSample privacy cannot account for the batches of {type(sampler).__name__}; "
                "use MiniBatch or FullBatch"
            )
        self.privacy, self.batch_size = privacy, sampler.nominal_batch_size(int(sizes.max()))
        self.rates = (self.batch_size / sizes.double()).clamp(max=1)
        self._room = room_for(self.batch_size, int(sizes.max()))

    def samples_per_update(self, rows: int) -> float:
        return min(rows, self.batch_size)

    def estimate(self, state: Any, feed: Feed, draw: Draw) -> tuple[Any, Gradient]:
        expected = feed.rows.clamp(max=self.batch_size)
        picks = independent_picks(expected.double() / feed.rows, self._room, draw)

        def share(pick: Tensor) -> Tensor:
            def gradient(_: Tensor) -> Tensor:
                return self.privacy.clipped(feed.gradient(pick.view(1), draw) - feed.penalty)

            return when(pick < feed.rows, gradient, feed.zero)

        total = each(picks, share, summed=True) + self.privacy.noise_like(feed.zero, draw.at("noise"))
        return state, Gradient(total / expected + feed.penalty)
