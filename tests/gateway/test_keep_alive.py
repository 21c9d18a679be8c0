"""A silent stream stays open, and its readers notice nothing."""

import asyncio
from types import SimpleNamespace

import anthropic
import httpx
import msgspec
import openai
import pytest

from tokentide.gateway import endpoint
from tokentide.gateway.endpoint import Answer, Endpoint, OpenRequests, Route, named_event
from tokentide.gateway.uploads import Uploads


class Delta(msgspec.Struct, tag="content_block_delta"):
    index: int


@pytest.fixture
def writes(monkeypatch):
    """Of a stream that begins late, and sends its second event only after two keep-alives."""
    monkeypatch.setattr(endpoint, "_KEEP_ALIVE_S", 0.001)
    sent = []

    async def events():
        await asyncio.sleep(0.02)
        yield named_event(Delta(0))
        while len(sent) < 4:
            await asyncio.sleep(0.001)
        yield named_event(Delta(1))

    async def send(message):
        sent.append(message)

    route = Route(path="/stream", summary="", handler=lambda _: Answer.streamed(events()))
    app = Endpoint(route, SimpleNamespace(), Uploads(), OpenRequests())
    scope = {"path": route.path, "path_params": {}}
    asyncio.run(asyncio.wait_for(app(scope, asyncio.Queue().get, send), 60))
    return sent


def test_blank_lines_come_only_between_a_streams_events(writes):
    start, first, *between, last, end = writes
    assert (start["status"], end["more_body"]) == (200, False)
    assert (first["body"], last["body"]) == (named_event(Delta(0)), named_event(Delta(1)))
    assert {each["body"] for each in between} == {b"\n\n"}


@pytest.mark.parametrize(
    ("sdk", "client_class"), [(openai, openai.OpenAI), (anthropic, anthropic.Anthropic)]
)
def test_the_sdks_read_past_them(writes, sdk, client_class):
    body = b"".join(each["body"] for each in writes[1:])
    with client_class(api_key="none", base_url="http://127.0.0.1:1") as client:
        response = httpx.Response(200, content=body)
        stream = sdk.Stream(cast_to=object, response=response, client=client)
        assert [event["index"] for event in stream] == [0, 1]
