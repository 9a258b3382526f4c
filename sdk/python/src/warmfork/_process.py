"""Background processes."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from ._execution import Decoders
from ._methods import Mode, Remote, generator, method
from ._replies import Output, ProcessInfo, parse
from ._response import Response
from ._session import Request, Session
from ._transport import Asyncio, Blocking

# A long wait is made of short ones, each of which has its own retries.
_WAIT_SECS = 30


class BaseProcess(Remote[Mode]):
    def __init__(self, session: Session, sandbox_path: str, body: Mapping[str, Any]) -> None:
        self.info = parse(ProcessInfo, body)
        """As it was last seen."""
        self.id = self.info.id
        super().__init__(session, f"{sandbox_path}/processes/{self.id}")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.info.args}>"

    @method
    async def wait(self, timeout_secs: int | None = None) -> ProcessInfo:
        """Returns when it has ended, or with the status `running` after `timeout_secs`."""
        while True:
            step = _WAIT_SECS if timeout_secs is None else min(timeout_secs, _WAIT_SECS)
            body = await self._session.call("GET", self._path, wait_secs=step)
            self.info = parse(ProcessInfo, body)
            if timeout_secs is not None:
                timeout_secs -= step
            if self.info.status != "running" or timeout_secs == 0:
                return self.info

    @generator
    async def output(self, offset: int = 0, *, follow: bool = True) -> AsyncGenerator[Output, None]:
        """Its output from `offset` until it ends, or without `follow`, as far as there is any.

        A piece that starts beyond the end of the one before shows that the guest dropped some.
        """
        decoders = Decoders()

        def resume() -> Request:
            query = {"offset": offset, "follow": follow}
            return Request("GET", f"{self._path}/output", query=query)

        async def read(response: Response) -> Output | None:
            nonlocal offset
            while (event := await response.event())["event"] != "process":
                if event["event"] == "output":
                    stream, data = event["stream"], b64decode(event["data"])
                    offset = event["offset"] + len(data)
                    return Output(stream, event["offset"], data, decoders.text(stream, data))
            self.info = parse(ProcessInfo, event)
            return None

        pieces = self._session.follow(resume, read)
        try:
            async for piece in pieces:
                yield piece
        finally:
            await pieces.aclose()

    @method
    async def write(self, data: str | bytes = b"", *, close: bool = False) -> None:
        """Writes to its input, and with `close` then ends that."""
        content = data.encode() if isinstance(data, str) else data
        request = Request("POST", f"{self._path}/stdin", query={"close": close}, content=content)
        await self._session.send(request, Response.json)

    @method
    async def signal(self, signal: str | int = "TERM") -> None:
        await self._session.call("POST", f"{self._path}/signal", {"signal": signal})

    @method
    async def resize(self, rows: int, cols: int) -> None:
        await self._session.call("POST", f"{self._path}/resize", {"rows": rows, "cols": cols})

    @method
    async def delete(self) -> None:
        """Kills all that it started, and forgets it."""
        await self._session.call("DELETE", self._path)


class Process(BaseProcess[Blocking]):
    """A process that belongs to its sandbox, and outlives this handle."""


class AsyncProcess(BaseProcess[Asyncio]):
    """A `Process` whose methods are awaited."""
