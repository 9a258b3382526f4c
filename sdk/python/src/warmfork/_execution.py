"""Runs code to its result, passing on its output and answering its callbacks meanwhile."""

from __future__ import annotations

import asyncio
import codecs
import inspect
import logging
from base64 import b64decode
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

from ._errors import NotFound, WarmforkError
from ._options import Callbacks, TextHandler, segment
from ._response import Response
from ._session import Request, Session

_log = logging.getLogger("warmfork")


class Decoders:
    """Turns each stream's bytes into text, holding back a character until it is whole."""

    def __init__(self) -> None:
        new = partial(codecs.getincrementaldecoder("utf-8"), "replace")
        self._streams: defaultdict[str, codecs.IncrementalDecoder] = defaultdict(new)

    def text(self, stream: str, data: bytes, is_last: bool = False) -> str:
        return self._streams[stream].decode(data, is_last)


class Execution:
    def __init__(
        self,
        session: Session,
        *,
        on_stdout: TextHandler | None = None,
        on_stderr: TextHandler | None = None,
        callbacks: Callbacks | None = None,
        sync_callbacks: Callbacks | None = None,
    ) -> None:
        self._session = session
        self._handlers = {"stdout": on_stdout, "stderr": on_stderr}
        self._decoders = Decoders()
        self._functions = {**(callbacks or {}), **(sync_callbacks or {})}
        asked = {
            "stream": on_stdout is not None or on_stderr is not None,
            "callbacks": list(callbacks or ()),
            "sync_callbacks": list(sync_callbacks or ()),
        }
        # Any of these makes the reply a stream of events.
        self._fields = {name: value for name, value in asked.items() if value}

    async def run(self, path: str, body: Mapping[str, Any]) -> Any:
        request = Request("POST", path, {**body, **self._fields})
        return await self._session.send(request, self._read if self._fields else Response.json)

    async def _read(self, response: Response) -> Any:
        answers: set[asyncio.Task[None]] = set()
        try:
            while (event := await response.event())["event"] != "result":
                if event["event"] == "output":
                    await self._show(event["stream"], b64decode(event["data"]))
                elif event["event"] == "call":
                    await self._session.transport.beside(self._answer(event), answers)
        finally:
            for answer in answers:
                answer.cancel()
        for stream in self._handlers:
            await self._show(stream, b"", is_last=True)
        return event

    async def _show(self, stream: str, data: bytes, is_last: bool = False) -> None:
        handler = self._handlers.get(stream)
        if handler is not None and (text := self._decoders.text(stream, data, is_last)):
            await self._session.transport.settle(handler(text))

    async def _answer(self, call: Mapping[str, Any]) -> None:
        transport = self._session.transport
        try:
            function = partial(self._functions[call["name"]], *call["args"], **call["kwargs"])
            is_async = inspect.iscoroutinefunction(function)
            value = function() if is_async else await transport.offload(function)
            await self._send_answer(call, {"result": await transport.settle(value)})
        except Exception as error:
            # The code learns only the class: a message may hold what the sandbox must not see.
            _log.warning("the callback %s failed", call["name"], exc_info=True)
            try:
                await self._send_answer(call, {"error": type(error).__name__})
            except WarmforkError:
                _log.warning("that could not be reported, so its call will time out", exc_info=True)

    async def _send_answer(self, call: Mapping[str, Any], answer: Mapping[str, object]) -> None:
        try:
            await self._session.call("POST", f"/v1/calls/{segment(call['id'])}", answer)
        except NotFound:
            pass  # The code has stopped waiting, and its result says why.
