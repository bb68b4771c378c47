"""The model, the data, the sampler and the optimizer, as a cooperation sees them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsgd.data import Dependent, Rows
from fedsgd.data.dependent import Cursor
from fedsgd.engines import Draw, Table, branching, each, loop, trees, when
from fedsgd.engines.primitives import Memory, machine
from fedsgd.engines.replicas import Replicas
from fedsgd.engines.torch_draws import drawing_from
from fedsgd.engines.watch import Unwatched
from fedsgd.errors import SettingError
from fedsgd.optim import Constraint
from fedsgd.parts import called_with
from fedsgd.samplers import Feed, Gradient, Sampler
from fedsgd.samplers.base import first_draw, later_draw
from fedsgd.theory.problem import Problem
from fedsgd.training.buffers import Buffers
from fedsgd.training.optimizers import Factory, Settings, Stepper

_LARGEST_CHUNK, _CHUNK_VALUES = 1024, 2**22
_SERVER_SLOT = -1

# What is worked out on a batch's features and targets and the model's buffers, such as the loss's gradient.
Derivative = Callable[[Tensor, Tensor, list[Tensor]], Tensor]


class Fault(NamedTuple):
    """The first step at which agents gave NaN or infinity, how many did, and which if it was one."""

    step: Any
    agents: Any
    agent: Any


def _largest_chunk(problem: Problem) -> int:
    """The same for sparse rows as for their dense copy, since a chunk fixes a model's random draws."""
    habits, source = problem.habits, problem.source
    if habits.mixes_rows or habits.changes_buffers or not isinstance(source, Rows):
        return _LARGEST_CHUNK
    return max(1, min(_LARGEST_CHUNK, _CHUNK_VALUES // source.features.shape[1:].numel()))


class StreamLearner(Unwatched):
    """Implements `cooperation.Learner`. Each agent reads its own stream, from where it left off."""

    def __init__(
        self,
        problem: Problem,
        sampler: Sampler,
        optimizer: Factory,
        *,
        chosen: dict[str, Any],
        constraint: Constraint | None,
        slots: int,
        server: Factory | None,
        buffers: Buffers,
    ) -> None:
        self.buffers, self._habits = buffers, problem.habits
        self.model, self.source, self.sampler, self.constraint = (
            problem.model,
            problem.source,
            sampler,
            constraint,
        )
        self.optimizers = Replicas(
            "optimizer", slots, partial(Stepper, optimizer, self.model.shapes, self.model.attributes, chosen)
        )
        self.server = server and Replicas(
            "server", 1, partial(Stepper, server, self.model.shapes, self.model.attributes, {})
        )
        self._streams, self._fault = Table("sampler", self.source.agents), Table("fault", 1)
        self._cursor = Cursor(self.source) if isinstance(self.source, Dependent) else None
        self.step = torch.tensor(0)
        self.settings: Settings = ()
        # Shapes are static, so all of an agent's rows are taken as equal chunks and then the rest.
        fewest = int(self.source.sizes.min()) if isinstance(self.source, Rows) else 1
        self._chunk = fewest // -(-fewest // _largest_chunk(problem))
        self._chunks_fit = isinstance(self.source, Rows) and not (self.source.sizes % self._chunk).any()
        self._is_one_chunk = isinstance(self.source, Rows) and int(self.source.sizes.max()) == self._chunk

    def start(self) -> None:
        def begin(agent: Tensor) -> None:
            if self._cursor:
                self._cursor.start(agent)
            state = called_with(self.sampler.start, self.source.rows(agent), first_draw(agent), agent=agent)
            self._streams.write(agent, {"count": 0, "state": state})

        each(self.source.agents, begin)
        self.buffers.begin()
        self._fault.write(0, Fault(*torch.zeros(3, dtype=torch.int64)))

    def gradient(self, w: Tensor, agent: Tensor | int, penalty: Tensor | None = None) -> Gradient:
        if self.model.l2:
            penalty = self.model.l2 * w if penalty is None else penalty + self.model.l2 * w
        return self._estimate(partial(self.model.loss_gradient, w), penalty, w, agent)

    def curvature(self, w: Tensor, agent: Tensor | int, direction: Tensor) -> Gradient:
        product = partial(self.model.loss_gradient, w, direction=direction)
        return self._estimate(product, self.model.l2 * direction if self.model.l2 else None, w, agent)

    def _estimate(
        self, derivative: Derivative, penalty: Tensor | None, w: Tensor, agent: Tensor | int
    ) -> Gradient:
        agent = torch.as_tensor(agent) if self.source.agents > 1 else torch.tensor(0)

        def on_rows(indices: Tensor | None, draw: Draw) -> Tensor:
            value = self._on_rows(derivative, w, agent, indices, draw)
            return value if penalty is None else value + penalty

        stream, rows = self._streams.read(agent), self.source.rows(agent)
        skip = partial(self._skip, w, agent) if self._cursor else None
        feed = Feed(rows, on_rows, torch.zeros_like(w), skip, 0.0 if penalty is None else penalty)
        state, gradient = self.sampler.estimate(stream["state"], feed, later_draw(agent, stream["count"]))
        self._streams.write(agent, {"count": stream["count"] + 1, "state": state})
        return gradient

    def _on_rows(
        self, derivative: Derivative, w: Tensor, agent: Tensor, indices: Tensor | None, draw: Draw
    ) -> Tensor:
        def over_batch(indices: Tensor) -> Tensor:
            batch = self._batch(w, agent, indices, draw)
            self._habits.check_batch(len(indices))

            def differentiate(before: tuple[Tensor, list[Tensor]]) -> tuple[Tensor, list[Tensor]]:
                buffers = trees.copied(before[1])
                # The first row tells apart the batches that share a draw, as the chunks of all rows do.
                with drawing_from(lambda: draw.at("model", indices[0])):
                    return derivative(*batch, buffers), buffers

            value, buffers = branching(differentiate, (torch.zeros_like(w), self.buffers.read(agent)))
            self.buffers.write(agent, buffers)
            return value

        rows, name = self.source.rows(agent), type(self.sampler).__name__
        if indices is None:
            self._habits.check_all_rows(in_one_piece=self._is_one_chunk)
            return self._over_all_rows(over_batch, rows, torch.zeros_like(w))
        if not isinstance(indices, Tensor) or indices.dim() > 1 or indices.dtype != torch.int64:
            raise SettingError(f"{name}.advance must give its row numbers as an int64 vector")
        message = f"{name} gave a row number outside 0 … rows − 1 of its agent"
        return over_batch(machine().require(indices, (indices >= 0) & (indices < rows), message).reshape(-1))

    def _batch(self, w: Tensor, agent: Tensor, indices: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
        if self._cursor:
            return self._cursor.take(agent, w, indices.numel())
        return self.source.batch(agent, indices, draw)  # type: ignore[union-attr]

    def _skip(self, w: Tensor, agent: Tensor, indices: Tensor) -> None:
        self._batch(w, agent, indices, Draw(0))

    def _over_all_rows(self, over_batch: Callable[[Tensor], Tensor], rows: Tensor, zero: Tensor) -> Tensor:
        def add(size: int, first: Tensor | int, place: Tensor, total: Tensor) -> Tensor:
            return total + size * over_batch(first + place * size + torch.arange(size))

        total = loop(rows // self._chunk, partial(add, self._chunk, 0), zero)
        if not self._chunks_fit:
            total = loop(rows % self._chunk, partial(add, 1, rows - rows % self._chunk), total)
        return total / rows

    def apply(self, w: Tensor, gradient: Gradient, slot: Tensor | int = 0) -> Tensor:
        def update(stepper: Stepper, x: Tensor) -> Tensor:
            return stepper(x, gradient.value, self.step, self.settings, slot)

        return when(gradient.arrived, partial(self.optimizers.use, slot, update), w)

    def server_step(self, w: Tensor, gradient: Tensor) -> Tensor:
        assert self.server
        return self.server.use(0, lambda stepper, x: stepper(x, gradient, self.step, (), _SERVER_SLOT), w)

    def inspect(self, rows: Tensor, agents: Tensor) -> None:
        def find(_: None) -> None:
            has_failed = ~rows.isfinite().all(-1)
            self.blame(has_failed.sum(), (has_failed * agents).sum())

        if self.source.agents > 1:
            # The program takes this same sum of the weights, so it often costs nothing.
            when(~(rows.square().sum() < torch.inf), find, None)

    def blame(self, count: Tensor, agent: Tensor) -> None:
        def note(_: None) -> None:
            when(
                self._fault.read(0).agents == 0,
                lambda _: self._fault.write(0, Fault(self.step, count, agent)),
                None,
            )

        when(count > 0, note, None)

    def faults(self, memory: Memory) -> dict[int, Fault]:
        """By the number of the run."""
        fields = torch.cat(self._fault.contents(memory), 1)
        return {run: Fault(*fields[run].tolist()) for run in fields[:, 1].nonzero()[:, 0].tolist()}

    def estimates(self, memory: Memory) -> Tensor:
        """How many gradients each agent has worked out, as (runs, agents)."""
        return self._streams.contents(memory)["count"]

    def reset(self, slot: Tensor | int) -> None:
        self.optimizers.reset(slot)

    def project(self, w: Tensor) -> Tensor:
        if self.constraint:
            w = w.clone()
            self.constraint.project_([w])
        return w
