"""The stubs through which a snippet calls the host."""

from __future__ import annotations

import asyncio
import collections
import itertools
import json
from typing import Any, Callable

import wit_world

MAX_IN_FLIGHT = 16
MAX_REQUEST_BYTES = 1 << 20
FOREVER = (1 << 64) - 1
ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


class Call:
    def __init__(self, request: bytes, finished: asyncio.Future[None] | None = None) -> None:
        self.request, self.finished = request, finished
        self.reply = b""
        queued.append(self)
        begin_queued()

    def is_abandoned(self) -> bool:
        return self.finished is not None and self.finished.done()

    def result(self) -> Any:
        reply = json.loads(self.reply)
        if not reply["ok"]:
            raise RuntimeError(reply["error"])
        return reply.get("result")


tickets = itertools.count()
queued: collections.deque[Call] = collections.deque()
in_flight: dict[int, Call] = {}


def begin_queued() -> None:
    while queued and len(in_flight) < MAX_IN_FLIGHT:
        call = queued.popleft()
        if not call.is_abandoned():
            ticket = next(tickets)
            wit_world.begin_call(ticket, call.request)
            in_flight[ticket] = call


def wait(seconds: float | None) -> None:
    """Returns when one reply has been delivered, or the time is up."""
    if seconds == 0 and not in_flight:
        return
    answered = wit_world.next_reply(FOREVER if seconds is None else int(seconds * 1e9))
    if answered is not None:
        call = in_flight.pop(answered[0])
        call.reply = answered[1]
        if call.finished is not None and not call.is_abandoned():
            call.finished.set_result(None)
        begin_queued()


def encode(token: str, name: str, args: object, kwargs: object) -> bytes:
    fields = {"token": token, "helper": name, "args": args, "kwargs": kwargs}
    try:
        request = ENCODER.encode(fields).encode()
    except ValueError as error:
        raise TypeError(f"{name}() takes only JSON values: {error}") from None
    if len(request) > MAX_REQUEST_BYTES:
        raise RuntimeError("bridge_error:RequestTooLarge (the limit is 1 MiB)")
    return request


def sync_stub(token: str, name: str) -> Callable[..., Any]:
    def stub(*args: object, **kwargs: object) -> Any:
        call = Call(encode(token, name, args, kwargs))
        while not call.reply:
            wait(None)
        return call.result()

    stub.__name__ = stub.__qualname__ = name
    return stub


def async_stub(token: str, name: str) -> Callable[..., Any]:
    async def stub(*args: object, **kwargs: object) -> Any:
        finished = asyncio.get_running_loop().create_future()
        call = Call(encode(token, name, args, kwargs), finished)
        await finished
        return call.result()

    stub.__name__ = stub.__qualname__ = name
    return stub
