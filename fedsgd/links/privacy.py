"""Clipping and Gaussian noise, for a sample's or for a whole agent's differential privacy."""

from typing import Any

from torch import Tensor

from fedsgd import checks
from fedsgd.engines import Draw, each, when
from fedsgd.errors import SettingError
from fedsgd.parts import as_call
from fedsgd.samplers import Feed, FullBatch, Gradient, MiniBatch, Sampler
from fedsgd.samplers.subsets import independent_picks, room_for


class Privacy:
    """
    Args:
        clip: The largest norm of one contribution.
        noise: The noise's standard deviation, as a multiple of what one contribution can add to a sum.
        delta: The δ at which ε is reported.
    """

    __repr__ = as_call

    def __init__(self, clip: float = 1.0, noise: float = 1.0, delta: float = 1e-5) -> None:
        self.clip = checks.positive("privacy.clip", clip)
        self.noise = checks.non_negative("privacy.noise", noise)
        self.delta = checks.below_one("privacy.delta", checks.positive("privacy.delta", delta))

    def clipped(self, vectors: Tensor) -> Tensor:
        return vectors * (self.clip / vectors.norm(dim=-1, keepdim=True).clamp(min=self.clip))

    def noise_like(self, total: Tensor, draw: Draw) -> Tensor:
        return self.noise * self.clip * draw.normal(len(total)).to(total.dtype)


class PerAgent(Privacy):
    """Protects each agent from all but the server, which clips each message and adds noise to their sum.

        Δ = Σ a_k·Δ_k·min(1, clip/‖Δ_k‖) + noise·clip·max a_k·N(0, I)

    The noise is added also in an empty round. Sampling lowers ε only under the `selection` `bernoulli`.

    Assumes: a trusted server, and no attack or fusion rule.
    Source: McMahan et al. (2018), "Learning differentially private recurrent language models".
    """


class PerSample(Privacy):
    """DP-SGD, which protects each row from all but its own agent. Each row's gradient g_n is clipped.

        ĝ = (Σ g_n·min(1, clip/‖g_n‖) + noise·clip·N(0, I))/B

    In place of the sampler's draws, each row joins a batch on its own, with the chance B/rows for a batch
    size B, as the accountant assumes.

    Assumes: finite rows, and `MiniBatch` or `FullBatch`.
    Source: Abadi et al. (2016), "Deep learning with differential privacy".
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
