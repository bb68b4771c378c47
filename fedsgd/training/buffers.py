"""Where a run keeps the buffers that the model's `forward` changes, such as BatchNorm's statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from fedsgd.engines import Table, each
from fedsgd.engines.primitives import carrying
from fedsgd.errors import SettingError
from fedsgd.training.setup import Setup


class Buffers:
    """For a model that changes none. Its own tensors are then constants of the step."""

    def __init__(self, start: list[Tensor], weights: Tensor) -> None:
        self.start, self._weights = start, weights

    def begin(self) -> None:
        """Give the run the model's first buffers."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The other methods are called inside this."""
        yield

    def read(self, agent: Tensor) -> list[Tensor]:
        """Those that the agent's next batch meets."""
        return []

    def write(self, agent: Tensor, values: list[Tensor]) -> None:
        pass

    def stacked(self) -> list[Tensor]:
        """Each buffer with a row for each model."""
        return []

    def hand_over(self) -> Any:
        """Undo what the agents have done to one model's buffers since `in_use`, and give it."""

    def take_over(self, handed: Any) -> None:
        """Do it again. In the turns of an `each`, that merges the work of several processes."""


class _OfEachAgent(Buffers):
    """With one model for each agent, its buffers stay with it."""

    def __init__(self, start: list[Tensor], weights: Tensor) -> None:
        super().__init__(start, weights)
        self._table = Table("buffers", len(weights))

    def begin(self) -> None:
        each(self._table.rows, lambda agent: self._table.write(agent, self.start))

    def read(self, agent: Tensor) -> list[Tensor]:
        return self._table.read(agent)

    def write(self, agent: Tensor, values: list[Tensor]) -> None:
        self._table.write(agent, values)

    def stacked(self) -> list[Tensor]:
        return each(self._table.rows, self._table.read)


class _OfOneModel(Buffers):
    """They go along with the work: on from one agent to the next, and merged after agents work side by side.

    That follows from how the cooperation calls `loop` and `each`, so it need not know of them.
    """

    def __init__(self, start: list[Tensor], weights: Tensor) -> None:
        super().__init__(start, weights)
        self._table = Table("buffers", 1)

    def begin(self) -> None:
        self._table.write(0, self.start)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with carrying(self._table.read(0)) as self._ambient:
            yield
            self._table.write(0, self._ambient.values)

    def read(self, agent: Tensor) -> list[Tensor]:
        return self._ambient.values

    def write(self, agent: Tensor, values: list[Tensor]) -> None:
        self._ambient.set(values, self._weights[agent])

    def stacked(self) -> list[Tensor]:
        return [value[None] for value in self._ambient.values]

    def hand_over(self) -> Any:
        handed = self._ambient.values, self._ambient.weight
        self._ambient.set(self._table.read(0), 0 * self._ambient.weight)
        return handed

    def take_over(self, handed: Any) -> None:
        self._ambient.set(*handed)


def buffers_for(setup: Setup) -> Buffers:
    problem, cooperation = setup.problem, setup.recipe.cooperation
    if not problem.habits.changes_buffers:
        return Buffers([], problem.weights)
    if setup.recipe.privacy:
        raise SettingError(
            f"{type(problem.model.module).__name__} changes its buffers in `forward`, as BatchNorm does, and "
            "they would reveal the data without any noise. With privacy, use LayerNorm or GroupNorm."
        )
    start = [buffer.clone() for buffer in problem.model.buffers()]
    if cooperation.stacked:
        problem.notes.append("Each agent keeps its own buffers, and the output has their mean.")
        return _OfEachAgent(start, problem.weights)
    if effects := cooperation.link.effects - {"channel.drop"}:
        problem.notes.append(
            f"The {min(effects)} acts on the weights only; buffers are averaged as they are."
        )
    return _OfOneModel(start, problem.weights)


def mean_of(stacked: list[Tensor]) -> list[Tensor]:
    """Over the rows. Whole numbers have no mean, and take their maximum."""
    return [
        rows.double().mean(0).to(rows.dtype) if rows.is_floating_point() else rows.amax(0) for rows in stacked
    ]
