"""A queue that any thread fills, and that one thread or one coroutine empties."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """Both ways of taking return all that waits, or nothing if the timeout passes first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._items: list[T] = []
        self._wake: Callable[[], None] | None = None

    def put(self, item: T) -> None:
        with self._lock:
            self._items.append(item)
            wake, self._wake = self._wake, None
        if wake:
            wake()

    def take(self, timeout: float | None = None) -> list[T]:
        arrived = threading.Event()
        if self._wake_later(arrived.set):
            arrived.wait(timeout)
        return self._empty()

    async def take_async(self, timeout: float | None = None) -> list[T]:
        loop = asyncio.get_running_loop()
        arrived: asyncio.Future[None] = loop.create_future()
        loop_thread = threading.get_ident()

        def resolve() -> None:
            if not arrived.done():
                arrived.set_result(None)

        def wake() -> None:
            if threading.get_ident() == loop_thread:
                if not loop.is_closed():
                    resolve()
            else:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(resolve)

        if self._wake_later(wake):
            timer = None if timeout is None else loop.call_later(timeout, resolve)
            try:
                await arrived
            finally:
                if timer:
                    timer.cancel()
        return self._empty()

    def _wake_later(self, wake: Callable[[], None]) -> bool:
        """False if there is no need to wait."""
        with self._lock:
            if not self._items:
                self._wake = wake
            return not self._items

    def _empty(self) -> list[T]:
        with self._lock:
            items, self._items, self._wake = self._items, [], None
        return items
