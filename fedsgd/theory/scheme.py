"""A training in the terms that the theory needs: how rows are drawn, and how gradients are pooled."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from fedsgd.chains import Chain
from fedsgd.errors import FedSGDError
from fedsgd.theory.bounds import Constants
from fedsgd.theory.network.recursions import Recursion


class NoTheory(FedSGDError):
    """An assumption of a prediction or a bound fails. The message can follow the word "because"."""


@contextmanager
def probing() -> Iterator[None]:
    """The theory calls a model in ways that training does not, and a failure there must not stop training."""
    try:
        yield
    except NoTheory:
        raise
    except Exception as error:
        raise NoTheory(f"probing the model raised {error!r:.150}") from error


@dataclass(frozen=True)
class Sampling:
    """Batches that arrive with probability `p`. Their rows are independent, or else follow `chains`.

    There is one of those for all agents, or one for each.

    An infinite `batch_size` stands for all of the agent's rows.
    """

    batch_size: float = 1
    p: float = 1.0
    chains: tuple[Chain, ...] = ()
    starts_stationary: bool = True

    @property
    def row_factor(self) -> float:
        """The variance of ĝ is this times that of one row's gradient, plus `arrival_factor`·‖∇J‖²."""
        return 1 / (self.p * self.batch_size)

    @property
    def arrival_factor(self) -> float:
        return (1 - self.p) / self.p


@dataclass(frozen=True)
class Pooling:
    """By default, one step along Σ p_k·ĝ_k.

    Agents may instead work `alone`. Or a `cohort` of them, drawn at random, takes `local_steps`, and
    their fused change is multiplied by `gain`. Or the one that a `walk` visits takes a step.
    Or all step, and mix over a `network`.
    """

    alone: bool = False
    cohort: int | None = None
    local_steps: int = 1
    gain: float = 1.0
    walk: Chain | None = None
    network: Recursion | None = None

    @property
    def is_direct(self) -> bool:
        """Whether a step is one of SGD on fresh, independent noise from each agent."""
        return self.cohort is None and self.local_steps == self.gain == 1 and not (self.walk or self.network)

    @property
    def speed(self) -> float:
        """How many steps of plain descent one step is worth."""
        return self.local_steps * self.gain


def step_constants(
    row: Constants, sampling: Sampling, weights: np.ndarray, are_alike: bool, alone: bool
) -> Constants:
    """With the noise of Σ p_k·ĝ_k, from that of one row drawn from all agents' data."""
    if are_alike:
        own = row.noise.scaled(1 / sampling.batch_size).missing(sampling.p)
        return replace(row, noise=own if alone else own.scaled(float(weights @ weights)))
    if alone:
        raise NoTheory("agents that differ and work alone do not approach the common optimum")
    # The pooled variance is that within agents plus that between them, and a lost batch adds the latter.
    widest = row.noise.scaled(max(sampling.row_factor, sampling.arrival_factor))
    noise = replace(widest, alpha2=widest.alpha2 + sampling.arrival_factor)
    return replace(row, noise=noise.scaled(float(weights.max())))
