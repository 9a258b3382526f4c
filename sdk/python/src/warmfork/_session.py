"""Sends requests, and decides which may be sent again."""

from __future__ import annotations

import json
import os
import random
import re
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import httpx

from ._errors import ConnectionLost, WarmforkError, warn
from ._options import given, to_json
from ._response import Response, lost
from ._transport import Transport

T = TypeVar("T")

_DEFAULT_URL = "http://127.0.0.1:8889"
_FIRST_DELAY_SECS = 0.2
_LONGEST_DELAY_SECS = 30
# A stream that lasted this long was sound, even if it had nothing to say.
_SOUND_STREAM_SECS = 10


@dataclass
class Request:
    method: str
    path: str
    json: Mapping[str, Any] | None = None
    query: Mapping[str, Any] = field(default_factory=dict)
    # A function makes a streamed body anew for each attempt.
    content: bytes | Callable[[], Iterator[bytes]] | None = None
    idempotency_key: str | None = None

    @property
    def is_repeatable(self) -> bool:
        """Whether it does no harm by arriving twice."""
        return self.method == "GET" or self.idempotency_key is not None


class _Retries:
    """One call's allowance."""

    def __init__(self, transport: Transport, allowed: int) -> None:
        self._transport = transport
        self._allowed = allowed
        self._lost: WarmforkError | None = None
        self.used = 0

    async def wait(self, error: WarmforkError, at_least: float = 0) -> None:
        """Returns when it is time for the next attempt, or raises if there is to be none."""
        if error.code == "connection_lost":
            self._lost = error
        if self.used >= self._allowed or at_least > _LONGEST_DELAY_SECS:
            # `connection_failed` promises that no attempt arrived.
            raise self._lost if self._lost and error.code == "connection_failed" else error
        backoff = min(_FIRST_DELAY_SECS * 2**self.used, _LONGEST_DELAY_SECS)
        self.used += 1
        # Not the global generator, which the caller may have seeded for an experiment.
        await self._transport.sleep(at_least + backoff * random.SystemRandom().uniform(0.5, 1))


class Address:
    def __init__(self, url: str | None) -> None:
        self.text = (url or os.environ.get("WARMFORK_URL") or _DEFAULT_URL).rstrip("/")
        on_socket = re.fullmatch("unix:(?://)?(.+)", self.text)
        self.socket_path = on_socket[1] if on_socket else None
        self.base = "http://localhost" if on_socket else self.text
        if not self.base.startswith(("http://", "https://")):
            raise ValueError(
                f"the daemon's URL must begin with http:// or https://, or unix: {self.text}"
            )


class Session:
    def __init__(self, transport: Transport, address: Address, token: str | None, retries: int):
        self.transport = transport
        self._address = address
        # As read from a file, a token ends in a newline.
        token = (os.environ.get("WARMFORK_TOKEN", "") if token is None else token).strip()
        self._headers = {"User-Agent": "warmfork-python"}
        if token:
            self._headers["Authorization"] = f"Bearer {token}"
        self._retries = retries

    async def call(
        self, method: str, path: str, body: Mapping[str, Any] | None = None, /, **query: object
    ) -> Any:
        return await self.send(Request(method, path, body, query), Response.json)

    async def create(self, path: str, body: Mapping[str, Any], key: str | None = None) -> Any:
        request = Request("POST", path, body, idempotency_key=key or str(uuid.uuid4()))
        return await self.send(request, Response.json)

    async def send(self, request: Request, read: Callable[[Response], Awaitable[T]]) -> T:
        """`read` starts afresh if a repeatable request's reply is cut."""
        retries = _Retries(self.transport, self._retries)
        while True:
            response = await self._open(request, retries)
            try:
                return await read(response)
            except ConnectionLost as error:
                if not request.is_repeatable:
                    raise
                await retries.wait(error)
            finally:
                await response.close()

    async def follow(
        self, resume: Callable[[], Request], read: Callable[[Response], Awaitable[T | None]]
    ) -> AsyncGenerator[T, None]:
        """Yields what `read` gives until that is None. After a cut it asks `resume` again."""
        retries = _Retries(self.transport, self._retries)
        while True:
            response, opened = await self._open(resume(), retries), time.monotonic()
            try:
                while (item := await read(response)) is not None:
                    retries.used = 0
                    yield item
                return
            except ConnectionLost as error:
                if time.monotonic() - opened > _SOUND_STREAM_SECS:
                    retries.used = 0
                await retries.wait(error)
            finally:
                await response.close()

    async def _open(self, request: Request, retries: _Retries) -> Response:
        while True:
            try:
                response = await self._attempt(request)
                if response.status < 300:
                    return response
                try:
                    refusal = await response.error()
                finally:
                    await response.close()
            except ConnectionLost as error:
                if error.code != "connection_failed" and not request.is_repeatable:
                    raise
                await retries.wait(error)
                continue
            # These say that nothing was done, so any request may be sent again.
            if response.status != 429 and refusal.code != "too_many_branches":
                raise refusal
            asked = response.headers.get("Retry-After", "")
            await retries.wait(refusal, int(asked) if asked.isdecimal() else 0)

    async def _attempt(self, request: Request) -> Response:
        try:
            response = await self.transport.send(self._encode(request))
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            text = f"cannot connect to {self._address.text}: {error!r}"
            raise ConnectionLost(text, "connection_failed") from error
        except httpx.LocalProtocolError:
            # Its own text would quote the header, which may be the token.
            raise ValueError("the token or the idempotency key is not fit for a header") from None
        except httpx.TransportError as error:
            raise lost(repr(error)) from error
        for header in response.headers.get_list("Warning"):
            quoted = re.fullmatch(r'\d{3} \S+ "(.*)"', header)
            warn(re.sub(r"\\(.)", r"\1", quoted[1]) if quoted else header)
        return Response(self.transport, response)

    def _encode(self, request: Request) -> httpx.Request:
        headers, source = dict(self._headers), request.content
        content = self.transport.body(source()) if callable(source) else source
        if request.json is not None:
            headers["Content-Type"] = "application/json"
            text = json.dumps(request.json, ensure_ascii=False, allow_nan=False, default=to_json)
            content = text.encode()
        elif content is not None:
            headers["Content-Type"] = "application/octet-stream"
        if request.idempotency_key is not None:
            headers["Idempotency-Key"] = request.idempotency_key
        return self.transport.http.build_request(
            request.method,
            self._address.base + request.path,
            params=given(**request.query),
            headers=headers,
            content=content,
        )
