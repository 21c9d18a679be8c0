"""The chunks on their way to postprocessing: how many, whose, and whether a report is late.

Chunks are numbered, and reach postprocessing in that order. It reports how far it has come, and
any numbers that it never saw. From release 26.10, Triton drops the chunks of a cancelled request,
so a skipped chunk means that its client has left. Silence alone never does.
"""

import secrets
from collections import deque

from tokentide.backend.wire.messages import ChunkMessage

_WINDOW_CHUNKS = 48
_CHUNKS_PER_REPORT = 16
# A frame takes postprocessing time for each chunk in it, so those are bounded too.
_WINDOW_FRAMED = 2048
_FRAMED_PER_REPORT = 512
# When chunks are few, reports are asked for by time, so that a dropped one is soon missed.
_REPORT_INTERVAL_S = 0.05
_MARKER_AFTER_S = 0.1
# If reports are lost, only time reopens the window.
_REPORT_TIMEOUT_S = 0.5
_MOST_REMEMBERED = 4096


class Window:
    """Not thread-safe."""

    def __init__(self) -> None:
        # A random start, so that no chunk from a client or an earlier process can pass for ours.
        self._origin = self._serial = self._reported = self._asked = secrets.randbits(62)
        self._reported_at = self._asked_at = 0.0
        self._awaited_since: float | None = None
        self._unreported: deque[tuple[int, int]] = deque(maxlen=_MOST_REMEMBERED)
        """Each chunk's serial, and its call's key."""
        self._frames: deque[tuple[int, int]] = deque()
        """Each unreported frame's serial, and how many chunks it holds."""
        self._framed = self._framed_unasked = 0
        self._riders: deque[ChunkMessage] = deque()
        """Unreported riders. Every chunk repeats them, since Triton may drop the one before."""

    @property
    def full(self) -> bool:
        return self._serial - self._reported >= _WINDOW_CHUNKS or self._framed >= _WINDOW_FRAMED

    @property
    def has_backlog(self) -> bool:
        return self._serial - self._reported > _CHUNKS_PER_REPORT

    @property
    def takes_riders(self) -> bool:
        """If reports are lost, the riders that every chunk repeats must not pile up."""
        return len(self._riders) < _WINDOW_CHUNKS

    @property
    def reopens_at(self) -> float:
        return self._reported_at + _REPORT_TIMEOUT_S

    def has_room(self, now: float) -> bool:
        if self.full and now >= self.reopens_at:
            self._reported = max(self._reported, self._serial - _CHUNKS_PER_REPORT)
            self._reported_at = now
            self._forget_frames(self._serial)
        return not self.full

    def enter(self, chunk: ChunkMessage, now: float) -> None:
        self._number(chunk, now)
        if self._riders:
            chunk.riders = list(self._riders)
            self._awaited_since = self._awaited_since or now

    def enter_rider(self, rider: ChunkMessage, now: float) -> None:
        """It leaves with the next chunk that enters."""
        self._number(rider, now)
        self._riders.append(rider)

    def _number(self, chunk: ChunkMessage, now: float) -> None:
        """Number the chunk. Chunks must be sent one at a time, in this order."""
        if self._serial - self._reported < _CHUNKS_PER_REPORT:
            self._reported_at = now  # Few are unreported, so no report is late.
        chunk.serial = self._serial = self._serial + 1
        self._unreported.append((chunk.serial, chunk.key))
        if chunk.frame:
            count = len(chunk.frame.chunks)
            self._frames.append((chunk.serial, count))
            self._framed += count
            self._framed_unasked += count
        if (
            chunk.serial - self._asked >= _CHUNKS_PER_REPORT
            or self._framed_unasked >= _FRAMED_PER_REPORT
            or now - self._asked_at >= _REPORT_INTERVAL_S
        ):
            chunk.report, self._framed_unasked = True, 0
            self._asked, self._asked_at = chunk.serial, now
            self._awaited_since = self._awaited_since or now

    def progress(self, serial: int, now: float) -> None:
        if not self._origin < serial <= self._serial:
            return
        self._reported, self._reported_at = max(self._reported, serial), now
        while self._riders and self._riders[0].serial <= serial:
            self._riders.popleft()
        self._awaited_since = now if serial < self._asked or self._riders else None
        while self._unreported and self._unreported[0][0] <= serial:
            self._unreported.popleft()
        self._forget_frames(serial)

    def keys_of(self, first: int, last: int) -> set[int]:
        """The calls that these chunks belong to."""
        if not self._origin < first <= last <= self._serial:
            return set()
        return {key for serial, key in self._unreported if first <= serial <= last}

    def marker_is_due(self, now: float) -> bool:
        since = self._awaited_since
        return since is not None and now - since >= _MARKER_AFTER_S

    def marker(self, sending: bool) -> ChunkMessage:
        """Follows the chunks that have left, and so shows a drop when no other chunk does."""
        self._awaited_since = None
        serial, riders = self._serial - sending, list(self._riders)
        return ChunkMessage(serial=serial, report=True, is_marker=True, riders=riders)

    def _forget_frames(self, serial: int) -> None:
        while self._frames and self._frames[0][0] <= serial:
            self._framed -= self._frames.popleft()[1]
