"""Federated rounds whose cohort is shared out among processes.

A kernel cannot talk, so each round is cut in two: the members' work, and the server's step. In between,
the processes exchange some tables. They also pass on all that their members wrote, so that each holds the
whole state after each round, and any of them can take any agent in the next.
"""

import time
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsgd.cooperation import Cooperation, Federated
from fedsgd.engines import Table, each, loop, trees, when
from fedsgd.engines.base import Engine
from fedsgd.engines.gpu.memory import MirroredMemory
from fedsgd.engines.primitives import Column, Memory, SharedTable, machine
from fedsgd.engines.traced import TracedEngine
from fedsgd.engines.tracer import Tracer
from fedsgd.links import Cohort
from fedsgd.ranks import Group
from fedsgd.training.learner import Fault
from fedsgd.training.program import PASSING, Program, Run

_SUMMED, _GATHERED = f"{PASSING}sum", f"{PASSING}mail"


class _Act(IntEnum):
    WORK = 0
    SERVE = 1
    SNAPSHOT = 2


def obstacle_to_sharing(cooperation: Cooperation, processes: int) -> str | None:
    """Why its steps cannot be shared out, as far as is known before tracing."""
    name = type(cooperation).__name__
    if not isinstance(cooperation, Federated):
        return f"{name} has no cohort to share out"
    if type(cooperation).step is not Federated.step:
        return f"{name} has a step of its own"
    return "the cohort is smaller than that" if cooperation.cohort_size < processes else None


def _viewed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of the same bytes, as a vector of another type."""
    return values.flatten().clone(memory_format=torch.contiguous_format).view(dtype)


class SharedRounds(Program):
    cooperation: Federated

    def __init__(self, ranks: Group, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ranks, self._is_summed = ranks, self.cooperation.pools_by_sum
        self._width = -(-self.cooperation.cohort_size // ranks.size)
        # An input, so that all processes trace the same graph, and choose the same engine.
        self._rank = SharedTable(torch.tensor([ranks.rank]))
        self._acts = SharedTable(torch.zeros(self.most_stops + 2, 2, dtype=torch.int64))
        self._round, self._sum = Table(f"{PASSING}round", 1), Table(_SUMMED, 1)
        self._results, self._buffer_mail = (
            Table(f"{_GATHERED} {x}", ranks.size) for x in ("work", "buffers")
        )
        #: The columns that a member writes, and whether in its agent's row or else in its slot's.
        self._written: list[tuple[Column, bool]] = []
        #: Set by tracing, if it shows that the cohort cannot be shared out.
        self.obstacle: str | None = None
        #: What this process adds to a round's exchange, and the time that all exchanges have taken.
        self.bytes, self.seconds = 0, 0.0

    def run(self, engine: Engine, done: int, stops: list[int]) -> None:
        assert isinstance(engine, TracedEngine)
        self._plan_settings(done, stops[-1])
        acts: list[tuple[_Act, int]] = []
        call: Any = engine  # The first call of a block looks for changes in the user's objects.
        for place, stop in enumerate(stops):
            for step in range(done + 1, stop + 1):
                self._perform(call, [*acts, (_Act.WORK, step)])
                self._exchange(engine.memory)
                acts, call = [(_Act.SERVE, step)], engine.kernel
            acts, done = [*acts, (_Act.SNAPSHOT, place)], stop
        self._perform(call, acts)

    def _perform(self, call: Any, acts: list[tuple[_Act, int]]) -> None:
        self._announce(len(acts))
        self._acts.values[: len(acts)] = torch.tensor(acts)
        call()

    def _exchange(self, memory: Memory) -> None:
        started = time.perf_counter()
        summed, gathered = (
            sorted((column for column in memory if column.name.startswith(kind)), key=repr)
            for kind in (_SUMMED, _GATHERED)
        )
        # On a GPU the sums stay there. Copies are dense, as the collectives need.
        tables = [memory.lend(x) if isinstance(memory, MirroredMemory) else memory[x] for x in summed]
        addends = [table.clone(memory_format=torch.contiguous_format) for table in tables]
        pieces = [_viewed(memory[column][:, self._ranks.rank], torch.uint8) for column in gathered]
        messages = self._ranks.exchange(addends, torch.cat([torch.zeros(0, dtype=torch.uint8), *pieces]))
        for table, total in zip(tables, addends, strict=True):
            table.copy_(total)
        by_column = torch.stack(messages).split([len(piece) for piece in pieces], 1) if pieces else ()
        for column, rows in zip(gathered, by_column, strict=True):
            values = _viewed(rows, column.dtype).view(column.rows, memory.runs, *column.shape)
            memory[column].copy_(values.transpose(0, 1))
        self.bytes = sum(x.nbytes for x in (*addends, *pieces))
        self.seconds += time.perf_counter() - started

    def fault(self, memory: Memory, step: int, run: int) -> Fault | None:
        own = super().fault(memory, step, run)
        if not self._is_summed:
            return own
        # Each process has looked only at its own members.
        found = [fault for fault in self._ranks.gather(own) if fault]
        return Fault(step, sum(fault.agents for fault in found), found[0].agent) if found else None

    def _block(self, count: Tensor) -> None:
        def act(number: Tensor, _: None) -> None:
            kind, argument = self._acts.read(number)
            for own, method in zip(_Act, (self._work, self._serve, self._keep_snapshot), strict=True):
                when(kind == own.value, partial(self._with_state, method, argument), None)

        loop(count, act, None)

    def _with_state(self, method: Any, argument: Tensor, _: None) -> None:
        with self.learner.buffers.in_use():
            method(argument, self._state.read(0))

    def _mail(self, column: Column, by_agent: bool) -> Column:
        """If nothing needs the column, neither is this kept."""
        name = f"{_GATHERED} {'agent' if by_agent else 'slot'} {column.name}"
        return Column(name, self._ranks.size, (self._width, *column.shape), column.dtype, column.optional)

    def _note_written(self, writes: list[Any], agent: Tensor, slot: Tensor) -> None:
        tracer = machine()
        assert isinstance(tracer, Tracer)
        owners, found = {tracer.scalar(slot): False, tracer.scalar(agent): True}, []
        for column, row in writes:
            if row not in owners:
                self.obstacle = f"an agent writes to a row of '{column.name}' that may not be its own"
            # An optimizer that starts afresh in each round leaves nothing behind.
            elif self.cooperation.keep_state or not column.optional:
                found.append((column, owners[row]))
        self._written = list(dict.fromkeys(found))

    def _work(self, step: Tensor, run: Run) -> None:
        cooperation, tracer, rank = self.cooperation, machine(), self._rank.read(0)
        assert isinstance(tracer, Tracer)
        self._enter(step, scheduled := self.schedule.row(step) if self.schedule else None)
        self._round.write(0, (cohort := cooperation.convene(run.w), scheduled))
        places, size = rank * self._width + torch.arange(self._width), cooperation.cohort_size
        places, is_real = places.clamp(max=size - 1), places < size
        own = Cohort(cohort.agents[places], cohort.weights[places] * is_real)
        is_full = cooperation.is_full and size % self._ranks.size == 0

        def member(place: Tensor) -> Any:
            agent, first = own.agents[place], len(tracer.writes)
            slot = cooperation.slot(agent, places[place])
            result = cooperation.attend(
                run.w, run.cooperation, agent, slot, is_full or own.weights[place] > 0
            )
            self._note_written(tracer.writes[first:], agent, slot)
            return result, [tracer.read(x, agent if by_agent else slot) for x, by_agent in self._written]

        results, rows = each(self._width, member)
        for written, values in zip(self._written, rows, strict=True):
            tracer.write(self._mail(*written), rank, values)
        self._buffer_mail.write(rank, self.learner.buffers.hand_over())
        if self._is_summed:
            self._sum.write(0, cooperation.pool(own, results))
            cooperation.link.end(cooperation)
        else:
            self._results.write(rank, results)

    def _serve(self, step: Tensor, run: Run) -> None:
        cooperation, active, ranks = self.cooperation, machine(), self._ranks.size
        cohort, scheduled = self._round.read(0)
        self._enter(step, scheduled)

        def joined(_: str, parts: Tensor) -> Tensor:
            return parts.flatten(0, 1)[: cooperation.cohort_size]

        mail = [joined("", each(ranks, partial(active.read, self._mail(*x)))) for x in self._written]

        def take(place: Tensor, _: None) -> None:
            agent = cohort.agents[place]
            for (column, by_agent), rows in zip(self._written, mail, strict=True):
                active.write(column, agent if by_agent else cooperation.slot(agent, place), rows[place])

        each(cooperation.cohort_size, lambda x: when(cohort.weights[x] > 0, partial(take, x), None))
        each(ranks, lambda rank: self.learner.buffers.take_over(self._buffer_mail.read(rank)))
        if self._is_summed:
            pooled = self._sum.read(0)
        else:
            pooled = cooperation.pool(cohort, trees.map_tree(joined, each(ranks, self._results.read)))
            cooperation.link.end(cooperation)
        run = run._replace(average=run.averaged(step))
        self._state.write(0, self._moved(step, run, *cooperation.serve(run.w, run.cooperation, pooled)))
