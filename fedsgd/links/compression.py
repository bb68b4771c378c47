"""Shorter messages."""

import math
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor

from fedsgd import checks
from fedsgd.engines import Draw, when
from fedsgd.errors import SettingError
from fedsgd.parts import as_call
from fedsgd.samplers.subsets import shuffled


class Compression:
    """The base of the compressors 𝒞, which shorten a message x of M weights with b bits each.

        error:  send 𝒞(x + e), and keep the rest in e
        ef21:   send 𝒞(x − z), which both sides add to z; the server uses z
        none:   send 𝒞(x), where RandK and QSGD are scaled to be unbiased
        CHOCO:  send 𝒞(x − x̂), which neighbours add to their copy x̂; a mix is x + consensus_step·(W − I)x̂

    A subclass writes `compress` and `quality`, and `scalars` and `bits` to have its traffic counted.

    Assumes: a quality q > 0 with E‖𝒞x − x‖² ≤ (1 − q)·‖x‖². The copies must stay equal, so CHOCO needs a
        fixed graph and a perfect channel, and `ef21` takes no noise.
    Source: Stich, Cordonnier and Jaggi (2018), "Sparsified SGD with memory"; Richtárik, Sokolov and
        Fatkhullin (2021), "EF21: A new, simpler, theoretically better, and practically faster error
        feedback"; Koloskova, Stich and Jaggi (2019), "Decentralized stochastic optimization and gossip
        algorithms with compressed communication".

    Args:
        feedback: `error` adds what was left out to the sender's next message; on a graph, that is CHOCO.
            With `ef21`, a server keeps a copy of each agent's last message, and is sent corrections to it.
        consensus_step: For CHOCO, how far agents move towards their neighbours. By default q/(2 − q),
            with q the compressor's quality.
    """

    #: Whether `compress` divided by the quality is unbiased. Without feedback, that is then what is sent.
    is_scalable = False

    __repr__ = as_call

    def __init__(
        self, feedback: Literal["error", "ef21", "none"] = "error", consensus_step: float | None = None
    ) -> None:
        self.feedback = checks.choice("compression.feedback", feedback, ("error", "ef21", "none"))
        self.consensus_step = (
            None if consensus_step is None else checks.fraction("compression.consensus_step", consensus_step)
        )

    def compress(self, x: Tensor, draw: Draw) -> Tensor:
        """What the receiver makes of the vector x."""
        raise NotImplementedError(f"{type(self).__name__} must define compress(x, draw)")

    def quality(self, size: int) -> float:
        """A number q > 0 with E‖compress(x) − x‖² ≤ (1 − q)·‖x‖², for vectors of this size."""
        raise NotImplementedError(f"{type(self).__name__} must define quality(size)")

    def scalars(self, size: int) -> float:
        """The numbers in one message."""
        return math.nan

    def bits(self, size: int, precision: int) -> float:
        """The bits of one message, where a real number has `precision` bits."""
        return math.nan


class _Sparse(Compression):
    """
    Args:
        k: How many coordinates are sent or, as a float of at most 1.0, which share of them.
    """

    def __init__(self, k: int | float = 0.1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        is_share = checks.positive("compression.k", k) <= 1 and not isinstance(k, Integral)
        self.k = float(k) if is_share else checks.count("compression.k", k)

    def scalars(self, size: int) -> int:
        if self.k > size:
            raise SettingError(f"compression.k is {self.k}, but the model has only {size} weights")
        return max(1, round(self.k * size)) if isinstance(self.k, float) else self.k

    def quality(self, size: int) -> float:
        return self.scalars(size) / size


class TopK(_Sparse):
    """The k largest magnitudes, and their places. Of equal ones, the first are kept.

    q = k/M, in k·b + min(k·⌈log₂M⌉, M) bits
    """

    def compress(self, x: Tensor, draw: Draw) -> Tensor:
        # topk would break ties in a way that differs from one engine to another.
        count, sizes = self.scalars(len(x)), x.abs()
        edge = sizes.kthvalue(len(x) + 1 - count).values
        is_kept = ~(sizes < edge)

        def first_of_equals(_: Tensor) -> Tensor:
            is_edge = sizes == edge
            return is_kept & ~(is_edge & (is_edge.cumsum(0) > count - (sizes > edge).sum()))

        return torch.where(when(is_kept.sum() > count, first_of_equals, is_kept), x, 0)

    def bits(self, size: int, precision: int) -> float:
        """The places go as a list or as a mask, whichever is shorter."""
        count = self.scalars(size)
        return count * precision + min(count * math.ceil(math.log2(size)), size)


class RandK(_Sparse):
    """k random coordinates. The receiver shares the seed, so their places are not sent.

    q = k/M, in k·b bits
    """

    is_scalable = True

    def compress(self, x: Tensor, draw: Draw) -> Tensor:
        places = shuffled(torch.arange(self.scalars(len(x))), len(x), draw.words())
        return torch.zeros_like(x).scatter(0, places, x.gather(0, places))

    def bits(self, size: int, precision: int) -> float:
        return self.scalars(size) * precision


class QSGD(Compression):
    """The norm, and each |x_j|/‖x‖ rounded at random to a multiple of 1/s, with s = levels.

        q = 1/(1 + min(M/s², √M/s)), in b + M·⌈log₂(2s + 1)⌉ bits

    Source: Alistarh et al. (2017), "QSGD: Communication-efficient SGD via gradient quantization and
        encoding".

    Args:
        levels: How many sizes a coordinate can have, apart from zero.
    """

    is_scalable = True

    def __init__(self, levels: int = 7, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.levels = checks.count("compression.levels", levels)

    def quality(self, size: int) -> float:
        return 1 / (1 + min(size / self.levels**2, math.sqrt(size) / self.levels))

    def compress(self, x: Tensor, draw: Draw) -> Tensor:
        unit = x.norm() / self.levels
        rounded = (x.abs() / torch.where(unit > 0, unit, 1) + draw.uniform(len(x))).floor()
        return self.quality(len(x)) * unit * x.sign() * rounded.to(x.dtype)

    def scalars(self, size: int) -> float:
        return size + 1

    def bits(self, size: int, precision: int) -> float:
        return precision + size * math.ceil(math.log2(2 * self.levels + 1))
