"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple


class StopMatch(NamedTuple):
    stop: str
    chars_after: int
    """How much of the text so far follows the stop string."""


class StopMatcher:
    """Finds the stop string that ends first, or the longest of those, however the text is cut."""

    __slots__ = ("_first_chars", "_held", "_stops")

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(stops)
        self._first_chars = {stop[0] for stop in self._stops}
        self._held = ""

    @property
    def held_chars(self) -> int:
        """The length of the longest tail of the text that may still become a stop string."""
        return len(self._held)

    def add(self, text: str) -> StopMatch | None:
        if not self._held and self._first_chars.isdisjoint(text):
            return None
        window = self._held + text
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := window.find(stop, max(len(self._held) - len(stop) + 1, 0))) >= 0
        ]
        if matches:
            end, _, stop = min(matches)
            return StopMatch(stop, len(window) - end)
        while window and not self._begins_a_stop(window):
            window = window[1:]
        self._held = window
        return None

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
