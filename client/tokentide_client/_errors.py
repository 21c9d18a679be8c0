"""The client's exceptions, and how a server's error text becomes one."""

import re


class ClientError(Exception):
    """The root of every error that the client raises. The message is one line."""


class InvalidRequestError(ClientError):
    """The request is wrong, and would be wrong again."""


class OverloadedError(ClientError):
    """The server was full on every attempt."""


class UnavailableError(ClientError):
    """The server cannot be reached, or its engine is loading, down or draining."""


class RequestTimeoutError(ClientError, TimeoutError):
    """The reply did not finish in time."""


class ServerError(ClientError):
    """The server failed while it held the request."""


_BY_CODE: dict[str, type[ClientError]] = {
    "invalid_request": InvalidRequestError,
    "overloaded": OverloadedError,
    "unavailable": UnavailableError,
    "engine_error": ServerError,
    "internal": ServerError,
}
_TAGGED = re.compile(rf"\[({'|'.join(_BY_CODE)})\] (.*)", re.DOTALL)
# Triton's own words while it loads, unloads or has lost a model's process.
_NOT_SERVING = re.compile(r"unknown model|not ready|not at ready state|not healthy|is stopping")


def error_from_text(text: str) -> ClientError:
    """Triton's streams carry no status code, so the server tags each message with one."""
    text = " ".join(text.splitlines())
    if tagged := _TAGGED.search(text):
        return _BY_CODE[tagged[1]](tagged[2])
    return UnavailableError(text) if _NOT_SERVING.search(text) else ServerError(text)
