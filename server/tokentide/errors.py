"""Errors that the server reports to its callers."""

from typing import ClassVar


class TokentideError(Exception):
    """The root of all errors. The message is one line, fit to show to a user."""

    code: ClassVar[str] = "internal"

    def tagged(self) -> str:
        """The message as clients get it: Triton's streams carry text, but no status code."""
        return f"[{self.code}] {self}"


class InvalidRequestError(TokentideError):
    """The request is wrong, and would be wrong again."""

    code = "invalid_request"


class OverloadedError(TokentideError):
    """The server is full. The same request may be retried."""

    code = "overloaded"


class UnavailableError(TokentideError):
    """The engine is loading, down or draining."""

    code = "unavailable"


class EngineError(TokentideError):
    """The engine failed while it held the request."""

    code = "engine_error"


class SetupError(TokentideError):
    """A setting, a model or this machine stops the start. The message gives cause and remedy."""

    code = "setup"


def out_of_range(field: str, limit: str, value: object) -> InvalidRequestError:
    """The usual form of a refusal: the field, its limit and the value received."""
    return InvalidRequestError(f"{field} must be {limit}, got {value!r}")
