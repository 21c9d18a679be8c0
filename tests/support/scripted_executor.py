"""An executor with no model, which writes what its script says at a steady pace.

It stands in for an engine where a test needs a certain reply, and where the serving path is
measured alone. By default, a reply repeats its prompt without end.
"""

import itertools
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tokentide.backend.repository.files import write_repository
from tokentide.capabilities import ExecutorInfo, Feature
from tokentide.errors import EngineError, UnavailableError
from tokentide.executors.response_queue import ResponseQueue
from tokentide.request import Request
from tokentide.results import Health, RequestMetrics, Response, Stats

# The engine fails a request when the reply reaches this token.
FAILING_ID = 3
BLOCKS = 10_000
_TOKENS_PER_BLOCK = 16
_STEP_PROMPT_TOKENS = 8192
_FEATURES = frozenset(
    {Feature.SEED, Feature.MIN_TOKENS, Feature.SEQUENCES, Feature.LOGPROBS, Feature.TOP_LOGPROBS}
    | {Feature.TENANT, Feature.CACHE_SALT, Feature.PRIORITY}
)


@dataclass
class _Running:
    request: Request
    limit: int
    arrival_ns: int
    first_step_ns: int = 0
    made: int = 0


class ScriptedExecutor:
    """Runs the first `batch_size` requests, a token each step; each holds one KV block.

    With `prompt_tokens_per_s`, a step takes only so many new prompts, and lasts longer for them.
    """

    def __init__(
        self,
        steps_per_s=500,
        batch_size=BLOCKS,
        max_seq_len=1 << 17,
        vocab_size=1 << 18,
        prompt_tokens_per_s=None,
    ):
        self.info = ExecutorInfo(
            name="scripted executor",
            vocab_size=vocab_size,
            max_seq_len=max_seq_len,
            max_prompt_len=max_seq_len - 1,
            features=_FEATURES,
        )
        self.submitted = []
        """The latest requests, for tests in the same process."""
        self.stepping = threading.Event()
        self.stepping.set()
        self.state = Health("ready")
        self._step_s = 1 / steps_per_s
        self._batch_size = batch_size
        self._prompt_tokens_per_s = prompt_tokens_per_s
        self._ids = itertools.count(1)
        self._open = {}
        self._responses = ResponseQueue()
        self._changed = threading.Condition()
        self._iteration = self._prefilled_tokens = self._missed_blocks = 0
        threading.Thread(target=self._run, daemon=True).start()

    def submit(self, request):
        self.info.check(request)
        with self._changed:
            if not self.state.ready:
                raise UnavailableError(f"the engine is {self.state.state}: {self.state.cause}")
            request_id = next(self._ids)
            limit = self.info.token_limit(request)
            self._open[request_id] = _Running(request, limit, time.monotonic_ns())
            self.submitted[:] = [*self.submitted[-7:], request]
            self._changed.notify()
        return request_id

    def num_responses_ready(self):
        return len(self._responses)

    def await_responses(self, timeout_s=None):
        return self._responses.take(timeout_s)

    def cancel(self, request_id):
        with self._changed:
            if running := self._open.pop(request_id, None):
                self._responses.put(self._respond(request_id, running, [], "cancelled"))

    def stats(self):
        scheduled = min(len(self._open), self._batch_size)
        return Stats(
            iteration=self._iteration,
            active_requests=len(self._open),
            scheduled_requests=scheduled,
            max_kv_blocks=BLOCKS,
            free_kv_blocks=BLOCKS - scheduled,
            prefilled_tokens=self._prefilled_tokens,
            missed_kv_blocks=self._missed_blocks,
        )

    def health(self):
        return self.state

    def shutdown(self):
        with self._changed:
            self.state = Health("dead", "it was shut down")
            error = UnavailableError("the engine shut down")
            self._responses.put([Response(i, [], final=True, error=error) for i in self._open])
            self._open.clear()
            self._changed.notify()
        self.stepping.set()
        self._responses.close()

    def _run(self):
        due = 0.0
        while self.state.state != "dead":
            with self._changed:
                if not self._open:
                    self._changed.wait_for(lambda: self._open or self.state.state == "dead")
                    due = time.monotonic()
            self.stepping.wait()
            size = self._batch_size
            if self._prompt_tokens_per_s:
                size, prefill_s = self._take_prompts()
                time.sleep(prefill_s)
                due += prefill_s
            with self._changed:
                self._step(size)
            # A late step is made up for, but not a pause.
            due = max(due + self._step_s, time.monotonic() - 4 * self._step_s)
            if self._open:  # An idle engine starts a request at once.
                time.sleep(max(due - time.monotonic(), 0))

    def _take_prompts(self):
        """How many requests the next step runs, and how long their new prompts take."""
        size = tokens = 0
        with self._changed:
            for running in itertools.islice(self._open.values(), self._batch_size):
                if tokens >= _STEP_PROMPT_TOKENS:
                    break
                size += 1
                tokens += 0 if running.made else len(running.request.prompt_ids)
        return size, tokens / self._prompt_tokens_per_s

    def _step(self, size):
        responses = []
        for request_id, running in list(itertools.islice(self._open.items(), size)):
            prompt = running.request.prompt_ids
            if not running.made:
                running.first_step_ns = time.monotonic_ns()
                self._prefilled_tokens += len(prompt)
                # It has no cache, so every block that an engine could reuse is a miss.
                self._missed_blocks += (len(prompt) - 1) // _TOKENS_PER_BLOCK
            token = prompt[running.made % len(prompt)]
            running.made += 1
            if token == FAILING_ID:
                error = EngineError("the script says to fail")
                responses.append(Response(request_id, [], final=True, error=error))
            elif token in running.request.end_ids:
                responses += self._respond(request_id, running, [], "stop", end_id=token)
            else:
                reason = "length" if running.made == running.limit else None
                responses += self._respond(request_id, running, [token], reason)
            if responses[-1].final:
                del self._open[request_id]
        self._iteration += 1
        self._responses.put(responses)

    def _respond(self, request_id, running, ids, reason, end_id=None):
        request = running.request
        logprobs = [-0.25] * len(ids) if request.logprobs else None
        count = request.top_logprobs
        top = [[(i + n, -0.25 - n) for n in range(count)] for i in ids] if count else None
        responses = [
            Response(
                request_id, ids, index, reason, logprobs=logprobs, top_logprobs=top, end_id=end_id
            )
            for index in range(request.num_sequences)
        ]
        if reason:
            responses[-1].final = True
            responses[-1].metrics = RequestMetrics(
                arrival_ns=running.arrival_ns,
                first_scheduled_ns=running.first_step_ns,
                first_token_ns=running.first_step_ns,
                last_token_ns=time.monotonic_ns(),
            )
        return responses


def write_scripted_repository(directory, settings, **script):
    """The real repository, but with `ScriptedExecutor(**script)` for an engine."""
    write_repository(directory, settings)
    (directory / "tensorrt_llm/1/model.py").write_text(
        f"""import sys

import triton_python_backend_utils as pb_utils

sys.path.append({str(Path(__file__).parents[2])!r})

from tests.support.scripted_executor import ScriptedExecutor
from tokentide.backend.triton_models import Generation


class TritonPythonModel(Generation):
    def start_executor(self, settings):
        return ScriptedExecutor(**{script!r})

    def execute(self, requests):
        # The bundled Triton is too old to call is_ready, so a request with this id does.
        if requests[0].request_id() != "is_ready":
            return super().execute(requests)
        answer = pb_utils.InferenceResponse(error=pb_utils.TritonError(str(self.is_ready())))
        final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        requests[0].get_response_sender().send(answer, final)
"""
    )
    return directory
