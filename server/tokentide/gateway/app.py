"""The gateway as an ASGI application."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokentide.gateway.anthropic.routes import ROUTES as ANTHROPIC_ROUTES
from tokentide.gateway.document import openapi_document
from tokentide.gateway.endpoint import Endpoint, OpenRequests, encode_json
from tokentide.gateway.errors import ApiError, Fault, dialect_of
from tokentide.gateway.observing.load_metrics import load_route
from tokentide.gateway.observing.record import current_record
from tokentide.gateway.openai.routes import ROUTES as OPENAI_ROUTES
from tokentide.gateway.playground.routes import ROUTES as PLAYGROUND_ROUTES
from tokentide.gateway.responses.routes import ROUTES as RESPONSES_ROUTES
from tokentide.gateway.tenants.guard import KeyGuard
from tokentide.gateway.tenants.keyring import Keyring
from tokentide.gateway.tgi.routes import ROUTES as TGI_ROUTES
from tokentide.gateway.uploads import Uploads
from tokentide.gateway.upstream import Upstream
from tokentide.gateway.vllm.render import ROUTES as RENDER_ROUTES
from tokentide.gateway.vllm.routes import ROUTES as VLLM_ROUTES
from tokentide.gateway.workers import Peers
from tokentide_client import AsyncClient

_ROUTES = (
    *(*OPENAI_ROUTES, *RESPONSES_ROUTES, *ANTHROPIC_ROUTES, *TGI_ROUTES),
    *(*VLLM_ROUTES, *RENDER_ROUTES),
)
_KEYLESS_PATHS = {"/health", "/metrics", *(route.path for route in PLAYGROUND_ROUTES)}


def create_app(
    client: AsyncClient,
    keyring: Keyring | None = None,
    peers: Peers | None = None,
    model_names: Sequence[str] = (),
    origins: Sequence[str] = (),
    load_metrics: bool = False,
) -> Starlette:
    """The app closes the client when it shuts down."""
    upstream = Upstream(client, peers or Peers(), model_names)
    uploads, open_requests = Uploads(), OpenRequests()

    @contextlib.asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with client:
            chores = [upstream.keep_informed(), *([keyring.follow_file()] if keyring else [])]
            tasks = list(map(asyncio.create_task, chores))
            yield
            for task in tasks:
                task.cancel()

    routes = [
        Route(route.path, Endpoint(route, upstream, uploads, open_requests), methods=[route.method])
        for route in _ROUTES
    ]
    routes += [*PLAYGROUND_ROUTES, Route("/openapi.json", _send_document)]
    if load_metrics:
        routes.append(load_route(upstream))
    handlers: dict[type, Any] = {HTTPException: _no_such_route}
    app = Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)
    app.router.redirect_slashes = False
    app.state.open_requests = open_requests
    if keyring:
        app.add_middleware(KeyGuard, keyring=keyring, keyless_paths=_KEYLESS_PATHS)
    if origins:  # Around the guard, since a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=("GET", "POST"),
            allow_headers=("*",),
            expose_headers=("*",),
        )
    return app


@functools.cache
def _document() -> bytes:
    return encode_json(openapi_document(_ROUTES))


async def _send_document(request: Request) -> Response:
    return Response(_document(), media_type="application/json")


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    fault = Fault.WRONG_METHOD if error.status_code == 405 else Fault.UNKNOWN_ROUTE
    path = request.scope["path"]
    refusal = ApiError(fault, f"there is no route {request.method} {path!r:.80}")
    current_record().cause = fault.name.lower()
    status, content = dialect_of(path).render(refusal)
    return Response(encode_json(content), status, error.headers, "application/json")
