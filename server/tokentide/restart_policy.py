"""When to start a failed part again, and when to give up."""

import time

_FIRST_DELAY_S = 0.5
_LONGEST_DELAY_S = 30.0
_STABLE_AFTER_S = 600.0


class RestartPolicy:
    """Counts failures in a row. Ten minutes of service wipe the slate clean."""

    def __init__(self, max_restarts: int) -> None:
        self._max_restarts = max_restarts
        self._serving_since: float | None = None
        self._delay_s = 0.0
        self._failures = 0

    def started(self) -> None:
        self._serving_since = time.monotonic()

    def failed(self) -> float | None:
        """Seconds to wait before the next start, or None to give up."""
        since, self._serving_since = self._serving_since, None
        if since is not None and time.monotonic() - since >= _STABLE_AFTER_S:
            self._failures, self._delay_s = 0, 0.0
        self._failures += 1
        self._delay_s = min(2 * self._delay_s or _FIRST_DELAY_S, _LONGEST_DELAY_S)
        return self._delay_s if self._failures <= self._max_restarts else None

    def last_words(self, cause: str) -> str:
        """The message for giving up."""
        if self._failures == 1:
            return f"{cause}; not restarted, since max_restarts is 0"
        return f"gave up after {self._failures} failures in a row; the last: {cause}"
