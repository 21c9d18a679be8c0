"""Every way in which `serve` ends. None leaves a process or a file."""

import contextlib
import json
import signal

import pytest

from tests.gateway.heavy import open_post
from tests.ops.harm import (
    Footprint,
    gateway_health,
    gateway_stream,
    health_command,
    open_streams,
    state,
)
from tests.support.models import tiny_model
from tests.support.server import running_server, wait_until
from tokentide_client import Client, OverloadedError, UnavailableError

PATIENCE_S = 120


def test_sigterm_refuses_new_work_and_lets_ten_half_done_replies_finish():
    with (
        running_server(tiny_model(), max_inflight=10, drain_timeout_s=300) as server,
        Client(server.grpc_url, max_retries=0) as client,
        contextlib.ExitStack() as stack,
    ):
        footprint, (engine,) = Footprint(server), server.engines()
        events = stack.enter_context(gateway_stream(server, max_tokens=600))
        next(events)
        handles = open_streams(client, 9, max_tokens=600)
        engine.suspend()  # Holds the replies half done, however slow this test is.
        with pytest.raises(OverloadedError):
            client.generate("One too many")

        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: state(server) == "draining")
        assert gateway_health(server) == 503
        assert health_command(server).returncode == 1
        assert health_command(server, "--live").returncode == 0
        with pytest.raises(UnavailableError):
            client.generate("Too late")
        assert not any(handle.done for handle in handles)
        engine.resume()

        for handle in handles:
            reply = handle.result(PATIENCE_S)
            assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 600)
        *_, usage, done = events
        assert (json.loads(usage)["usage"]["completion_tokens"], done) == (600, "[DONE]")
        assert server.process.wait(PATIENCE_S) == 0
        assert footprint.left() == []


@pytest.mark.parametrize(
    ("drain_timeout_s", "signals", "status"),
    [
        pytest.param(1, [signal.SIGINT], 0, id="the grace period ends"),
        pytest.param(3000, [signal.SIGTERM, signal.SIGINT], 130, id="a second signal"),
        pytest.param(3000, [signal.SIGKILL], -9, id="SIGKILL"),
    ],
)
def test_a_stream_that_is_cut_off_gets_an_error(drain_timeout_s, signals, status):
    with (
        running_server(tiny_model(), drain_timeout_s=drain_timeout_s) as server,
        Client(server.grpc_url) as client,
    ):
        footprint = Footprint(server)
        (handle,) = open_streams(client, 1)
        server.engines()[0].suspend()
        for number in signals:
            server.process.send_signal(number)
            if number == signal.SIGTERM:
                wait_until(lambda: state(server) == "draining")
        assert server.process.wait(PATIENCE_S) == status
        with pytest.raises(UnavailableError, match=None if status else "cut this reply short"):
            handle.result(PATIENCE_S)
        wait_until(lambda: not footprint.left(), "processes and files to go")
        assert "Traceback" not in server.log()


def test_a_signal_while_the_model_loads_stops_it():
    with running_server(tiny_model(), wait=False) as server:
        wait_until(server.has_stubs)
        footprint = Footprint(server)
        server.process.terminate()
        assert server.process.wait(PATIENCE_S) == 0
        assert footprint.left() == []
        assert "Ready" not in server.log()


def test_four_gateway_processes_serve_at_ready_and_a_lost_engine_ends_serve_with_the_cause():
    settings = {"max_restarts": 0, "probe_interval_s": 0.2, "api_workers": 4}
    with running_server(tiny_model(), **settings) as server:
        # Each on a connection of its own, so that all four processes get some.
        body = json.dumps({"prompt": "Hi", "max_tokens": 1}).encode()
        posts = [open_post(server.ports["api_port"], "/v1/completions", body) for _ in range(24)]
        for post in posts:
            with post:
                assert post.recv(12) == b"HTTP/1.1 200"
        footprint = Footprint(server)
        server.engines()[0].kill()
        assert server.process.wait(PATIENCE_S) == 1
        last_line = server.log().splitlines()[-1]
        assert last_line.startswith("tokentide serve: the engine is dead: ")
        assert "SIGKILL" in last_line
        assert footprint.left() == []
