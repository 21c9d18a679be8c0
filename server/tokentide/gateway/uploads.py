"""Receives request bodies, within a bound on all that this process holds."""

import asyncio
import contextlib
from collections.abc import Iterator

from starlette.requests import Request

from tokentide.gateway.errors import ApiError, Fault

_MOST_BYTES_IN_ALL = 64 << 20
_SMALL_BYTES = 64 << 10


class Uploads:
    """Room is made by refusing the upload that has been silent longest, so a stall blocks nobody.

    The bodies of requests that are being served take room too, but never from a small upload.
    """

    def __init__(self) -> None:
        self._sizes: dict[asyncio.Future[bytes], int] = {}
        """Of unfinished uploads. The one that has been silent longest comes first."""
        self._unfinished_bytes = self._served_bytes = 0

    async def read(self, request: Request, limit_bytes: int) -> bytes:
        declared = int(request.headers.get("content-length", 0))
        _check_size(declared, limit_bytes)
        pieces = request.stream()
        body = bytearray(await anext(pieces))
        if len(body) == declared <= _SMALL_BYTES:  # Most come whole, and a task would delay them.
            await pieces.aclose()
            return bytes(body)
        room = max(_MOST_BYTES_IN_ALL, 2 * limit_bytes)

        def make_room() -> None:
            self._forget(reading)
            _check_size(len(body), limit_bytes)
            self._sizes[reading] = len(body)
            self._unfinished_bytes += len(body)
            self._shrink_to(room - self._served_bytes if len(body) > _SMALL_BYTES else room)

        async def receive() -> bytes:
            make_room()
            async for piece in pieces:
                body.extend(piece)
                make_room()
            return bytes(body)

        reading: asyncio.Future[bytes] = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([reading])
        finally:
            reading.cancel()
            self._forget(reading)
            body.clear()  # An error's traceback would keep it until the next collection.
        if reading.cancelled():
            problem = f"the bodies of open requests hold over {room} bytes"
            raise ApiError(Fault.OVERLOADED, f"{problem}; retry later")
        return reading.result()

    @contextlib.contextmanager
    def serving(self, size: int) -> Iterator[None]:
        self._served_bytes += size
        try:
            yield
        finally:
            self._served_bytes -= size

    def _shrink_to(self, room: int) -> None:
        while self._sizes and self._unfinished_bytes > room:
            stalest = next(iter(self._sizes))
            self._forget(stalest)
            stalest.cancel()

    def _forget(self, reading: asyncio.Future[bytes]) -> None:
        self._unfinished_bytes -= self._sizes.pop(reading, 0)


def _check_size(size: int, limit_bytes: int) -> None:
    if size > limit_bytes:
        message = f"the body must be at most {limit_bytes} bytes, got at least {size}"
        raise ApiError(Fault.TOO_LARGE, message)
