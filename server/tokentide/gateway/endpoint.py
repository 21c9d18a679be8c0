"""Runs one route's handler as a plain ASGI app, so that a stream pays for no framework."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from tokentide.errors import CUT_BY_DRAIN
from tokentide.gateway.body import parse_body
from tokentide.gateway.connections import STATE_KEY, Connection
from tokentide.gateway.errors import OPENAI, ApiError, Dialect, Fault, dialect_of, from_client_error
from tokentide.gateway.observing.record import current_record
from tokentide.gateway.spool import Spool, json_pieces
from tokentide.gateway.uploads import Uploads
from tokentide.gateway.upstream import Upstream
from tokentide.json_text import on_one_line
from tokentide_client import ClientError

BODY_SEND_KEY = "tokentide.body_send"
"""Where a scope has the server's own `send`. Middleware changes only headers, so bodies skip it."""
encode_json = msgspec.json.Encoder().encode
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
# A stream is silent while a call is held or its sequence paused. Many proxies close it after 60 s.
_KEEP_ALIVE_S = 10.0
# Blank lines, since simple readers take any other line for data, a comment too.
_KEEP_ALIVE = b"\n\n"

Failure = Callable[[ApiError], bytes]
"""Ends a stream that an error cuts short, where that takes more than the error's body."""


def event(data: object) -> bytes:
    """One server-sent event, on one line whatever its text holds."""
    return b"data: %b\n\n" % on_one_line(encode_json(data))


def named_event(data: msgspec.Struct) -> bytes:
    """An event that has its struct's tag for a name."""
    return _event_form(type(data)) % on_one_line(encode_json(data))


@functools.cache
def _event_form(kind: type[msgspec.Struct]) -> bytes:
    return f"event: {kind.__struct_config__.tag}\ndata: %b\n\n".encode()


@dataclass(slots=True)
class _Events:
    first: bytes
    rest: AsyncGenerator[bytes, None]
    failure: Failure | None


@dataclass(slots=True)
class Answer:
    content: object
    """What to send as JSON, unless the answer comes from `streamed`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    spool: Spool | None = None
    """Holds the long arrays of `content`. It is closed once they are sent."""

    @classmethod
    async def streamed(
        cls, events: AsyncGenerator[bytes, None], failure: Failure | None = None
    ) -> "Answer":
        """Each item is one write. This waits for the first, so an error until then is a status."""
        return cls(_Events(await anext(events), events, failure))

    @classmethod
    async def spooled(cls, build: Callable[[Spool], Awaitable["Answer"]]) -> "Answer":
        spool = Spool()
        try:
            answer = await build(spool)
        except BaseException:
            spool.close()
            raise
        answer.spool = spool
        return answer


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
    is_vllm_body: Callable[[bytes], bool] | None = None
    """For a path that TGI and vLLM both have. The body then decides the shape of errors."""

    @property
    def dialects(self) -> list[Dialect]:
        return [dialect_of(self.path), *([OPENAI] if self.is_vllm_body else [])]

    @property
    def method(self) -> str:
        return "POST" if self.request else "GET"


class OpenRequests:
    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[None]] = set()

    def cut(self) -> None:
        """The drain's time is up. Each client is told so."""
        for task in self.tasks:
            task.cancel()


class _Writer:
    """Writes one response: JSON, or events."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self.dialect = dialect_of(scope["path"])
        self._send, self._send_body = send, scope.get(BODY_SEND_KEY, send)
        self._connection: Connection | None = scope.get("state", {}).get(STATE_KEY)
        self._started = self._streaming = self._ended = self._silent = False
        self._failure: Failure | None = None

    async def json(self, status: int, content: object, headers: Mapping[str, str]) -> None:
        left, pieces = json_pieces(content)
        own = {"content-type": "application/json", "content-length": str(left)}
        await self._start(status, {**own, **headers})
        for piece in pieces:
            left -= len(piece)
            await self._write(piece, more=bool(left))
            if left:
                await asyncio.sleep(0)  # A write gives others no turn unless the socket is full.

    async def events(self, events: _Events, headers: Mapping[str, str]) -> None:
        self._failure = events.failure
        await self._start(200, {**_STREAM_HEADERS, **headers}, streaming=True)
        await self._write(events.first, more=True)
        async for data in events.rest:
            if data:
                await self._write(data, more=True)
        await self._write(b"", more=False)

    async def keep_alive(self) -> None:
        """Writes to an open stream, if nothing was written since the last call."""
        if self._silent and self._streaming and not self._ended:
            await self._write(_KEEP_ALIVE, more=True)
        self._silent = True

    async def error(self, error: ApiError) -> None:
        current_record().cause = error.fault.name.lower()
        status, content = self.dialect.render(error)
        if not self._started:
            await self.json(status, content, error.headers)
        elif self._streaming and not self._ended:
            await self._write(self._failure(error) if self._failure else event(content), more=False)

    async def _start(
        self, status: int, headers: Mapping[str, str], streaming: bool = False
    ) -> None:
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
        self._started, self._streaming = True, streaming
        if self._connection:
            self._connection.set_streaming(streaming)

    async def _write(self, data: bytes, *, more: bool) -> None:
        await self._send_body({"type": "http.response.body", "body": data, "more_body": more})
        self._ended, self._silent = not more, False
        if self._connection:
            self._connection.note_written(len(data))


class Endpoint:
    def __init__(
        self, route: Route, upstream: Upstream, uploads: Uploads, open_requests: OpenRequests
    ) -> None:
        self._route = route
        self._upstream = upstream
        self._uploads = uploads
        self._open = open_requests.tasks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = _Writer(scope, send)
        arguments, size = list(scope["path_params"].values()), 0
        try:
            if kind := self._route.request:
                body, size = await self._read(Request(scope, receive), kind, writer)
                arguments.append(body)
        except ClientDisconnect:
            return
        except ApiError as error:
            await writer.error(error)
            return
        work = asyncio.create_task(self._respond(writer, arguments))
        hang_up = asyncio.create_task(_hang_up(receive))
        self._open.add(work)
        try:
            with self._uploads.serving(size):
                while not await _any_ends(work, hang_up, within_s=_KEEP_ALIVE_S):
                    await writer.keep_alive()
        finally:
            self._open.remove(work)
            hang_up.cancel()
            finished = not work.cancel()
        if work.cancelled():
            await writer.error(ApiError(Fault.UNAVAILABLE, CUT_BY_DRAIN))
        elif finished:
            work.result()

    async def _read(self, request: Request, kind: type, writer: _Writer) -> tuple[Any, int]:
        """The parsed body, and its size. Its bytes are freed on return."""
        body = await self._uploads.read(request, self._upstream.body_limit_bytes)
        if self._route.is_vllm_body and self._route.is_vllm_body(body):
            writer.dialect = OPENAI
        return parse_body(body, kind), len(body)

    async def _respond(self, writer: _Writer, arguments: list[Any]) -> None:
        try:
            answer = await self._route.handler(self._upstream, *arguments)
            if isinstance(answer.content, _Events):
                async with contextlib.aclosing(answer.content.rest):
                    await writer.events(answer.content, answer.headers)
            else:
                with contextlib.closing(answer.spool or Spool()):
                    await writer.json(200, answer.content, answer.headers)
        except ApiError as error:
            await writer.error(error)
        except ClientError as error:
            await writer.error(from_client_error(error, self._route.names(*arguments)))


async def send_error(scope: Scope, send: Send, error: ApiError) -> None:
    await _Writer(scope, send).error(error)


async def _any_ends(*tasks: asyncio.Task[None], within_s: float) -> bool:
    done, _ = await asyncio.wait(tasks, timeout=within_s, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
