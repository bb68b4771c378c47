"""What the processes of a job tell each other.

Before each exchange they all check in. A process that has failed checks in with its error in place of the
exchange, so the others stop with that error and never wait for it.
"""

import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fedsgd.errors import FedSGDError, RankError
from fedsgd.ranks.pulse import LOST, SILENCE, Pulse

# One process may wait for days while another ends its work. It is the pulse that notices a loss.
_PATIENCE = timedelta(days=365)


def _packed(value: Any) -> bytes:
    """Plain pickling fails on tensors of some types."""
    torch.save(value, message := io.BytesIO())
    return message.getvalue()


def _unpacked(message: bytes) -> Any:
    """It comes from the job's own processes, which torch.distributed trusts in any case."""
    return torch.load(io.BytesIO(message), weights_only=False)


class Ranks:
    """A process on its own. All processes of a job must call the same methods in the same order."""

    rank, size = 0, 1
    #: The latest error that all processes know of.
    shared_error: BaseException | None = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def is_halted(self) -> bool:
        """Whether work that this process does on its own should stop, since the job is failing."""
        return False

    def gather[T](self, value: T) -> list[T]:
        """Each process's value."""
        return [value]

    def to_first[T](self, value: T) -> list[T]:
        """The same in the first process. The others get only their own."""
        return [value]

    def of_first[T](self, value: T) -> T:
        return value

    @contextmanager
    def together(self) -> Iterator[None]:
        """An error in here, in any process, is raised in all."""
        yield

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Like `together`, and the loss of a process stops the others within a minute."""
        yield


ALONE = Ranks()


class Apart(Ranks):
    """A process that works on its own for a while, but stops when the job does."""

    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse

    @property
    def is_halted(self) -> bool:
        return self._pulse.is_halted or self._pulse.is_lost

    def halt(self) -> None:
        self._pulse.is_halted = True


@contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads that start inside do not push another off its core when they wake.

    With all cores busy, gloo's would otherwise spin for milliseconds on a lock that the other one holds.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with suppress(OSError):  # A sandbox may forbid it.
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _group_of_all(backend: str, timeout: timedelta | None = None) -> dist.ProcessGroup:
    with _starting_patient_threads():
        group = dist.new_group(backend=backend, timeout=timeout)
    assert isinstance(group, dist.ProcessGroup)  # Only a process that is left out gets none.
    return group


class Group(Ranks):
    """All processes of torch.distributed's default group."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group = _group_of_all("gloo", _PATIENCE)
        self._pulse_group = _group_of_all("gloo", SILENCE)
        self._pulse: Pulse | None = None
        self._is_broken, self._queues = False, 0

    @cached_property
    def _gpu_group(self) -> dist.ProcessGroup:
        return _group_of_all("nccl")

    @contextmanager
    def _talking(self) -> Iterator[None]:
        """After an exchange that was cut short, the processes no longer know where the others are."""
        if self._is_broken or (self._pulse and self._pulse.is_lost):
            self._is_broken = True
            raise RankError(LOST)
        self._is_broken = True
        try:
            yield
        except RuntimeError as error:
            raise RankError(LOST) from error
        self._is_broken = False

    def _check_in(self, purpose: str, error: BaseException | None = None) -> None:
        tag = zlib.crc32(purpose.encode())
        flags, errors = torch.tensor([error is not None, tag, -tag]), list[Any]([None] * self.size)
        with self._talking():
            dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
            has_failed, highest, lowest = flags.tolist()
            if has_failed:
                dist.all_gather_object(errors, error and self._portable(error), self._group)
        if has_failed or highest != -lowest:
            apart = "The processes have parted ways. All must make the same calls, in callbacks too."
            self.shared_error = error or next(filter(None, errors), RankError(apart))
            raise self.shared_error

    def _portable(self, error: BaseException) -> BaseException:
        if (
            isinstance(error, KeyboardInterrupt | SystemExit)
            or type(error).__module__ == FedSGDError.__module__
        ):
            return error
        return RankError(f"Process {self.rank} failed with {error!r:.500}")

    def gather[T](self, value: T) -> list[T]:
        own, messages = _packed(value), list[Any]([None] * self.size)
        self._check_in("gather")
        with self._talking():
            dist.all_gather_object(messages, own, self._group)
        return list(map(_unpacked, messages))

    def to_first[T](self, value: T) -> list[T]:
        own, messages = b"" if self.is_first else _packed(value), list[Any]([None] * self.size)
        self._check_in("to first")
        with self._talking():
            dist.gather_object(own, messages if self.is_first else None, 0, self._group)
        return [value, *map(_unpacked, messages[1:] if self.is_first else ())]

    def of_first[T](self, value: T) -> T:
        messages = [_packed(value) if self.is_first else b""]
        self._check_in("of first")
        with self._talking():
            dist.broadcast_object_list(messages, 0, self._group)
        return value if self.is_first else _unpacked(messages[0])

    def exchange(self, addends: list[Tensor], message: Tensor) -> list[Tensor]:
        """Sum each of the addends over the processes, in place, and give all their equally long messages."""
        self._check_in(f"exchange {[x.shape for x in (*addends, message)]}")
        messages = [torch.empty_like(message) for _ in range(self.size)]
        with self._talking():
            for addend in addends:
                operation = dist.ReduceOp.MAX if addend.dtype == torch.bool else dist.ReduceOp.SUM
                dist.all_reduce(addend, operation, self._gpu_group if addend.is_cuda else self._group)
            if message.numel():
                dist.all_gather(messages, message, self._group)
        return messages

    def share_of(self, count: int) -> Iterator[int]:
        """Each number below `count` goes to one process: whichever is free first."""
        self._queues += 1
        key, store, number = f"queue {self._queues}", self._group.get_group_store(), self.rank
        while number < count:
            yield number
            with self._talking():
                number = self.size + store.add(key, 1) - 1

    def apart(self) -> Apart:
        assert self._pulse, "only inside `watched`"
        return Apart(self._pulse)

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if error is self.shared_error or self._is_broken:
                raise
            self._check_in("", error)
        self._check_in("")

    @contextmanager
    def watched(self) -> Iterator[None]:
        self._check_in("watched")
        self._pulse = Pulse(self._pulse_group)
        try:
            with self.together():
                yield
        finally:
            self._pulse.is_lost |= self._is_broken
            self._pulse.stop()
            self._pulse = None

    def close(self) -> None:
        """Let go of the connections, so that a process which still waits for this one is told."""
        self._is_broken = True
        for name in ("_group", "_pulse_group", "_gpu_group"):
            vars(self).pop(name, None)
