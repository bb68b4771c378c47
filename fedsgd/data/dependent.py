"""The third form of data: a process with a state, each of whose samples depends on the earlier ones."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedsgd.chains import Mixing
from fedsgd.data.sources import ENDLESS_ROWS, Batch, Conversion, Endless, Rows
from fedsgd.engines import Draw, Table, draw, loop
from fedsgd.engines.base import EagerEngine, Engine
from fedsgd.engines.fused import FusedEngine
from fedsgd.engines.refusal import Untraceable

#: From the agent and a draw, the first state.
Start = Callable[[Tensor, Draw], Any]
#: From the state, the agent, its weights and a draw, the next state and a batch of one sample.
Advance = Callable[[Any, Tensor, Tensor, Draw], tuple[Any, Batch]]

_CHAINS = 16


@dataclass
class Dependent:
    """Each agent follows its own copy of a process. The risk is measured on its stationary `law`.

    A law with a single agent stands for all. If it is only a sample, `second_law` makes another.
    """

    agents: int
    start: Start
    advance: Advance
    law: Rows | Endless
    second_law: Callable[[], Rows] | None = None
    mixing: Callable[[], Mixing] | None = None
    #: Real samples, where the law's rows are not such.
    samples: Callable[[], Rows] | None = None
    #: The steps of the process that one sample uses up.
    cost: int = 1
    #: Whether no sample has a steeper loss than the law's rows have.
    is_bounded: bool = False
    #: Whether the samples depend on the weights.
    follows_weights: bool = False
    #: Why the law is no guide to the risk, if it is not.
    no_risk: str = ""

    def rows(self, agent: Tensor) -> Tensor:
        return torch.tensor(ENDLESS_ROWS)

    def examples(self) -> Rows:
        return self.law.examples()

    def converted(self, convert: Conversion) -> Dependent:
        plain = self.advance

        def advance(state: Any, agent: Tensor, w: Tensor, draw: Draw) -> tuple[Any, Batch]:
            state, sample = plain(state, agent, w, draw)
            return state, convert(*sample)

        def later(make: Callable[[], Rows] | None) -> Callable[[], Rows] | None:
            return None if make is None else lambda: make().converted(convert)

        return replace(
            self,
            advance=advance,
            law=self.law.converted(convert),
            second_law=later(self.second_law),
            samples=later(self.samples),
        )


class Cursor:
    """Where each agent of a run is in its process. The path does not depend on how it is cut into batches."""

    def __init__(self, source: Dependent) -> None:
        self._source, self._places = source, Table("process", source.agents)

    def start(self, agent: Tensor) -> None:
        self._places.write(
            agent, {"count": 0, "state": self._source.start(agent, draw("process start", agent, 0))}
        )

    def take(self, agent: Tensor, w: Tensor, count: int) -> Batch:
        place = self._places.read(agent)

        def advance(state: Any, number: Tensor | int) -> tuple[Any, Batch]:
            return self._source.advance(state, agent, w, draw("process", agent, place["count"] + number))

        def add(number: Tensor, carry: tuple[Any, Batch]) -> tuple[Any, Batch]:
            state, (features, targets) = advance(carry[0], number + 1)
            row = ((number + 1).view(1),)
            return state, (carry[1][0].index_put(row, features), carry[1][1].index_put(row, targets))

        state, batch = advance(place["state"], 0)
        if count > 1:
            features, targets = (first.expand(count, *first.shape[1:]).clone() for first in batch)
            state, batch = loop(count - 1, add, (state, (features, targets)))
        self._places.write(agent, {"count": place["count"] + count, "state": state})
        return batch


def has_settled(rows: Rows) -> bool:
    """Whether the halves of `long_run`'s chains differ little, next to the spread of all their samples."""
    values = torch.cat([x.reshape(len(x), -1).double() for x in (rows.features, rows.targets)], dim=1)
    chains = values.view(rows.agents, _CHAINS, -1, values.shape[1])
    halves = chains[:, :, : chains.shape[2] // 2 * 2].unflatten(2, (2, -1)).flatten(1, 2)
    between, total = halves.mean(2).var(1).mean(0), halves.flatten(1, 2).var(1).mean(0)
    return bool((between <= (0.05 + 3 / halves.shape[2]) * total + 1e-24 * values.square().mean(0)).all())


def long_run(
    start: Start, advance: Advance, *, agents: int, w: Tensor, seed: int, rows: int, gap: int
) -> Rows:
    """About `rows` samples in all, some `gap` steps apart, from several chains."""

    def engine_for(
        count: int, gap: int, make: Callable[[Callable[[], None]], Engine]
    ) -> tuple[Engine, Table]:
        samples = Table("samples", agents * count)

        def follow(agent: Tensor, _: None) -> None:
            def wait(steps: Tensor | int, state: Any, number: Tensor | int) -> Any:
                source = draw("long run", agent, number)
                return loop(steps, lambda turn, state: advance(state, agent, w, source.at(turn))[0], state)

            def keep(number: Tensor, state: Any) -> Any:
                # Gaps of random length, so that a periodic process is seen in all of its phases.
                source = draw("long run sample", agent, number)
                state, sample = advance(
                    wait(source.at("gap").integers(2 * gap), state, number + 1), agent, w, source
                )
                samples.write(agent * count + number, sample)
                return state

            loop(
                count,
                keep,
                wait(
                    max(count, 1024 // agents) * gap // 4, start(agent, draw("long run start", agent, 0)), 0
                ),
            )

        return make(lambda: loop(agents, follow, None)), samples

    count = max(32 if rows else 4, rows // (_CHAINS * agents))
    try:
        engine, samples = engine_for(
            count, gap, lambda program: FusedEngine(program, _CHAINS, seed, {"data": advance})
        )
    except Untraceable:
        count = min(count, max(32, count // 32))
        engine, samples = engine_for(count, 2, lambda program: EagerEngine(program, _CHAINS, seed))
    engine()
    # From (chains, agents × count, 1, …) to each agent's rows in turn.
    features, targets = (
        x[:, :, 0].unflatten(1, (agents, count)).transpose(0, 1).flatten(0, 2)
        for x in samples.contents(engine.memory)
    )
    return Rows(features, targets, torch.full((agents,), _CHAINS * count))
