"""Never run: mypy checks here that each client's methods have that client's types."""

from collections.abc import AsyncGenerator, Generator

from typing_extensions import assert_type
from warmfork import AsyncClient, AsyncProcess, AsyncSandbox, Client, Output, Process, Sandbox


def blocking(client: Client) -> None:
    sandbox = assert_type(client.fork("tag", ttl_secs=1), Sandbox)
    process = assert_type(sandbox.spawn("true"), Process)
    assert_type(process.output(), Generator[Output, None, None])
    assert_type(sandbox.files.read("file"), bytes)
    sandbox.exec("true", timeout_secs="1")  # type: ignore[arg-type]


async def awaited(client: AsyncClient) -> None:
    sandbox = assert_type(await client.fork("tag", ttl_secs=1), AsyncSandbox)
    process = assert_type(await sandbox.spawn("true"), AsyncProcess)
    assert_type(process.output(), AsyncGenerator[Output, None])
    assert_type(await sandbox.files.read("file"), bytes)
    sandbox.delete()  # type: ignore[unused-coroutine]
