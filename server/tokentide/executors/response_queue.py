"""The queue behind `await_responses`."""

import threading
from collections.abc import Iterable

from tokentide.results import Response


class ResponseQueue:
    """Filled by an executor's own thread, emptied all at once by its caller."""

    def __init__(self) -> None:
        self._responses: list[Response] = []
        self._changed = threading.Condition()
        self._closed = False

    def __len__(self) -> int:
        return len(self._responses)

    def put(self, responses: Iterable[Response]) -> None:
        with self._changed:
            self._responses.extend(responses)
            if self._responses:
                self._changed.notify_all()

    def take(self, timeout_s: float | None) -> list[Response]:
        with self._changed:
            self._changed.wait_for(lambda: self._responses or self._closed, timeout_s)
            responses, self._responses = self._responses, []
        return responses

    def close(self) -> None:
        """Wake every waiter, now and from now on. What is queued can still be taken."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
