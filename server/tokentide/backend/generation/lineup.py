"""Decides which call sends next, and what its chunk holds.

Triton carries far fewer responses a second than a GPU makes tokens. So only a few chunks are let
into the ensemble at a time, and each stream's tokens gather in its outbox until its turn comes.
A channel's streams take their turn together, as one frame. Other streams' chunks may ride in one
another's, which spares Triton a step of the ensemble for each.
"""

import os
import time
from collections import deque
from collections.abc import Callable

from tokentide.backend.generation.calls import Call, Outbox
from tokentide.backend.generation.channels import Channel, Channels
from tokentide.backend.generation.checks import Checks
from tokentide.backend.generation.window import Window
from tokentide.backend.wire.messages import ChunkMessage, Ending, Frame, Joined, Seat

# Triton may keep 4 KB for each response until its request ends, and keeps all that a client has not
# read. So a long reply's chunks come further apart: 50 ms after 2,000 of them, 100 ms after 4,000.
_UNSPACED_CHUNKS = 2000
_SPACING_PER_CHUNK_S = 25e-6
_ROUTINE, _URGENT = 1, 2
# After so many turns of answers and urgent chunks, a running stream has one.
_MOST_TURNS_AHEAD = 2
_MOST_FRAME_CHUNKS = 512
# Postprocessing's lanes would let larger frames queue up unseen by the window.
_MOST_LANE_CHUNKS = 32
# With so many streams in line, postprocessing is asked to keep a way open to each, for its riders.
_CROWD = 16
_MOST_RIDERS = 15
# A rider cannot find out that its client has left.
_MOST_RIDES_IN_A_ROW = 11

Turn = tuple[Call, ChunkMessage]


class Lineup:
    """Not thread-safe. Hold the sender's lock, and notify it after adding anything."""

    def __init__(self, on_closed: Callable[[Call], None]) -> None:
        """`on_closed` runs just before a call's final response leaves."""
        self.sent_chunks = self.sent_tokens = 0
        self.checks = Checks()
        self.channels = Channels()
        self.window = Window()
        self._on_closed = on_closed
        self._pid = os.getpid()
        self._answers: deque[Call] = deque()
        self._urgent: deque[Outbox | Channel | Call] = deque()
        self._routine: deque[Outbox | Channel] = deque()
        self._turns_ahead = 0

    @property
    def waiting(self) -> int:
        return len(self._answers) + len(self._urgent) + len(self._routine)

    def watch(self, call: Call) -> None:
        self.checks.watch(call)

    def seat(self, call: Call, seat: Seat, request_key: int) -> None:
        """Instead of `watch`: the call's chunks go by a channel, not by its own request."""
        request = Call(request_key, call.request_id, call.reply, direct=False)
        channel = self.channels.join(call, seat, request)
        if channel.carrier is request:
            self.watch(request)
        else:
            self.end(request, Joined(channel_id=channel.id))

    def renew(self, seat: Seat, carrier: Call) -> None:
        """Triton frees what it keeps of each response only when their request ends."""
        if earlier := self.channels.renew(seat, carrier):
            self.watch(carrier)
        self.end(earlier or carrier, Joined(channel_id=seat.stream_id))

    def offer(self, outbox: Outbox) -> None:
        """First and last chunks go ahead: clients wait for those, and the rest only grow."""
        self._queue(outbox, urgent=not (outbox.chunks and outbox.unfinished))

    def end(self, call: Call, ending: Ending) -> None:
        """Send this as the final response, after the tokens that wait."""
        if call.closed or call.ending:
            return
        call.ending = ending
        if not call.generations:
            self._answers.append(call)
            return
        for generation in call.generations:
            for outbox in generation.outboxes:
                if outbox.priority or outbox.streams:
                    self._queue(outbox, urgent=True)
        if channel := self.channels.of(call):
            channel.waiting.append(call)
            self._line_up(channel, _URGENT)
        else:
            self._urgent.append(call)

    def take_turn(self, now: float, hurry: bool = False) -> Turn | None:
        """What to send now. Turns must be sent one at a time. `hurry` overrules the window."""
        turn = self._next(now) if hurry or self.window.has_room(now) else self._next_answer()
        if turn:
            self._book(*turn, now)
        return turn

    def idle_s(self, now: float) -> float | None:
        """How long until `take_turn` may have one, if nothing is added."""
        return self.window.reopens_at - now if self.window.full else self.checks.idle_s(now)

    def _queue(self, outbox: Outbox, urgent: bool) -> None:
        channel = self.channels.of(outbox.call)
        if channel and not outbox.priority:
            outbox.priority = _ROUTINE
            channel.waiting.append(outbox)
        item = channel or outbox
        if urgent:
            self._line_up(item, _URGENT)
        elif not item.priority and (
            item.chunks < _UNSPACED_CHUNKS
            or time.monotonic() - item.sent_at >= item.chunks * _SPACING_PER_CHUNK_S
        ):
            # One turn serves all of a channel's streams, so it need not wait behind single ones.
            self._line_up(item, _URGENT if channel and len(channel.calls) > 1 else _ROUTINE)

    def _line_up(self, item: Outbox | Channel, priority: int) -> None:
        if item.priority < priority:
            item.priority = priority
            (self._urgent if priority == _URGENT else self._routine).append(item)

    def _next(self, now: float) -> Turn | None:
        if self._turns_ahead < _MOST_TURNS_AHEAD and (turn := self._next_ahead(now)):
            self._turns_ahead += 1
        else:
            self._turns_ahead = 0
            turn = self._next_routine(now) or self._next_ahead(now)
        if turn and self._share_ride(*turn, now):
            self._turns_ahead = 0
        return turn

    def _next_answer(self) -> Turn | None:
        if not self._answers:
            return None
        call = self._answers.popleft()
        return call, ChunkMessage(ending=call.ending)

    def _next_ahead(self, now: float) -> Turn | None:
        # Answers have the first of the turns ahead, and others only if nothing urgent waits.
        if not self._turns_ahead and (turn := self._next_answer()):
            return turn
        while self._urgent:
            item = self._urgent.popleft()
            if isinstance(item, Call):
                return item, ChunkMessage(ending=item.ending)
            if turn := self._turn_of(item, now):
                return turn
        if silent := self.checks.silent_call(now):
            return silent, ChunkMessage()
        return self._next_answer()

    def _next_routine(self, now: float) -> Turn | None:
        while self._routine:
            item = self._routine.popleft()
            if item.priority == _ROUTINE and (turn := self._turn_of(item, now)):
                return turn
        return None

    def _share_ride(self, call: Call, chunk: ChunkMessage, now: float) -> int:
        """Let its own call ride from now on, and the next in line ride in it. Says how many do."""
        if call.direct or not chunk.parts:
            return 0
        if not call.kept_open and call.flowing and self.waiting >= _CROWD:
            call.kept_open = chunk.keep_open = True
        call.rides_left = _MOST_RIDES_IN_A_ROW if call.kept_open else 0
        # Riders fill the window, so while first or last chunks wait, each brings only one.
        most = (1 if self._urgent else _MOST_RIDERS) if self.window.takes_riders else 0
        line, count = self._routine, 0
        while line and count < most:
            outbox = line[0]
            if not (isinstance(outbox, Outbox) and outbox.call.rides_left):
                break
            if outbox.call is call and chunk.keep_open:  # Riders are handled before their chunk.
                break
            line.popleft()
            if outbox.priority == _ROUTINE and (rider := self._take(outbox, now)):
                outbox.call.rides_left -= 1
                rider.key, rider.keep_open = outbox.call.key, True
                self.window.enter_rider(rider, now)
                count += 1
        return count

    def _turn_of(self, item: Outbox | Channel, now: float) -> Turn | None:
        if isinstance(item, Outbox):
            chunk = self._take(item, now)
            return (item.call, chunk) if chunk else None
        chunks, carrier = self._take_frame(item, now), item.carrier
        if not chunks or carrier.ending:  # A carrier that failed takes nothing more.
            return None
        frame = Frame(item.id, item.frames, chunks)
        item.frames += 1
        item.chunks += 1
        item.sent_at, carrier.flowing = now, True
        return carrier, ChunkMessage(frame=frame)

    def _take_frame(self, channel: Channel, now: float) -> list[ChunkMessage]:
        chunks: list[ChunkMessage] = []
        while channel.waiting and len(chunks) < _MOST_FRAME_CHUNKS:
            item = channel.waiting.popleft()
            chunk: ChunkMessage | None
            if isinstance(item, Call):
                call, chunk = item, ChunkMessage(ending=item.ending)
            else:
                call, chunk = item.call, self._take(item, now)
            if chunk:
                chunk.stream_id, chunk.key = call.stream_id, call.key
                chunks.append(chunk)
                if self._close_if_last(call, chunk):
                    chunk.is_last = True
                    self.channels.leave(call)
        channel.priority = 0
        if channel.waiting:
            self._line_up(channel, _URGENT)
        return chunks

    def _take(self, outbox: Outbox, now: float) -> ChunkMessage | None:
        outbox.priority = 0
        call = outbox.call
        chunk = None if call.closed or outbox.done else outbox.take()
        if chunk:
            outbox.sent_at = now
            call.open_outboxes -= outbox.done
            call.flowing = not outbox.done
            self.sent_chunks += 1
            for part in chunk.parts:
                self.sent_tokens += len(part.token_ids)
        return chunk

    def _close_if_last(self, call: Call, chunk: ChunkMessage) -> bool:
        if chunk.ending or not (call.open_outboxes or call.ending):
            call.closed = True
            self._on_closed(call)
        return call.closed

    def _book(self, call: Call, chunk: ChunkMessage, now: float) -> None:
        if not self._close_if_last(call, chunk):
            chunk.check_cancel = self.checks.take_if_due(call, now)
        call.begun = True
        if call.direct:
            return
        chunk.source_pid, chunk.key = self._pid, call.key
        if not chunk.frame or len(chunk.frame.chunks) <= _MOST_LANE_CHUNKS:
            chunk.more_follow = bool(self.waiting) or self.window.has_backlog
        if call.closed and call.kept_open:
            self.window.enter_rider(ChunkMessage(key=call.key), now)  # It ends that step.
        self.window.enter(chunk, now)
