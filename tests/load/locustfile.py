"""Streaming users of the ensemble (gRPC) and the gateway. `scripts/load-test` runs this file.

A request's "size" is its output tokens, by the server's count. Further rows, which stay out of the
aggregate, give the time to the first token, the time per token, and tokens/s since the start.
"""

import json
import logging
import time
import uuid

import gevent
import grpc
import grpc.experimental.gevent
import numpy as np
import requests
from locust import User, events, task
from locust.runners import WorkerRunner

from tokentide.bench import ensemble, gateway
from tokentide.bench.measurement import Record
from tokentide.bench.remote import CONNECT_TIMEOUT_S
from tokentide.bench.workload import Job, random_text
from tokentide.errors import SetupError
from tokentide.request import Sampling

# Without this before the first channel, a call blocks every user in the process.
grpc.experimental.gevent.init_gevent()

FIRST_TOKEN = ("first token", "ms")
PER_TOKEN = ("per token", "ms")
THROUGHPUT = ("output", "tokens/s")
SHORT_PROMPT_WORDS = 16
LEAVE_AFTER_CHUNKS = 2

logger = logging.getLogger("tokentide")
rng = np.random.default_rng()


@events.init_command_line_parser.add_listener
def add_options(parser):
    add = parser.add_argument
    add("--api-url", default="http://127.0.0.1:8080", help="the gateway; --host is gRPC's")
    add("--api-key", env_var="TOKENTIDE_API_KEY", default="", is_secret=True)
    add("--reply-tokens", type=int, default=64, help="length of each reply")
    add("--long-prompt-words", type=int, default=512, help="of long prompts and the shared prefix")
    add("--think-time", type=float, default=0.0, help="mean seconds between a user's requests")
    add("--request-timeout", type=float, default=120.0, help="seconds")
    add("--max-failure-ratio", type=float, default=0.0, help="share of the requests that may fail")
    add("--max-first-token-ms", type=float, default=0.0, help="limit on the p99; 0 is none")
    add("--max-per-token-ms", type=float, default=0.0, help="limit on the p99; 0 is none")
    add("--min-tokens-per-s", type=float, default=0.0, help="over the whole run")


class StreamingUser(User):
    abstract = True
    host = "127.0.0.1:8001"
    finish_reasons = ("length",)

    @property
    def options(self):
        return self.environment.parsed_options

    def wait_time(self):
        return rng.exponential(self.options.think_time)

    def job(self, prompt):
        return Job(prompt, self.options.reply_tokens)

    @task
    def request(self):
        record = self.stream()
        record.end(self.finish_reasons)
        self.environment.events.request.fire(
            request_type=self.protocol,
            name=type(self).__name__,
            response_time=1000 * (record.ended_s - record.sent_s),
            response_length=0 if record.error else record.output_tokens,
            exception=record.error and RuntimeError(record.error),
        )
        if record.error:
            gevent.sleep(0.1)  # A server that refuses at once is not flooded.
            return
        stats = self.environment.stats
        stats.get(*FIRST_TOKEN).log(1000 * record.first_token_s, 0)
        if record.per_token_s is not None:
            stats.get(*PER_TOKEN).log(1000 * record.per_token_s, 0)
        update_throughput(self.environment)


class GrpcUser(StreamingUser):
    abstract = True
    protocol = "gRPC"

    @classmethod
    def check_server(cls, options):
        ensemble.EnsembleWire(cls.host).describe()

    def on_start(self):
        # gRPC waits for each stream on one of these threads; too few delay the tokens.
        threads = gevent.get_hub().threadpool
        threads.maxsize = max(threads.maxsize, 16 + 4 * self.environment.runner.user_count)
        self.channel = grpc.insecure_channel(self.host, ensemble.CHANNEL_OPTIONS)
        self.method = ensemble.stream_method(self.channel)

    def on_stop(self):
        self.channel.close()

    def call(self, inputs, request_id):
        request = ensemble.encode_inputs(inputs, request_id)
        return self.method(request, timeout=self.options.request_timeout)

    def inputs(self):
        return ensemble.job_inputs(self.job(self.prompt()), Sampling())

    def stream(self):
        inputs, request_id = self.inputs(), uuid.uuid4().hex
        record = Record(time.monotonic())
        try:
            for message in self.call(inputs, request_id):
                ensemble.read_chunk(message, record)
                self.after_chunk(record, request_id)
        except grpc.RpcError as error:
            record.error = ensemble.describe_failure(error)
        return record

    def after_chunk(self, record, request_id):
        pass


class ShortChat(GrpcUser):
    """One short message, through the model's chat template."""

    weight = 4

    def prompt(self):
        return random_text(SHORT_PROMPT_WORDS, rng)

    def inputs(self):
        inputs = super().inputs()
        _, text = inputs.pop("text_input")
        return inputs | {"messages": ("BYTES", json.dumps([{"role": "user", "content": text}]))}


class LongPrompt(GrpcUser):
    """A document that the server has never seen."""

    def prompt(self):
        return random_text(self.options.long_prompt_words, rng)


class SharedPrefix(GrpcUser):
    """A new question after a long text that all these users share."""

    weight = 2

    def prompt(self):
        prefix = random_text(self.options.long_prompt_words, np.random.default_rng(0))
        return f"{prefix} {random_text(SHORT_PROMPT_WORDS, rng)}"


class EarlyLeaver(GrpcUser):
    """Asks for a long reply, and stops it after two chunks."""

    finish_reasons = ("cancelled", "length")

    def prompt(self):
        return random_text(SHORT_PROMPT_WORDS, rng)

    def job(self, prompt):
        return Job(prompt, 8 * self.options.reply_tokens)

    def after_chunk(self, record, request_id):
        # A stop request, as in our client: Triton can deadlock on a gRPC cancel.
        if len(record.chunks_s) == LEAVE_AFTER_CHUNKS and not record.finish_reason:
            for message in self.call({"stop": ("BOOL", True)}, request_id):
                ensemble.read_chunk(message, record)


class Gateway(StreamingUser):
    """A streamed OpenAI completion."""

    weight = 2
    protocol = "HTTP"

    @classmethod
    def check_server(cls, options):
        try:
            with cls.connect(options) as session:
                response = session.get(f"{options.api_url}/v1/models", timeout=CONNECT_TIMEOUT_S)
                response.raise_for_status()
                cls.model = response.json()["data"][0]["id"]
        except requests.RequestException as error:
            cause = getattr(error.response, "status_code", type(error).__name__)
            raise SetupError(f"no gateway answers at {options.api_url} ({cause})") from None

    @staticmethod
    def connect(options):
        session = requests.Session()
        session.trust_env = False  # No proxy stands between the users and the server.
        session.headers.update(gateway.request_headers(options.api_key))
        return session

    def on_start(self):
        self.session = self.connect(self.options)

    def on_stop(self):
        self.session.close()

    def stream(self):
        job = self.job(random_text(SHORT_PROMPT_WORDS, rng))
        record = Record(time.monotonic())
        try:
            with self.session.post(
                f"{self.options.api_url}/v1/completions",
                data=gateway.job_body(self.model, job, Sampling()),
                stream=True,
                timeout=self.options.request_timeout,
            ) as response:
                if response.status_code != 200:
                    record.error = gateway.describe_status(response.status_code, response.text)
                    return record
                for line in response.iter_lines(chunk_size=None):
                    gateway.read_line(line, record)
        except requests.RequestException as error:
            record.error = type(error).__name__
        return record


@events.test_start.add_listener
def check_servers(environment):
    try:
        for user_class in environment.user_classes:
            user_class.host = environment.host or user_class.host
            user_class.check_server(environment.parsed_options)
    except SetupError as error:
        logger.error("%s", error)
        raise SystemExit(1) from None


def tokens_per_s(stats):
    total = stats.total
    if not total.last_request_timestamp:
        return 0.0
    return total.total_content_length / (total.last_request_timestamp - total.start_time)


def update_throughput(environment):
    """The row holds one value, the latest. Of several processes, only the master knows it."""
    if not isinstance(environment.runner, WorkerRunner):
        row = environment.stats.get(*THROUGHPUT)
        row.reset()
        row.log(tokens_per_s(environment.stats), 0)


@events.init.add_listener
def follow_workers(environment, **_):
    events.worker_report.add_listener(lambda **_: update_throughput(environment))


@events.quitting.add_listener
def apply_thresholds(environment):
    if isinstance(environment.runner, WorkerRunner):
        return
    stats, options = environment.stats, environment.parsed_options
    total, missed = stats.total, []
    if total.num_requests == total.num_failures:
        missed.append("no request succeeded")
    if total.fail_ratio > options.max_failure_ratio:
        missed.append(f"{total.fail_ratio:.1%} failed, above {options.max_failure_ratio:.1%}")
    for row, limit in (
        (FIRST_TOKEN, options.max_first_token_ms),
        (PER_TOKEN, options.max_per_token_ms),
    ):
        p99 = stats.get(*row).get_response_time_percentile(0.99)
        if limit and p99 > limit:
            missed.append(f"the p99 of {row[0]} is {p99} ms, above {limit:g}")
    if tokens_per_s(stats) < options.min_tokens_per_s:
        missed.append(f"{tokens_per_s(stats):.1f} tokens/s is below {options.min_tokens_per_s:g}")
    if environment.runner.exceptions:
        missed.append("a user raised an exception")
    for line in missed:
        logger.error("Threshold missed: %s", line)
    environment.process_exit_code = int(bool(missed))
