"""An asyncio loop whose only events are timers and the replies to callbacks."""

from __future__ import annotations

import asyncio
from typing import Any

from . import callbacks, gaps


class ReplySelector:
    def select(self, timeout: float | None) -> None:
        callbacks.wait(timeout)


class Loop(asyncio.BaseEventLoop):
    _selector = ReplySelector()

    def _process_events(self, _events: None) -> None:
        """The selector has already completed the futures."""

    def _write_to_self(self) -> None:
        """There is no other thread to wake the loop from."""

    async def _make_subprocess_transport(self, *_args: object, **_kwargs: object) -> None:
        gaps.report("processes")


TOP_LEVEL = Loop()


def install() -> None:
    events: Any = asyncio.events
    events._get_event_loop_policy()._loop_factory = Loop
    asyncio.set_event_loop(TOP_LEVEL)
