"""The outermost layer of the gateway. It gives each request an id, and reports how it ended."""

import logging
import time
from collections.abc import Awaitable

from starlette.applications import Starlette
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from tokentide.gateway.endpoint import BODY_SEND_KEY
from tokentide.gateway.observing.access_log import write_line
from tokentide.gateway.observing.record import CURRENT, REQUEST_ID_KEY, Record, request_id_of
from tokentide.gateway.observing.refusals import RefusalCounts
from tokentide.settings.fields import Settings
from tokentide_client import AsyncClient

logger = logging.getLogger(__name__)

_PROBES = ("/health", "/metrics", "/supervisor-probe")
_HUNG_UP = 499  # As nginx logs it.


class Observer:
    def __init__(self, app: Starlette, client: AsyncClient, settings: Settings) -> None:
        self._app = app
        self._routes = app.router.routes
        self._refusals = RefusalCounts(client)
        self._logs_all = settings.access_log
        self._log_format = settings.access_log_format
        self._traces = None
        if settings.otlp_endpoint:
            from tokentide.gateway.observing.traces import Traces  # The SDK is slow to import.

            self._traces = Traces(settings.otlp_endpoint)

    def close(self) -> None:
        if self._traces:
            self._traces.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record = Record(request_id_of(scope), scope["method"])
        if scope["path"] in _PROBES:
            await self._serve(scope, receive, send, record)
            return
        traces = self._traces
        span = traces.start(scope, record) if traces else None
        await self._serve(scope, receive, send, record)
        if not (record.cause or self._logs_all or record.is_traced):
            return
        if record.generation:
            await record.generation.settle()
        record.ended_ns = time.monotonic_ns()
        record.status = record.status or _HUNG_UP
        record.route = self._route_of(scope["path"])
        trace_id = traces.end(span, record) if traces and span else ""
        if record.cause:
            self._refusals.add(record)
        if record.cause or self._logs_all:
            write_line(record, self._log_format, trace_id)

    def _route_of(self, path: str) -> str:
        """Looked up here, since a request without a key never reaches the router."""
        routes = (route for route in self._routes if isinstance(route, Route))
        return next((route.path_format for route in routes if route.path_regex.match(path)), "")

    async def _serve(self, scope: Scope, receive: Receive, send: Send, record: Record) -> None:
        def send_with_id(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                record.status, record.first_byte_ns = message["status"], time.monotonic_ns()
                value = record.request_id.encode()
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", value)]
                if scope["path"].startswith("/v1/messages"):  # Where Anthropic's SDK looks.
                    message["headers"].append((b"request-id", value))
            return send(message)

        scope[REQUEST_ID_KEY], scope[BODY_SEND_KEY] = record.request_id, send
        token = CURRENT.set(record)
        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            record.cause = "internal"
            logger.exception("request %r failed in the gateway", record.request_id)
        finally:
            CURRENT.reset(token)
