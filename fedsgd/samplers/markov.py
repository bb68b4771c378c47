"""Rows visited by a Markov chain."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsgd import checks, files
from fedsgd.chains import Chain, read_transition
from fedsgd.engines import Draw, loop
from fedsgd.errors import SettingError
from fedsgd.samplers.base import Sampler


class Markov(Sampler):
    """Each agent follows its own copy of a chain whose state j is the agent's row j.

    The risk that training then minimises weighs the rows by the chain's stationary law.

    Args:
        transition: A matrix whose rows sum to 1, or a text or .npy file that holds one.
        batch_size: Consecutive states in each batch.
        initial: The first state. By default it is drawn from the stationary law.
    """

    def __init__(self, transition: Any, batch_size: int = 1, initial: int | None = None) -> None:
        name = "sampler.transition"
        in_file = isinstance(transition, str | Path)
        self.transition = files.existing(name, transition) if in_file else transition
        self.chain = Chain(read_transition(name, transition) if in_file else transition, name=name)
        self.batch_size = checks.count("sampler.batch_size", batch_size)
        self.initial = None if initial is None else checks.count("sampler.initial", initial, least=0)
        if (self.initial or 0) >= self.chain.states:
            raise SettingError(
                f"sampler.initial is {initial}, but the states are 0 to {self.chain.states - 1}"
            )

    def prepare(self, sizes: Tensor | None) -> None:
        super().prepare(sizes)
        if sizes is not None and len(unfit := (sizes != self.chain.states).nonzero()):
            agent = int(unfit[0])
            raise SettingError(
                f"sampler.transition has {self.chain.states} states, but agent {agent} holds "
                f"{int(sizes[agent])} rows; state j is each agent's row j"
            )

    def row_law(self) -> Tensor:
        return torch.from_numpy(self.chain.stationary)

    def start(self, rows: Tensor, draw: Draw) -> Tensor:
        return self.chain.start(draw) if self.initial is None else torch.tensor(self.initial)

    def advance(self, state: Tensor, rows: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
        def visit(place: Tensor, carry: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            current, visited = carry
            return self.chain.advance(current, draw.at(place)), visited.scatter(
                0, place.view(1), current.view(1)
            )

        return loop(self.batch_size, visit, (state, torch.zeros(self.batch_size, dtype=torch.int64)))
