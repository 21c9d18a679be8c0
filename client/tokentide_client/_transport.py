"""The seam between the client's logic and the way to an ensemble."""

from collections.abc import Callable
from typing import Any, Protocol

from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]
OnResponse = Callable[[Tensors | None, str | None, bool], None]
"""Takes a response's outputs, its error text, and whether it is the last."""


class Transport(Protocol):
    """Carries requests to the `ensemble` model. Any thread may call it."""

    def infer(
        self, inputs: Tensors, request_id: str, on_response: OnResponse, deadline_s: float | None
    ) -> Callable[[], object]:
        """Start a request without waiting for it, and return a function that aborts it.

        `on_response` is called in order, and once with the last flag however the request ends.
        Error text is tagged as the server tags it: `[unavailable] message`.
        """

    def close(self) -> None: ...
