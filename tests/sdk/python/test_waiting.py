"""Where the two clients differ: in how they wait."""

from __future__ import annotations

import asyncio
import threading

import pytest
from support import PATIENCE, TAG
from warmfork import AsyncClient, Client


def test_callbacks_overlap() -> None:
    meeting = threading.Barrier(2, timeout=PATIENCE)

    async def main() -> str | None:
        async with AsyncClient() as client, await client.fork(TAG) as sandbox:
            code = "import asyncio\nsorted(await asyncio.gather(meet(), meet()))"
            return (await sandbox.cell(code, callbacks={"meet": meeting.wait})).result

    assert asyncio.run(main()) == "[0, 1]"


def test_calls_overlap_and_can_be_cancelled() -> None:
    async def main() -> None:
        async with AsyncClient() as client, await client.fork(TAG) as sandbox:
            begun = asyncio.Event()
            slow = sandbox.exec("echo; sleep 600", on_stdout=lambda _: begun.set())
            task = asyncio.create_task(slow)
            await begun.wait()
            assert (await sandbox.exec("echo beside")).stdout == "beside\n"
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert (await sandbox.exec("echo after")).stdout == "after\n"

    asyncio.run(main())


def test_the_sync_client_works_in_a_running_loop() -> None:
    async def answer() -> int:
        await asyncio.sleep(0)
        return 42

    async def notebook() -> None:
        with Client() as client, client.fork(TAG) as sandbox:
            assert sandbox.cell("await answer()", callbacks={"answer": answer}).result == "42"
            assert [piece.text for piece in sandbox.spawn("printf a").output()] == ["a"]

    asyncio.run(notebook())


def test_silence_is_no_timeout() -> None:
    with Client() as client, client.fork(TAG) as sandbox:
        # Longer than httpx waits by default.
        assert sandbox.exec("sleep 6", timeout_secs=PATIENCE).ok
