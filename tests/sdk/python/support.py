"""What the tests share."""

from __future__ import annotations

import asyncio
import inspect
import os
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any

from warmfork import AsyncProcess, AsyncSandbox

URL = os.environ["WARMFORK_URL"]
TAG = os.environ["WARMFORK_TEST_TAG"]
SCALE = int(os.environ.get("WARMFORK_TIME_SCALE", "1"))
# For code that must not time out.
PATIENCE = 60 * SCALE

ODD_TEXTS = [
    "two words",
    'it\'s "so" $HOME `id`',
    "a\nb",
    "-rf",
    "a+b&c=%2F#?\\",
    "日本語 עברית 🙂",
]


def eventually(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02 * SCALE)


class Loop:
    """An event loop in a thread of its own."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def blocking(self, value: Any) -> Any:
        """`value`, as the sync client would have given it."""
        if inspect.iscoroutine(value):
            return self.blocking(asyncio.run_coroutine_threadsafe(value, self._loop).result())
        if inspect.isasyncgen(value):
            return self._items(value)
        if isinstance(value, list):
            return [self.blocking(item) for item in value]
        return Driven(value, self) if isinstance(value, (AsyncSandbox, AsyncProcess)) else value

    def _items(self, items: AsyncGenerator[Any, Any]) -> Iterator[Any]:
        async def step(work: Awaitable[Any]) -> Any:
            return await work

        try:
            while True:
                yield self.blocking(step(items.__anext__()))
        except StopAsyncIteration:
            pass
        finally:
            self.blocking(step(items.aclose()))


class Driven:
    """An async object behind the sync one's interface, so that each test serves for both."""

    def __init__(self, inner: Any, loop: Loop) -> None:
        self._inner, self._loop = inner, loop

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._inner, name)
        if not callable(member):
            return Driven(member, self._loop) if name == "files" else member
        assert inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member)
        return lambda *args, **kwargs: self._loop.blocking(member(*args, **kwargs))

    def __enter__(self) -> Any:
        self.__aenter__()
        return self

    def __exit__(self, *raised: object) -> None:
        self.__aexit__(*raised)
