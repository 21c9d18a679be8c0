"""Runs one route's handler as a plain ASGI app, so that a stream pays for no framework."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from tokentide.gateway.body import parse_body, read_body
from tokentide.gateway.errors import ApiError, dialect_of, from_client_error
from tokentide.gateway.upstream import Upstream
from tokentide.json_text import on_one_line
from tokentide_client import ClientError

encode_json = msgspec.json.Encoder().encode
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


def event(data: object) -> bytes:
    """One server-sent event, on one line whatever its text holds."""
    return b"data: %b\n\n" % on_one_line(encode_json(data))


@dataclass(slots=True)
class Answer:
    content: object
    """What to send as JSON, or an async generator of events. Each item of that is one write."""
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Route:
    path: str
    summary: str
    handler: Callable[..., Awaitable[Answer]]
    """Takes the `Upstream`, then the parsed body or the path's parameters."""
    request: type | None = None
    """Routes with a body are POST, the others GET."""
    response: Any = None
    event: Any = None
    names: Callable[..., Mapping[str, str]] = lambda *arguments: {}
    """Takes the body, and gives its names for the client's options where they differ."""

    @property
    def method(self) -> str:
        return "POST" if self.request else "GET"


class Endpoint:
    def __init__(self, route: Route, upstream: Upstream) -> None:
        self._route = route
        self._upstream = upstream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arguments = list(scope["path_params"].values())
        try:
            if self._route.request:
                body = await read_body(Request(scope, receive), self._upstream.body_limit_bytes)
                arguments.append(parse_body(body, self._route.request))
        except ClientDisconnect:
            return
        except ApiError as error:
            await send_error(scope, send, error)
            return
        work = asyncio.create_task(self._respond(scope, send, arguments))
        hang_up = asyncio.create_task(_hang_up(receive))
        try:
            await asyncio.wait((work, hang_up), return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            finished = not work.cancel()
        if finished:
            work.result()

    async def _respond(self, scope: Scope, send: Send, arguments: list[Any]) -> None:
        try:
            answer = await self._route.handler(self._upstream, *arguments)
            if isinstance(answer.content, AsyncGenerator):
                async with contextlib.aclosing(answer.content) as events:
                    await self._send_events(send, events, answer.headers, arguments)
            else:
                await _send_json(send, 200, answer.content, answer.headers)
        except (ApiError, ClientError) as error:
            await send_error(scope, send, self._as_api_error(error, arguments))

    async def _send_events(
        self,
        send: Send,
        events: AsyncGenerator[bytes, None],
        headers: Mapping[str, str],
        arguments: list[Any],
    ) -> None:
        first = await anext(events)  # An error up to here is still a status.
        await _start(send, 200, {**_STREAM_HEADERS, **headers})
        await send({"type": "http.response.body", "body": first, "more_body": True})
        last = b""
        try:
            async for data in events:
                if data:
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        except (ApiError, ClientError) as error:
            failure = self._as_api_error(error, arguments)
            last = event(dialect_of(self._route.path).render(failure)[1])
        await send({"type": "http.response.body", "body": last})

    def _as_api_error(self, error: ApiError | ClientError, arguments: list[Any]) -> ApiError:
        if isinstance(error, ApiError):
            return error
        return from_client_error(error, self._route.names(*arguments))


async def send_error(scope: Scope, send: Send, error: ApiError) -> None:
    status, content = dialect_of(scope["path"]).render(error)
    await _send_json(send, status, content, error.headers)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _send_json(send: Send, status: int, content: object, headers: Mapping[str, str]) -> None:
    body = encode_json(content)
    own = {"content-type": "application/json", "content-length": str(len(body))}
    await _start(send, status, {**own, **headers})
    await send({"type": "http.response.body", "body": body})


async def _start(send: Send, status: int, headers: Mapping[str, str]) -> None:
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": status, "headers": raw})
