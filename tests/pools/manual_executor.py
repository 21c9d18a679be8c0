"""An executor that answers only when the test says so, which makes every race repeatable."""

import itertools

from msgspec.structs import replace

from tokentide.capabilities import ExecutorInfo, Feature
from tokentide.errors import UnavailableError
from tokentide.executors.response_queue import ResponseQueue
from tokentide.request import Handoff
from tokentide.results import Health, Response, Stats

INFO = ExecutorInfo(
    name="manual executor",
    vocab_size=1000,
    max_seq_len=512,
    max_prompt_len=511,
    max_beam_width=4,
    features=frozenset(Feature),
    kv_layout="layout A",
)
FIRST_TOKEN = 7


class ManualExecutor:
    """Every instance counts its ids from 1, so those of different executors collide."""

    def __init__(self, **info):
        self.info = replace(INFO, **info)
        self.open = {}
        self.held = set()
        self.cancelled = set()
        self.capacity = None
        self.error = None
        self.state = Health("ready")
        self.latest_stats = Stats()
        self._ids = itertools.count(1)
        self._responses = ResponseQueue()

    def submit(self, request):
        self.info.check(request)
        if not self.state.ready:
            raise UnavailableError(self.state.cause)
        if self.error and len(self.open) >= (self.capacity or 0):
            raise self.error
        request_id = next(self._ids)
        self.open[request_id] = request
        return request_id

    def prefill(self, request_id=None, **fields):
        """Answer with a hand-off, even after a cancel: that may have come a moment too late."""
        request_id = request_id or next(iter(self.open))
        if request_id not in self.cancelled:
            self.held.add(request_id)
        handoff = Handoff(FIRST_TOKEN, (id(self), request_id))
        self.answer(request_id, [FIRST_TOKEN], final=True, handoff=handoff, **fields)

    def answer(self, request_id, token_ids=(), **fields):
        fields.setdefault("final", bool(fields.get("finish_reason") or fields.get("error")))
        if fields["final"]:
            del self.open[request_id]
        self._responses.put([Response(request_id, list(token_ids), **fields)])

    def num_responses_ready(self):
        return len(self._responses)

    def await_responses(self, timeout_s=None):
        return self._responses.take(timeout_s)

    def cancel(self, request_id):
        self.cancelled.add(request_id)
        self.held.discard(request_id)

    def stats(self):
        return self.latest_stats

    def health(self):
        return self.state

    def shutdown(self):
        self.state = Health("dead", "it was shut down")
        for request_id in list(self.open):
            self.answer(request_id, error=UnavailableError("shut down"))
        self._responses.close()


def collect(await_responses, count):
    """Exactly the next `count` responses."""
    responses = []
    while len(responses) < count:
        more = await_responses(60)
        assert more, f"got {len(responses)} of {count} responses"
        responses += more
    assert len(responses) == count
    return responses
