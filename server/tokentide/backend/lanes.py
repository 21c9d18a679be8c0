"""Lets postprocessing work on several calls at once, and keeps each call's chunks in order.

Receiving a chunk and sending its text are each a wait for Triton. In one thread the two add up;
overlapped, over twice as many chunks get through. More than four lanes add nothing.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from queue import SimpleQueue

from tokentide.backend.shared_core import SharedCore

_LANES = 4
# In batches. A full lane stops the intake, and so the progress reports, and so the sender.
_DEPTH = 4

Work = Callable[[], None]


class Lanes:
    """One thread calls `run`. Work must not raise."""

    def __init__(self) -> None:
        self._lanes = [_Lane() for _ in range(_LANES)]
        self._core = SharedCore([lane.thread_id for lane in self._lanes])

    def run(self, keyed_work: Iterable[tuple[int, Work]], more_follow: bool) -> None:
        """Work with the same key runs in order. Lone work is spared the change of threads."""
        self._core.update(busy=more_follow)
        batches: dict[_Lane, list[Work]] = defaultdict(list)
        for key, work in keyed_work:
            batches[self._lanes[key % _LANES]].append(work)
        for lane, batch in batches.items():
            if more_follow or len(batches) > 1 or not lane.is_idle:
                lane.put(batch)
            else:
                _do(batch)

    def close(self) -> None:
        """Finishes what is queued."""
        self._core.leave()
        for lane in self._lanes:
            lane.close()


class _Lane:
    """Takes work in batches, since each hand-over may wake a thread, and pass it the GIL."""

    def __init__(self) -> None:
        self._batches: SimpleQueue[list[Work]] = SimpleQueue()
        self._free_places: SimpleQueue[None] = SimpleQueue()
        for _ in range(_DEPTH):
            self._free_places.put(None)
        self._thread = threading.Thread(target=self._serve, name="lane", daemon=True)
        self._thread.start()
        self.thread_id = self._thread.native_id or 0

    @property
    def is_idle(self) -> bool:
        return self._free_places.qsize() == _DEPTH

    def put(self, batch: list[Work]) -> None:
        self._free_places.get()
        self._batches.put(batch)

    def close(self) -> None:
        self._batches.put([])
        self._thread.join()

    def _serve(self) -> None:
        while batch := self._batches.get():
            _do(batch)
            self._free_places.put(None)


def _do(batch: list[Work]) -> None:
    for work in batch:
        work()
    batch.clear()  # It holds Triton's objects, which must not outlive their model.
