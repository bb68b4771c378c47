"""Notices that a process has gone, also while the others are busy, or when its machine just falls silent."""

import os
import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist

LOST = "Another process of the job has ended, or cannot be reached."
SILENCE = timedelta(seconds=40)
_BEAT_SECONDS, _GRACE_SECONDS = 0.5, 15


class Pulse:
    """A thread in each process, which meets the others twice a second until all have called `stop`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self._is_done = group, threading.Event()
        #: Once set in one process, these are soon set in all.
        self.is_lost = self.is_halted = False
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def _beat(self) -> None:
        while True:
            flags = torch.tensor([not self._is_done.wait(_BEAT_SECONDS), self.is_lost, self.is_halted]).int()
            try:
                dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
            except RuntimeError:
                flags[1] = True
            is_busy, is_lost, is_halted = flags.tolist()
            if is_halted:
                self.is_halted = True
            if is_lost:
                return self._give_up()
            if not is_busy:
                return

    def _give_up(self) -> None:
        self.is_lost = True
        if not self._is_done.wait(_GRACE_SECONDS):  # Nothing wakes a thread that waits for a silent machine.
            print(f"error: {LOST}", file=sys.stderr, flush=True)
            os._exit(1)

    def stop(self) -> None:
        self._is_done.set()
        self._thread.join()
