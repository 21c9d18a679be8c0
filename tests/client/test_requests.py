"""The client's own logic, over a transport that the test plays."""

import math
import queue
import threading

import numpy as np
import pytest

import tokentide_client
from tests.support.server import wait_until
from tokentide_client import (
    Client,
    ClientError,
    InvalidRequestError,
    OverloadedError,
    RequestTimeoutError,
    ServerError,
    UnavailableError,
    _exchange,
    as_completed,
)

FULL = "in ensemble 'ensemble', [overloaded] the server is full"


class PlayedTransport:
    def __init__(self):
        self.requests = queue.SimpleQueue()
        self.stops = queue.SimpleQueue()
        self.aborted = threading.Event()

    def infer(self, inputs, request_id, on_response, deadline_s):
        (self.stops if "stop" in inputs else self.requests).put((inputs, request_id, on_response))
        return self.aborted.set

    def close(self):
        pass

    def next_responder(self):
        return self.requests.get(timeout=30)[2]


def text(piece, reason=None):
    outputs = {"text_output": np.array([piece.encode()], object)}
    return outputs | ({"finish_reason": np.array([reason.encode()], object)} if reason else {})


@pytest.fixture
def transport():
    return PlayedTransport()


@pytest.fixture
def client(transport):
    with Client(transport=transport, max_retries=2) as client:
        yield client


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("in ensemble 'ensemble', [invalid_request] got '[overloaded] x'", InvalidRequestError),
        ("in ensemble 'ensemble', [unavailable] the server is draining", UnavailableError),
        ("Request for unknown model: 'ensemble' is not found", UnavailableError),
        ("in ensemble 'ensemble', [engine_error] out of memory", ServerError),
        ("something\nnew", ServerError),
    ],
)
def test_errors_have_their_class_and_are_not_retried(client, transport, message, kind):
    handle = client.submit("Hi")
    transport.next_responder()(None, message, True)
    with pytest.raises(kind) as caught:
        handle.result(0)
    assert "\n" not in str(caught.value)


def test_errors_have_one_root():
    errors = [name for name in tokentide_client.__all__ if name.endswith("Error")]
    assert len(errors) == 6
    assert all(issubclass(getattr(tokentide_client, name), ClientError) for name in errors)


def test_overload_is_retried(client, transport):
    handle = client.submit("Hi")
    for _ in range(2):
        transport.next_responder()(None, FULL, True)
    transport.next_responder()(text("there", "stop"), None, True)
    assert handle.result(0).text == "there"


def test_overload_is_raised_after_the_last_retry(client, transport):
    handle = client.submit("Hi")
    for _ in range(3):
        transport.next_responder()(None, FULL, True)
    with pytest.raises(OverloadedError):
        handle.result(0)


def test_nothing_is_retried_after_a_first_token(client, transport):
    chunks = iter(client.stream("Hi"))
    respond = transport.next_responder()
    respond(text("th"), None, False)
    respond(None, FULL, True)
    assert next(chunks).text == "th"
    with pytest.raises(OverloadedError):
        next(chunks)
    assert transport.requests.empty()


def test_cancel_sends_a_stop_request_and_keeps_the_text(client, transport):
    handle = client.submit("Hi")
    _, request_id, respond = transport.requests.get_nowait()
    respond(text("a\r\n"), None, False)
    handle.cancel()
    # The first may have overtaken the request, so it is repeated.
    assert [transport.stops.get(timeout=30)[1] for _ in range(2)] == [request_id] * 2
    respond(text("b", "cancelled"), None, True)
    assert (handle.done, handle.text, handle.finish_reason) == (True, "a\r\nb", "cancelled")


def test_the_call_is_aborted_only_when_no_stop_request_works(client, transport, monkeypatch):
    monkeypatch.setattr(_exchange, "_STOP_WAITS_S", (0.001,) * 3)
    client.submit("Hi").cancel()
    assert transport.aborted.wait(30)
    assert transport.stops.qsize() == 3


def test_a_timeout_stops_the_request(client, transport):
    with pytest.raises(RequestTimeoutError, match=r"0\.01 s"):
        client.generate("Hi", timeout=0.01)
    assert transport.stops.get(timeout=30)


def test_a_wait_may_be_infinite(client, transport):
    first, second = client.submit("a"), client.submit("b")
    for delay_s in (0.02, 0.1):
        threading.Timer(
            delay_s, transport.next_responder(), (text("c", "stop"), None, True)
        ).start()
    assert first.result(math.inf).text == "c"
    assert list(as_completed([second], math.inf)) == [second]


def test_a_list_is_sent_a_few_at_a_time(transport):
    with Client(transport=transport, concurrency=2) as client:
        stream = client.stream(["a", "b", "c"], max_tokens=[1, None, 3])
        first, second = transport.requests.get_nowait(), transport.requests.get_nowait()
        assert transport.requests.empty()
        second[2](text("", "stop"), None, True)
        third = transport.requests.get(timeout=30)
        limits = [inputs.get("max_tokens") for inputs, _, _ in (first, second, third)]
        assert limits == [1, None, 3]
        assert [handle.done for handle in stream.handles] == [False, True, False]


def test_an_unreadable_response_is_an_error(client, transport):
    handle = client.submit("Hi")
    transport.next_responder()({"other": np.zeros(1)}, None, False)
    with pytest.raises(ServerError, match="text_output"):
        handle.result(0)
    wait_until(lambda: not transport.stops.empty())


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("Hi", {"max_token": 3}, "did you mean max_tokens"),
        ("Hi", {"max_tokens": "3"}, "max_tokens must be a whole number"),
        ("Hi", {"max_tokens": 2**31}, "got 2147483648"),
        ("Hi", {"max_tokens": True}, "got True"),
        (["a", "b"], {"max_tokens": [1]}, "each of the 2 prompts, got 1"),
        ("Hi", {"seed": -1}, "seed must"),
        ("Hi", {"temperature": "hot"}, "temperature must be a number"),
        ("Hi", {"temperature": 10**400}, "temperature must be at most"),
        ("Hi", {"stop": [1]}, "stop must be text"),
        ("Hi", {"logit_bias": {"a": 1}}, "logit_bias"),
        ("Hi", {"json": True, "regex": "a"}, "json and regex"),
        ("Hi", {"json": {"enum": {1}}}, "json cannot be written as JSON"),
        ("Hi", {"timeout": 0}, "timeout must"),
        ("bad \udcff", {}, "prompt must be valid Unicode"),
        (b"Hi", {}, "prompt must be text"),
        ([1, -1], {}, "got -1"),
        ([1, "a"], {}, "got 'a'"),
        (["fine", []], {}, "at least 1 token"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(client, transport, prompt, options, words):
    with pytest.raises(InvalidRequestError, match=words):
        client.generate(prompt, **options)
    assert transport.requests.empty()


def test_chat_takes_only_messages(client):
    with pytest.raises(InvalidRequestError, match="messages must be like"):
        client.chat("Hi")


@pytest.mark.parametrize(
    "arguments",
    [
        {"headers": {"x": "a\r\nb: c"}},
        {"headers": {"x": None}},
        {"headers": {"x-bin": "a"}},
        {"tls": "/no/such.pem"},
        {"concurrency": 0},
        {"concurrency": None},
        {"max_retries": None},
    ],
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(InvalidRequestError):
        Client(**arguments)


def test_a_closed_client_refuses(client):
    client.close()
    with pytest.raises(UnavailableError, match="closed"):
        client.generate("Hi")
