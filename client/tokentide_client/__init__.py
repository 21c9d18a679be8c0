"""A client for Tokentide servers.

>>> with Client("127.0.0.1:8001") as client:
...     for chunk in client.stream("The tide comes in", max_tokens=20):
...         print(chunk.text, end="")
"""

from tokentide_client._client import AsyncClient, Client
from tokentide_client._errors import (
    ClientError,
    InvalidRequestError,
    OverloadedError,
    RequestTimeoutError,
    ServerError,
    UnavailableError,
)
from tokentide_client._handle import Handle, Stream, as_completed
from tokentide_client._options import Options
from tokentide_client._results import Chunk, Health, Reply, Timing, Token, TokenSpan, Usage
from tokentide_client._transport import Transport

__all__ = [
    "AsyncClient",
    "Chunk",
    "Client",
    "ClientError",
    "Handle",
    "Health",
    "InvalidRequestError",
    "Options",
    "OverloadedError",
    "Reply",
    "RequestTimeoutError",
    "ServerError",
    "Stream",
    "Timing",
    "Token",
    "TokenSpan",
    "Transport",
    "UnavailableError",
    "Usage",
    "as_completed",
]
