"""A reply's body, read as it comes."""

from __future__ import annotations

import json
from typing import Any

import httpx

from ._errors import ConnectionLost, WarmforkError, error_from
from ._transport import Transport


def lost(cause: object) -> ConnectionLost:
    return ConnectionLost(f"the connection to the daemon was lost: {cause}", "connection_lost")


class Response:
    def __init__(self, transport: Transport, response: httpx.Response) -> None:
        self.status = response.status_code
        self.headers = response.headers
        self._transport = transport
        self._response = response
        self._read = transport.reader(response)
        self._unread = bytearray()

    async def close(self) -> None:
        await self._transport.release(self._response)

    async def chunk(self) -> bytes:
        """Empty at the end."""
        try:
            return await self._read()
        except httpx.TransportError as error:
            raise lost(repr(error)) from error

    async def whole(self) -> bytes:
        chunks = []
        while chunk := await self.chunk():
            chunks.append(chunk)
        return b"".join(chunks)

    async def json(self) -> Any:
        # Even an empty body is read, or its connection could not be used again.
        body = await self.whole()
        return None if self.status == 204 else self._decode(body)

    async def event(self) -> Any:
        """The next line of a stream. Its reader stops at the last, so an end here is a cut."""
        searched = 0
        while (end := self._unread.find(b"\n", searched)) < 0:
            searched = len(self._unread)
            if not (chunk := await self.chunk()):
                raise lost("its reply ended before the last event")
            self._unread += chunk
        event = self._decode(bytes(self._unread[:end]))
        del self._unread[: end + 1]
        if event["event"] == "error":
            raise error_from(event)
        return event

    async def error(self) -> WarmforkError:
        body = await self.whole()
        try:
            return error_from(json.loads(body))
        except (ValueError, KeyError, TypeError):
            return self._foreign(body)

    def _decode(self, body: bytes) -> Any:
        try:
            return json.loads(body)
        except ValueError:
            raise self._foreign(body) from None

    def _foreign(self, body: bytes) -> WarmforkError:
        text = f"not a reply of warmfork's: HTTP {self.status}, {body[:200]!r}"
        return WarmforkError(text, "unexpected_reply")
