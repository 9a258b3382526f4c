"""All that differs between blocking and asyncio: the ways to wait.

The rest of the package is written once, as coroutines over a `Transport`. Those of `Blocking`
never suspend, so `finish` runs them to their end in the caller's thread, with no event loop.
"""

from __future__ import annotations

import asyncio
import inspect
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, Union

import httpx

T = TypeVar("T")

# Code may be silent for any time, so it is TCP's keep-alive that finds a dead daemon.
_TIMEOUT = httpx.Timeout(None, connect=10)
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), seconds)
    for name, seconds in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 10))
    if hasattr(socket, name)
]
# With a cap, calls that wait for their callbacks could take every connection from the answers.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=32)


def finish(work: Awaitable[T]) -> T:
    try:
        work.__await__().send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking call was suspended")


async def _awaited(value: Awaitable[T]) -> T:
    return await value


class Blocking:
    def __init__(self, socket_path: str | None = None) -> None:
        options = None if socket_path else _KEEP_ALIVE
        pool = httpx.HTTPTransport(limits=_LIMITS, socket_options=options, uds=socket_path)
        self.http = httpx.Client(transport=pool, timeout=_TIMEOUT)

    def body(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        return chunks

    async def send(self, request: httpx.Request) -> httpx.Response:
        return self.http.send(request, stream=True)

    def reader(self, response: httpx.Response) -> Callable[[], Awaitable[bytes]]:
        chunks = response.iter_bytes()
        return lambda: self.offload(next, chunks, b"")

    async def release(self, response: httpx.Response) -> None:
        response.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    async def settle(self, value: object) -> object:
        """The value of a caller's function, which may have been an async one."""
        if not inspect.isawaitable(value):
            return value
        # This thread may have a running loop already, as in a notebook.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, _awaited(value)).result()

    async def beside(self, work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]) -> None:
        await work


class Asyncio:
    def __init__(self, socket_path: str | None = None) -> None:
        options = None if socket_path else _KEEP_ALIVE
        pool = httpx.AsyncHTTPTransport(limits=_LIMITS, socket_options=options, uds=socket_path)
        self.http = httpx.AsyncClient(transport=pool, timeout=_TIMEOUT)

    async def body(self, chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        while (chunk := await self.offload(next, chunks, None)) is not None:
            yield chunk

    async def send(self, request: httpx.Request) -> httpx.Response:
        return await self.http.send(request, stream=True)

    def reader(self, response: httpx.Response) -> Callable[[], Awaitable[bytes]]:
        chunks = response.aiter_bytes()

        async def read() -> bytes:
            async for chunk in chunks:
                return chunk
            return b""

        return read

    async def release(self, response: httpx.Response) -> None:
        await response.aclose()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, function: Callable[..., T], *args: Any) -> T:
        """Keeps what may block off the loop."""
        return await asyncio.to_thread(function, *args)

    async def settle(self, value: object) -> object:
        return await value if inspect.isawaitable(value) else value

    async def beside(self, work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]) -> None:
        """Starts `work`, which stays in `tasks` until it ends."""
        task = asyncio.create_task(work)
        tasks.add(task)
        task.add_done_callback(tasks.discard)


Transport = Union[Blocking, Asyncio]
