"""Follows a recipe's build to its end."""

from __future__ import annotations

from ._errors import BuildFailed, error_from
from ._execution import Decoders
from ._options import TextHandler, segment
from ._replies import Snapshot, parse
from ._response import Response
from ._session import Request, Session


async def follow_build(session: Session, id: str, on_log: TextHandler | None) -> Snapshot:
    path, offset, decoders = f"/v1/builds/{segment(id)}", 0, Decoders()

    def resume() -> Request:
        return Request("GET", f"{path}/log", query={"offset": offset, "follow": True})

    async def read(response: Response) -> bytes | None:
        return await response.chunk() or None

    # The log ends when the build does, so it is also the way to wait.
    log = session.follow(resume, read)
    try:
        async for chunk in log:
            offset += len(chunk)
            if on_log is not None and (text := decoders.text("log", chunk)):
                await session.transport.settle(on_log(text))
    finally:
        await log.aclose()
    build = await session.call("GET", path)
    if build["status"] == "succeeded":
        return parse(Snapshot, build["snapshot"])
    if build["status"] == "failed":
        raise error_from(build)
    raise BuildFailed(f"the build {id} is {build['status']}", "build_failed")
