"""Rules that fuse messages, and that a few arbitrary ones cannot move far. All count messages equally."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedsgd import checks
from fedsgd.engines import Draw, loop
from fedsgd.errors import SettingError
from fedsgd.parts import as_call


class Fusion:
    """A subclass writes `fuse`."""

    __repr__ = as_call

    def fewest(self) -> int:
        """How many messages the rule needs."""
        return 1

    def fuse(self, changes: Tensor, weights: Tensor) -> Tensor:
        """One vector from the messages in rows. A row of weight 0 is absent, and holds zeros."""
        raise NotImplementedError(f"{type(self).__name__} must define fuse(changes, weights)")


def one_vector(function: Callable[..., Any], given: Tensor, other: Any) -> Tensor:
    """The function's value, which must be like a row of `given`. Anything else might be broadcast."""
    value = function(given, other)
    if not isinstance(value, Tensor) or value.shape != given.shape[-1:]:
        found = (
            f"the shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        )
        raise SettingError(
            f"{function.__qualname__} must give a vector of {given.shape[-1]} numbers, not {found}"
        )
    return value


def require_blind_to_gaps(owner: Any, size: int, count: int) -> None:
    """Shapes are fixed, so absent messages stay as rows of zeros, which a plain median would count."""
    rows, weights = 1 + Draw(0).normal((count, size)), torch.full((count,), 1 / count, dtype=torch.float64)
    results = []
    for gaps in (0, count):
        try:
            with torch.random.fork_rng(devices=[]):
                results.append(copy.copy(owner).fuse(pad(rows, (0, 0, 0, gaps)), pad(weights, (0, gaps))))
        except Exception:  # It needs the real step. If the error is real, it recurs there.
            return
    if all(isinstance(x, Tensor) for x in results) and not torch.allclose(
        results[0], results[1], equal_nan=True
    ):
        raise SettingError(
            f"Messages can be absent here, and {type(owner).__name__}.fuse would count their rows of zeros. "
            "Leave out those of weight 0, as fedsgd.links.Median().fuse(changes, weights) does."
        )


def _mean_of_middle(changes: Tensor, weights: Tensor, most_cut: int) -> Tensor:
    """In each coordinate, without the largest and the smallest, but never without all."""
    count, places = (weights > 0).sum(), torch.arange(len(changes))[:, None]
    cut = ((count - 1) // 2).clamp(max=most_cut)
    ordered = torch.where(weights[:, None] > 0, changes, torch.inf).sort(0).values
    return torch.where((places >= cut) & (places < count - cut), ordered, 0).sum(0) / (count - 2 * cut)


class Median(Fusion):
    """Each coordinate's median.

    Assumes: an honest majority.
    Source: Yin et al. (2018), "Byzantine-robust distributed learning: Towards optimal statistical rates".
    """

    def fuse(self, changes: Tensor, weights: Tensor) -> Tensor:
        return _mean_of_middle(changes, weights, len(changes))


class _Counting(Fusion):
    """
    Args:
        faulty: How many messages may be arbitrary.
    """

    def __init__(self, faulty: int) -> None:
        self.faulty = checks.count("fusion.faulty", faulty, least=0)


class TrimmedMean(_Counting):
    """Each coordinate's mean, without its `faulty` largest and `faulty` smallest values.

    Assumes: at least 2·faulty + 1 messages.
    Source: Yin et al. (2018), "Byzantine-robust distributed learning: Towards optimal statistical rates".
    """

    def fewest(self) -> int:
        return 2 * self.faulty + 1

    def fuse(self, changes: Tensor, weights: Tensor) -> Tensor:
        return _mean_of_middle(changes, weights, self.faulty)


class Krum(_Counting):
    """Of n messages, the one with the least summed squared distance to its n − faulty − 2 nearest others.

    Assumes: at least 2·faulty + 3 messages.
    Source: Blanchard et al. (2017), "Machine learning with adversaries: Byzantine tolerant gradient descent".
    """

    def fewest(self) -> int:
        return 2 * self.faulty + 3

    def fuse(self, changes: Tensor, weights: Tensor) -> Tensor:
        present = weights > 0
        distances = torch.cdist(changes, changes, compute_mode="donot_use_mm_for_euclid_dist").square()
        ordered = torch.where(present, distances, torch.inf).sort(1).values
        # A message is at distance 0 from itself, which adds one to the count.
        is_near = torch.arange(len(changes)) < (present.sum() - self.faulty - 1).clamp(min=2)
        scores = torch.where(is_near, ordered, 0).sum(1).clamp(max=torch.finfo(changes.dtype).max)
        return changes[torch.where(present, scores, torch.inf).argmin()]


class GeometricMedian(Fusion):
    """The point v of least summed distance to the messages x_k, by Weiszfeld's iteration.

        v ← Σ b_k·x_k/Σ b_k, with b_k = 1/‖x_k − v‖

    Assumes: an honest majority.
    Source: Pillutla, Kakade and Harchaoui (2022), "Robust aggregation for federated learning".

    Args:
        iterations: How many. They start from the median, so that a huge message cannot delay them.
    """

    def __init__(self, iterations: int = 20) -> None:
        self.iterations = checks.count("fusion.iterations", iterations)

    def fuse(self, changes: Tensor, weights: Tensor) -> Tensor:
        start = _mean_of_middle(changes, weights, len(changes))
        # The iteration sticks at a message that it lands on. A floor in the messages' own units frees it.
        typical = _mean_of_middle((changes - start).norm(dim=1, keepdim=True), weights, len(changes))

        def improve(_: Tensor, carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            centre, floor = carry
            floor = floor.clamp(min=torch.finfo(changes.dtype).tiny ** 0.5)
            pulls = (weights > 0) * floor / torch.maximum((changes - centre).norm(dim=1), floor)
            return pulls @ changes / pulls.sum(), floor * 0.25

        return loop(self.iterations, improve, (start, typical))[0]
