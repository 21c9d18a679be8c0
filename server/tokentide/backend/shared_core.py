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
# A sandbox may hide the core or forbid the move, which only costs speed.
_UNLESS_FORBIDDEN = contextlib.suppress(OSError, psutil.Error)


class SharedCore:
    """For the thread that calls it, and the others named by their native ids."""

    def __init__(self, others: list[int]) -> None:
        self._others = others
        self._allowed: set[int] | None = None
        """While they share a core, the cores that they go back to."""
        self._until = 0.0

    def update(self, busy: bool) -> None:
        if self._allowed:
            if time.monotonic() >= self._until:
                self.leave()
        elif busy:
            with _UNLESS_FORBIDDEN:
                self._allowed, self._until = os.sched_getaffinity(0), time.monotonic() + _STAY_S
                self._confine({psutil.Process(threading.get_native_id()).cpu_num()})

    def leave(self) -> None:
        allowed, self._allowed = self._allowed, None
        if allowed:
            with _UNLESS_FORBIDDEN:
                self._confine(allowed)

    def _confine(self, cores: set[int]) -> None:
        for thread in (0, *self._others):
            os.sched_setaffinity(thread, cores)
