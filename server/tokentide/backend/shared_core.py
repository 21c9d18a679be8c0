"""Keeps threads that take turns with the GIL on one core, while they are busy.

Left alone, each wakes on a core of its own, and Python's objects follow the GIL from cache to
cache. On a 16-core host, that nearly triples the time that postprocessing spends on a chunk.
"""

import contextlib
import os
import threading
import time

import psutil

# No core is ours. The system chooses anew this often, so a busy one is soon left.
_STAY_S = 0.25


class SharedCore:
    """For the thread that calls it, and the others named by their native ids."""

    def __init__(self, others: list[int]) -> None:
        self._others = others
        self._allowed: set[int] | None = None
        """While they share a core, the cores that they go back to."""
        self._until = 0.0

    def update(self, busy: bool) -> None:
        if self._allowed is None:
            if busy:
                self._allowed, self._until = os.sched_getaffinity(0), time.monotonic() + _STAY_S
                self._confine({psutil.Process(threading.get_native_id()).cpu_num()})
        elif time.monotonic() >= self._until:
            self.leave()

    def leave(self) -> None:
        if self._allowed:
            self._confine(self._allowed)
        self._allowed = None

    def _confine(self, cores: set[int]) -> None:
        with contextlib.suppress(OSError):  # A sandbox may forbid it, which only costs speed.
            for thread in (0, *self._others):
                os.sched_setaffinity(thread, cores)
