"""One real server is harmed in every way, and must serve the same reply after each."""

import pytest

from tests.ops.harm import gateway_health, health_command, open_streams, state
from tests.support.models import tiny_model
from tests.support.server import is_alive, running_server, wait_until
from tokentide_client import Client, ClientError, ServerError

PATIENCE_S = 120


@pytest.fixture(scope="module")
def victim():
    settings = {"stall_timeout_s": 5, "probe_interval_s": 0.5, "probe_timeout_s": 4}
    with running_server(tiny_model(), **settings) as server:
        yield server


@pytest.fixture
def client(victim):
    with Client(victim.grpc_url) as client:
        before = client.generate("The tide", max_tokens=8)
        yield client
    wait_until(lambda: state(victim) == "ready" and gateway_health(victim) == 200, "recovery")
    with Client(victim.grpc_url) as client:
        assert client.generate("The tide", max_tokens=8) == before
        assert client.health().inflight == 0
    assert victim.process.poll() is None


def assert_all_fail(handles, kind, message=None):
    for handle in handles:
        with pytest.raises(kind, match=message):
            handle.result(PATIENCE_S)
        assert handle.done


def test_a_killed_engine_fails_its_streams_and_is_replaced_inside_the_same_triton(victim, client):
    triton, (engine,) = victim.triton(), victim.engines()
    handles = open_streams(client, 4)
    engine.kill()
    assert_all_fail(handles, ServerError, "engine")
    assert state(victim) == "down"
    assert gateway_health(victim) == 503
    wait_until(lambda: state(victim) == "ready")
    assert victim.triton() == triton
    assert client.stats()["restarts"] == 1


def test_an_engine_that_stops_stepping_is_caught_by_the_watchdog(victim, client):
    triton, (engine,) = victim.triton(), victim.engines()
    handles = open_streams(client, 4)
    engine.suspend()
    handles.append(client.submit("A request that never starts", max_tokens=1))
    assert health_command(victim, "--timeout", "3").returncode == 1
    assert_all_fail(handles, ServerError, "made no step in 5 s")
    assert state(victim) == "down"
    wait_until(lambda: state(victim) == "ready")
    assert not is_alive(engine)
    assert victim.triton() == triton


def test_a_lost_stub_fails_the_streams_and_restarts_triton(victim, client):
    old = [victim.triton(), *victim.triton().children(recursive=True)]
    handles = open_streams(client, 4)
    victim.stub("tensorrt_llm").kill()
    assert_all_fail(handles, ClientError)
    wait_until(lambda: "Triton lost the process of its tensorrt_llm model" in victim.log())
    assert not any(map(is_alive, old))


def test_a_frozen_triton_is_caught_by_the_probe(victim, client):
    triton = victim.triton()
    handles = open_streams(client, 4)
    triton.suspend()
    assert health_command(victim, "--live", "--timeout", "1").returncode == 1
    assert_all_fail(handles, ClientError)
    wait_until(lambda: "Triton did not answer two probes of 4 s" in victim.log())
    assert not is_alive(triton)


def test_a_killed_gateway_is_restarted_and_grpc_goes_on(victim, client):
    (handle,) = open_streams(client, 1, max_tokens=500)
    victim.gateway().kill()
    assert handle.result(PATIENCE_S).usage.completion_tokens == 500
    wait_until(lambda: "the gateway serves again" in victim.log())
