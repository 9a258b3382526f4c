"""The stubs through which code calls its caller's functions. The host checks every request."""

from __future__ import annotations

import _thread
import collections
import importlib
import json
import os
from typing import Any, Callable

MAX_REQUEST_BYTES = 1 << 20
MAX_IN_FLIGHT = 16
TOO_LARGE = "bridge_error:RequestTooLarge (the limit is 1 MiB)"
DISCONNECTED = b'{"ok": false, "error": "bridge_error:Disconnected"}'

Waiter = Callable[[bytes], object]


def plain(value: Any) -> Any:
    """Turn a numpy value into Python's own, and refuse anything else."""
    if hasattr(value, "dtype") and hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a callback takes only JSON values, not {type(value).__name__}")


def unwrap(reply: bytes) -> Any:
    decoded = json.loads(reply)
    if not decoded["ok"]:
        raise RuntimeError(decoded["error"])
    return decoded["result"]


class Caller:
    """The callbacks of one call."""

    def __init__(self, token: str, send: Callable[[bytes, bytes], None]) -> None:
        self.token, self.send, self.pid = token, send, os.getpid()
        self.lock = _thread.allocate_lock()
        self.issued = 0
        self.waiters: dict[bytes, Waiter] = {}
        self.queued: collections.deque[tuple[bytes, bytes]] = collections.deque()
        self.is_open = True

    def ask(self, name: str, args: object, kwargs: object, waiter: Waiter) -> None:
        fields = {"token": self.token, "helper": name, "args": args, "kwargs": kwargs}
        try:
            text = json.dumps(fields, allow_nan=False, ensure_ascii=False, default=plain)
            request = text.encode()
        except ValueError as error:
            raise TypeError(f"a callback takes only JSON values: {error}") from None
        if len(request) > MAX_REQUEST_BYTES:
            raise RuntimeError(TOO_LARGE)
        # A forked process shares the lane, but would never be given its answer.
        if os.getpid() != self.pid:
            unwrap(DISCONNECTED)
        with self.lock:
            if not self.is_open:
                unwrap(DISCONNECTED)
            self.issued += 1
            number = self.issued.to_bytes(8, "little")
            self.waiters[number] = waiter
            if len(self.waiters) > MAX_IN_FLIGHT:
                self.queued.append((number, request))
                return
        self.send(number, request)

    def answer(self, number: bytes, reply: bytes) -> None:
        with self.lock:
            waiter = self.waiters.pop(number, None)
            following = self.queued.popleft() if waiter and self.queued else None
        if waiter:
            waiter(reply)
        if following:
            self.send(*following)

    def close(self) -> None:
        with self.lock:
            waiters, self.waiters, self.is_open = self.waiters, {}, False
        for waiter in waiters.values():
            waiter(DISCONNECTED)


class Bridge:
    def __init__(self, send: Callable[[int, bytes, bytes], None], tickets: dict[int, int]) -> None:
        """`tickets` says which call each thread is running."""
        self.send, self.tickets = send, tickets
        self.callers: dict[int, Caller] = {}

    def open(self, ticket: int, context: bytes) -> dict[str, Any]:
        """Return the globals that a call's context gives it."""
        decoded = json.loads(context)
        caller = Caller(decoded["token"], lambda *message: self.send(ticket, *message))
        self.callers[ticket] = caller
        names: dict[str, Any] = decoded["vars"]
        for form, make in ("async", self.async_stub), ("sync", self.sync_stub):
            for name in decoded[form]:
                names[name] = stub = make(name, caller)
                stub.__name__ = stub.__qualname__ = name
        return names

    def close(self, ticket: int) -> None:
        caller = self.callers.pop(ticket, None)
        if caller and caller.pid == os.getpid():
            caller.close()

    def answer(self, ticket: int, fields: list[bytes]) -> None:
        caller = self.callers.get(ticket)
        if not fields:
            self.close(ticket)
        elif caller:
            caller.answer(*fields)

    def current(self, installer: Caller) -> Caller:
        """Calls share their globals, so a stub may be another call's."""
        ticket = self.tickets.get(_thread.get_ident())
        caller = installer if ticket is None else self.callers.get(ticket)
        if caller is None:
            raise RuntimeError("bridge_error:Disconnected")
        return caller

    def sync_stub(self, name: str, installer: Caller) -> Callable[..., Any]:
        def stub(*args: object, **kwargs: object) -> Any:
            replies: list[bytes] = []
            answered = _thread.allocate_lock()
            answered.acquire()

            def deliver(reply: bytes) -> None:
                replies.append(reply)
                answered.release()

            self.current(installer).ask(name, args, kwargs, deliver)
            answered.acquire()
            return unwrap(replies[0])

        return stub

    def async_stub(self, name: str, installer: Caller) -> Callable[..., Any]:
        async def stub(*args: object, **kwargs: object) -> Any:
            loop = importlib.import_module("asyncio").get_running_loop()
            future = loop.create_future()

            def deliver(reply: bytes) -> None:
                try:
                    loop.call_soon_threadsafe(lambda: future.done() or future.set_result(reply))
                except RuntimeError:
                    # The loop has closed, so nobody waits.
                    pass

            self.current(installer).ask(name, args, kwargs, deliver)
            return unwrap(await future)

        return stub
