"""Lets postprocessing work on several calls at once, and keeps each call's chunks in order.

Receiving a chunk and sending its text are each a wait for Triton. In one thread the two add up;
overlapped, over twice as many chunks get through. More than four lanes add nothing.
"""

import queue
import threading
from collections.abc import Callable

_LANES = 4
# A full lane stops the intake, and so the progress reports, and so the sender.
_DEPTH = 8

Work = Callable[[], None]


class Lanes:
    """One thread calls `run`. Work must not raise."""

    def __init__(self) -> None:
        self._queues: list[queue.Queue[Work | None]] = [queue.Queue(_DEPTH) for _ in range(_LANES)]
        self._threads = [
            threading.Thread(target=_serve, args=(lane,), name="lane", daemon=True)
            for lane in self._queues
        ]
        for thread in self._threads:
            thread.start()

    def run(self, key: int, work: Work, more_follow: bool) -> None:
        """Work with the same key runs in order. Lone work is spared the change of threads."""
        lane = self._queues[key % _LANES]
        if more_follow or lane.unfinished_tasks:
            lane.put(work)
        else:
            work()

    def close(self) -> None:
        """Finishes what is queued."""
        for lane in self._queues:
            lane.put(None)
        for thread in self._threads:
            thread.join()


def _serve(lane: "queue.Queue[Work | None]") -> None:
    while work := lane.get():
        work()
        del work  # It holds Triton's objects, which must not outlive their model.
        lane.task_done()
