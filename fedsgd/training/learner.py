"""The model, the data, the sampler and the optimizer, as a cooperation sees them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsgd.data import Dependent, Rows
from fedsgd.data.dependent import Cursor
from fedsgd.engines import Draw, Table, branching, each, loop, when
from fedsgd.engines.primitives import machine
from fedsgd.engines.replicas import Replicas
from fedsgd.engines.torch_draws import drawing_from
from fedsgd.engines.watch import Unwatched
from fedsgd.errors import SettingError
from fedsgd.optim import Constraint
from fedsgd.parts import called_with
from fedsgd.samplers import Feed, Gradient, Sampler
from fedsgd.samplers.base import first_draw, later_draw
from fedsgd.theory.problem import Problem
from fedsgd.training.optimizers import Factory, Settings, Stepper

_LARGEST_CHUNK = 1024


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
    ) -> None:
        self.model, self.source, self.sampler, self.constraint = (
            problem.model,
            problem.source,
            sampler,
            constraint,
        )
        self.optimizers = Replicas(
            "optimizer", slots, partial(Stepper, optimizer, self.model.shapes, self.model.attributes, chosen)
        )
        self._streams = Table("sampler", self.source.agents)
        self._cursor = Cursor(self.source) if isinstance(self.source, Dependent) else None
        self.step = torch.tensor(0)
        self.settings: Settings = ()
        # Shapes are static, so all of an agent's rows are taken as equal chunks and then the rest.
        fewest = int(self.source.sizes.min()) if isinstance(self.source, Rows) else 1
        self._chunk = fewest // -(-fewest // _LARGEST_CHUNK)
        self._chunks_fit = isinstance(self.source, Rows) and not (self.source.sizes % self._chunk).any()

    def start(self) -> None:
        def begin(agent: Tensor) -> None:
            if self._cursor:
                self._cursor.start(agent)
            state = called_with(self.sampler.start, self.source.rows(agent), first_draw(agent), agent=agent)
            self._streams.write(agent, {"count": 0, "state": state})

        each(self.source.agents, begin)

    def gradient(self, w: Tensor, agent: Tensor | int) -> Gradient:
        agent = torch.as_tensor(agent) if self.source.agents > 1 else torch.tensor(0)
        stream = self._streams.read(agent)
        skip = partial(self._skip, w, agent) if self._cursor else None
        feed = Feed(self.source.rows(agent), partial(self._gradient_on, w, agent), torch.zeros_like(w), skip)
        state, gradient = self.sampler.estimate(stream["state"], feed, later_draw(agent, stream["count"]))
        self._streams.write(agent, {"count": stream["count"] + 1, "state": state})
        return gradient

    def _gradient_on(self, w: Tensor, agent: Tensor, indices: Tensor | None, draw: Draw) -> Tensor:
        if indices is None:
            gradient = self._over_all_rows(w, agent, draw)
        elif not isinstance(indices, Tensor) or indices.dim() > 1 or indices.dtype != torch.int64:
            raise SettingError(
                f"{type(self.sampler).__name__}.advance must give its row numbers as an int64 vector"
            )
        else:
            message = f"{type(self.sampler).__name__} gave a row number outside 0 … rows − 1 of its agent"
            indices = machine().require(
                indices, (indices >= 0) & (indices < self.source.rows(agent)), message
            )
            gradient = self._over_batch(w, agent, indices.reshape(-1), draw)
        return gradient + self.model.l2 * w if self.model.l2 else gradient

    def _batch(self, w: Tensor, agent: Tensor, indices: Tensor, draw: Draw) -> tuple[Tensor, Tensor]:
        if self._cursor:
            return self._cursor.take(agent, w, indices.numel())
        return self.source.batch(agent, indices, draw)  # type: ignore[union-attr]

    def _skip(self, w: Tensor, agent: Tensor, indices: Tensor) -> None:
        self._batch(w, agent, indices, Draw(0))

    def _over_batch(self, w: Tensor, agent: Tensor, indices: Tensor, draw: Draw) -> Tensor:
        batch = self._batch(w, agent, indices, draw)

        def differentiate(_: Tensor) -> Tensor:
            with drawing_from(lambda: draw.at("model", indices[0])):
                return self.model.loss_gradient(w, *batch)

        return branching(differentiate, torch.zeros_like(w))

    def _over_all_rows(self, w: Tensor, agent: Tensor, draw: Draw) -> Tensor:
        rows, chunk = self.source.rows(agent), self._chunk

        def add(size: int, first: Tensor | int, place: Tensor, total: Tensor) -> Tensor:
            return total + size * self._over_batch(w, agent, first + place * size + torch.arange(size), draw)

        total = loop(rows // chunk, partial(add, chunk, 0), torch.zeros_like(w))
        if not self._chunks_fit:
            total = loop(rows % chunk, partial(add, 1, rows - rows % chunk), total)
        return total / rows

    def apply(self, w: Tensor, gradient: Gradient, slot: Tensor | int = 0) -> Tensor:
        def update(stepper: Stepper, x: Tensor) -> Tensor:
            return stepper(x, gradient.value, self.step, self.settings, slot)

        return when(gradient.arrived, partial(self.optimizers.use, slot, update), w)

    def reset(self, slot: Tensor | int) -> None:
        self.optimizers.reset(slot)

    def project(self, w: Tensor) -> Tensor:
        if self.constraint:
            w = w.clone()
            self.constraint.project_([w])
        return w
