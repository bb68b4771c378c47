"""Rows visited by a Markov chain."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.special import softmax, zeta
from torch import Tensor

from fedsgd import checks, files
from fedsgd.chains import Chain, Mixing, mixing_of
from fedsgd.chains.age import age_mixing
from fedsgd.chains.categorical import Categorical
from fedsgd.engines import Draw, loop
from fedsgd.errors import SettingError
from fedsgd.samplers.base import Sampler


def _for_each_agent(name: str, value: Any, sizes: Tensor) -> list[float]:
    values = checks.vector(name, value)
    if len(values) not in (1, len(sizes)):
        raise SettingError(f"{name} lists {len(values)} values, but there are {len(sizes)} agents")
    return np.broadcast_to(values, len(sizes)).tolist()


class _Chained(Sampler):
    """A batch is the rows of consecutive states."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = checks.count("sampler.batch_size", batch_size)

    def _next(self, state: Any, rows: Tensor, draw: Draw) -> Any:
        raise NotImplementedError

    def _row(self, state: Any, rows: Tensor) -> Tensor:
        return state

    def advance(self, state: Any, rows: Tensor, draw: Draw) -> tuple[Any, Tensor]:
        def visit(place: Tensor, carry: tuple[Any, Tensor]) -> tuple[Any, Tensor]:
            current, visited = carry
            row = self._row(current, rows).view(1)
            return self._next(current, rows, draw.at(place)), visited.scatter(0, place.view(1), row)

        return loop(self.batch_size, visit, (state, torch.zeros(self.batch_size, dtype=torch.int64)))


class _Finite(_Chained):
    """With one of `chains` for all agents, or one for each. States are then numbered through all of them."""

    chains: list[Chain]
    initial: int | None = None

    def _use(self, chains: list[Chain]) -> None:
        self.chains, sizes = chains, torch.tensor([chain.states for chain in chains])
        if (self.initial or 0) >= sizes.min():
            raise SettingError(
                f"sampler.initial is {self.initial}, but the states are 0 to {sizes.min() - 1}"
            )
        self._first = Categorical(
            sparse.block_diag([sparse.csr_array(x.stationary[None]) for x in chains], "csr")
        )
        self._following = Categorical(sparse.block_diag([chain.matrix for chain in chains], "csr"))
        self._offsets = sizes.cumsum(0) - sizes
        self._rows = torch.arange(int(sizes.sum())) - self._offsets.repeat_interleave(sizes)

    def row_law(self) -> Tensor:
        return torch.from_numpy(np.concatenate([chain.stationary for chain in self.chains]))

    def mixing(self) -> Mixing:
        found = Mixing.slowest([mixing_of(chain) for chain in self.chains])
        # A fixed first state is itself the first sample, so it takes one more to be that far from it.
        return replace(found, times=found.times + (self.initial is not None)).in_batches(self.batch_size)

    def start(self, rows: Tensor, draw: Draw, agent: Tensor | int = 0) -> Tensor:
        own = agent if len(self.chains) > 1 else 0
        return self._first.sample(own, draw) if self.initial is None else self._offsets[own] + self.initial

    def _next(self, state: Tensor, rows: Tensor, draw: Draw) -> Tensor:
        return self._following.sample(state, draw)

    def _row(self, state: Tensor, rows: Tensor) -> Tensor:
        return self._rows[state] if len(self.chains) > 1 else state


def _is_several(transition: Any) -> bool:
    if (
        isinstance(transition, np.ndarray | Tensor)
        or not isinstance(transition, list | tuple)
        or not transition
    ):
        return getattr(transition, "ndim", 0) == 3
    first = transition[0]
    is_nested = isinstance(first, list | tuple) and bool(first) and isinstance(first[0], list | tuple)
    return is_nested or isinstance(first, str | Path) or getattr(first, "ndim", 0) == 2


class Markov(_Finite):
    """Each agent follows its own copy of a chain whose state j is the agent's row j.

    The risk that training then minimises weighs the rows by the chain's stationary law.

    Assumes: a single stationary law, and rows that sum to 1 within 10⁻⁵. The chain may be periodic, or have
        transient states.

    Args:
        transition: A matrix whose rows sum to 1, or a text or .npy file that holds one. Or a list with
            one of these for each agent.
        batch_size: Consecutive states in each batch.
        initial: The first state. By default it is drawn from the stationary law.
    """

    def __init__(self, transition: Any, batch_size: int = 1, initial: int | None = None) -> None:
        super().__init__(batch_size)
        name = "sampler.transition"
        self.transition = (
            files.existing(name, transition) if isinstance(transition, str | Path) else transition
        )
        self.initial = None if initial is None else checks.count("sampler.initial", initial, least=0)
        self._use(
            [Chain(one, name=name) for one in (transition if _is_several(transition) else [transition])]
        )

    def prepare(self, sizes: Tensor | None) -> None:
        super().prepare(sizes)
        assert sizes is not None
        if len(self.chains) not in (1, len(sizes)):
            raise SettingError(
                f"sampler.transition lists {len(self.chains)} chains, but there are {len(sizes)} agents"
            )
        states = torch.tensor([chain.states for chain in self.chains]).expand(len(sizes))
        if len(unfit := (sizes != states).nonzero()):
            agent = int(unfit[0])
            raise SettingError(
                f"sampler.transition has {states[agent]} states, but agent {agent} holds "
                f"{int(sizes[agent])} rows; state j is each agent's row j"
            )


class Queue(_Finite):
    """The length of a queue picks the row. It is full at the agent's last row, and starts stationary.

    Args:
        up: The probability that it grows by one, or a list with one for each agent.
        down: The same, for shrinking. With `up`, it must be below 1.
        batch_size: Consecutive states in each batch.
    """

    def __init__(
        self, up: float | Sequence[float] = 0.3, down: float | Sequence[float] = 0.3, batch_size: int = 1
    ) -> None:
        super().__init__(batch_size)
        self.up, self.down = up, down

    @staticmethod
    def chain(states: int, up: float, down: float) -> Chain:
        if checks.positive("sampler.up", up) + checks.positive("sampler.down", down) >= 1:
            raise SettingError(
                f"sampler.up and sampler.down must sum to less than 1, got {up:g} and {down:g}"
            )
        moves = (
            sparse.diags_array([down, up], offsets=[-1, 1], shape=(states, states))
            if states > 1
            else sparse.csr_array((1, 1))
        )
        return Chain(
            moves + sparse.diags_array(1 - moves.sum(axis=1)), softmax(np.arange(states) * np.log(up / down))
        )

    def prepare(self, sizes: Tensor | None) -> None:
        super().prepare(sizes)
        assert sizes is not None
        rates = (_for_each_agent(f"sampler.{name}", getattr(self, name), sizes) for name in ("up", "down"))
        kinds = list(zip(sizes.tolist(), *rates, strict=True))
        self._use([self.chain(*kind) for kind in (kinds if len(set(kinds)) > 1 else kinds[:1])])


class Sticky(_Chained):
    """Stays on a row for a while, and then jumps to a random one. It makes any rows mix as slowly as asked.

    Args:
        mixing_time: After this many samples, it has stayed put with probability ¼. With 1 it never stays.
        batch_size: Consecutive states in each batch.
    """

    def __init__(self, mixing_time: int = 10, batch_size: int = 1) -> None:
        super().__init__(batch_size)
        self.mixing_time = checks.count("sampler.mixing_time", mixing_time)
        self.stay = 0.25 ** (1 / self.mixing_time) if self.mixing_time > 1 else 0.0

    def mixing(self) -> Mixing:
        if not self.stay:
            return Mixing.exactly_after(1)
        return Mixing.of(lambda distance: self.mixing_time * np.log2(distance) / -2).in_batches(
            self.batch_size
        )

    def start(self, rows: Tensor, draw: Draw) -> Tensor:
        return draw.integers(rows)

    def _next(self, state: Tensor, rows: Tensor, draw: Draw) -> Tensor:
        return torch.where(draw.bernoulli(self.stay), state, draw.integers(rows))


class AgeChain(_Chained):
    """The age j grows by one with probability ((j + 1)/(j + 2))^exponent, and otherwise returns to 0.

    It has no cap, so it mixes only algebraically. Age j picks row j, and all greater ages the last row.

    Args:
        exponent: Above 1, or a list with one for each agent. The stationary law is ∝ (j + 1)^−exponent.
        batch_size: Consecutive states in each batch.
    """

    def __init__(self, exponent: float | Sequence[float] = 2.0, batch_size: int = 1) -> None:
        super().__init__(batch_size)
        self.exponent = exponent
        if checks.vector("sampler.exponent", exponent).min() <= 1:
            raise SettingError(
                f"sampler.exponent must be above 1 for there to be a stationary law, got {exponent!r}"
            )

    def prepare(self, sizes: Tensor | None) -> None:
        super().prepare(sizes)
        assert sizes is not None
        self._sizes = sizes.tolist()
        self._exponents = torch.tensor(
            _for_each_agent("sampler.exponent", self.exponent, sizes), dtype=torch.float64
        )

    def row_law(self) -> Tensor:
        laws = [
            np.append(np.arange(1.0, rows) ** -power, zeta(power, rows)) / zeta(power)
            for rows, power in zip(self._sizes, self._exponents.tolist(), strict=True)
        ]
        return torch.from_numpy(np.concatenate(laws))

    def mixing(self) -> Mixing:
        powers = self._exponents.unique().tolist()
        return Mixing.slowest([age_mixing(power) for power in powers]).in_batches(self.batch_size)

    def start(self, rows: Tensor, draw: Draw, agent: Tensor | int = 0) -> tuple[Tensor, Tensor]:
        return torch.zeros((), dtype=torch.float64), self._exponents[agent]

    def _next(self, state: tuple[Tensor, Tensor], rows: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
        age, power = state
        return torch.where(draw.uniform() < (-power * (1 / (age + 1)).log1p()).exp(), age + 1, 0), power

    def _row(self, state: tuple[Tensor, Tensor], rows: Tensor) -> Tensor:
        return torch.minimum(state[0].long(), rows - 1)
