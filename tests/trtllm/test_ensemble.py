"""`tokentide serve` on the double: the real Triton ensemble in front of each adapter."""

import pytest
from tokenizers import Tokenizer

from tests.support.models import tiny_model
from tests.support.server import running_server, wait_until
from tests.support.wire import Stream, command, scrape
from tests.trtllm.rig import FLAVOURS, PROMPT, deployment, greedy


@pytest.fixture(scope="module", params=FLAVOURS)
def served(request):
    with (
        deployment(request.param, play={"step_s": 0.005}) as (double, settings),
        running_server(settings.pop("model"), **settings) as server,
    ):
        yield server, double


def decode(tokens):
    return Tokenizer.from_file(str(tiny_model() / "tokenizer.json")).decode(tokens)


def stream(server, **inputs):
    return Stream(server, **{"input_ids": list(PROMPT), "max_tokens": 10, "stream": True} | inputs)


def long_stream(server):
    reply = stream(server, max_tokens=4000, ignore_eos=True)
    assert reply.read().error is None
    return reply


def test_text(served):
    server, double = served
    assert f"Engine: TensorRT-LLM {double.version}" in server.log()
    reply = stream(server)
    assert (reply.text, reply.reason) == (decode(greedy()), "length")
    assert stream(server, stream=False).text == reply.text


def test_stop_string(served):
    text = decode(greedy())
    end_of_fourth = len(decode(greedy()[:4]))
    stop = text[end_of_fourth - 1 : end_of_fourth + 2]
    reply = stream(served[0], stop_words=[stop], max_tokens=4000)
    assert (reply.text, reply.reason) == (text[: text.index(stop)], "stop")


def test_stats_follow_a_stream_and_its_cancel(served):
    server, double = served

    def used_blocks():
        return scrape(server).get(("nv_trt_llm_kv_cache_block_metrics", "used"))

    wait_until(lambda: used_blocks() == 0, "the engine to be idle")
    cancels = len(double.calls("cancel"))
    reply = long_stream(server)
    wait_until(used_blocks, "the metrics to show the stream")
    assert command(server, "status")["stats"]["active_requests"] == 1
    reply.cancel()
    wait_until(lambda: used_blocks() == 0, "the blocks to be freed")
    assert len(double.calls("cancel")) > cancels


def test_engine_failure_ends_the_stream_and_the_server_recovers(served):
    server, double = served
    reply = long_stream(server)
    double.inject("cuda")
    assert "[engine_error]" in reply.error
    assert "illegal memory access" in reply.error
    wait_until(lambda: command(server, "status")["stats"]["restarts"] == 1, "the restart")
    assert stream(server).text == decode(greedy())
