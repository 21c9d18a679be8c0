"""KV blocks that a context engine holds for a generation engine.

TensorRT-LLM has no call that lets them go: they stay until they are fetched, or until a timeout
that not every backend has. So blocks that nobody wants are fetched all the same, by a throwaway
job on a generation executor of this process.
"""

import threading
import time
import weakref
from typing import Protocol

from msgspec import structs

from tokentide.capabilities import ExecutorInfo, Feature
from tokentide.executors.trtllm.messages import Profile, Ticket
from tokentide.settings import Placement

_BACKSTOP_MARGIN_S = 5.0


class Collector(Protocol):
    @property
    def info(self) -> ExecutorInfo: ...

    def discard(self, ticket: Ticket) -> bool:
        """Fetch the blocks and drop them. False if this executor no longer serves."""


collectors: weakref.WeakSet[Collector] = weakref.WeakSet()


def engine_timeout_s(handoff_timeout_s: float) -> float:
    """The engine's own timeout comes later than ours, so that a fetch never races with it."""
    return handoff_timeout_s + _BACKSTOP_MARGIN_S


def in_role(profile: Profile, placement: Placement) -> Profile:
    """A context executor declares only what can cross the hand-off."""
    if placement.role == "both":
        return profile
    features = profile.info.features | {Feature.HANDOFF}
    if placement.role == "context":
        features -= {Feature.GUIDE}  # The grammar's state stays behind.
        if not profile.logprobs_cross_handoff:
            features -= {Feature.LOGPROBS, Feature.TOP_LOGPROBS}
    return structs.replace(profile, info=structs.replace(profile.info, features=features))


class HeldBlocks:
    """The `state` of a `Handoff`. It can be taken once."""

    def __init__(self, ticket: Ticket, kv_layout: str, timeout_s: float) -> None:
        self.kv_layout = kv_layout
        self.expires_at = time.monotonic() + timeout_s
        self._ticket: Ticket | None = ticket
        self._lock = threading.Lock()

    @property
    def taken(self) -> bool:
        return self._ticket is None

    def take(self) -> Ticket | None:
        with self._lock:
            ticket, self._ticket = self._ticket, None
        return ticket

    def release(self) -> None:
        if ticket := self.take():
            for collector in list(collectors):
                if collector.info.kv_layout == self.kv_layout and collector.discard(ticket):
                    break
