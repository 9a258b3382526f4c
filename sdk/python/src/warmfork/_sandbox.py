"""One sandbox."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar

from typing_extensions import Self, Unpack

from ._errors import NotFound
from ._execution import Execution
from ._files import Files
from ._methods import Mode, Remote, method
from ._options import (
    Callbacks,
    Command,
    Network,
    SandboxLifetime,
    TextHandler,
    arguments,
    checked,
    given,
    segment,
)
from ._process import AsyncProcess, BaseProcess, Process
from ._replies import CellResult, ExecResult, Port, SandboxInfo, Snapshot, parse
from ._session import Session
from ._transport import Asyncio, Blocking

ProcessT = TypeVar("ProcessT", bound=BaseProcess[Any])


class BaseSandbox(Remote[Mode], Generic[Mode, ProcessT]):
    _process_type: type[ProcessT]

    def __init__(self, session: Session, body: Mapping[str, Any]) -> None:
        self.info = parse(SandboxInfo, body)
        """As it was last seen."""
        self.id = self.info.id
        super().__init__(session, f"/v1/sandboxes/{segment(self.id)}")
        self.files: Files[Mode] = Files(session, f"{self._path}/files")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @method
    async def exec(
        self,
        command: Command,
        *,
        user: str | None = None,
        workdir: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: str | bytes | None = None,
        timeout_secs: int | None = None,
        max_output_bytes: int | None = None,
        on_stdout: TextHandler | None = None,
        on_stderr: TextHandler | None = None,
    ) -> ExecResult:
        """Runs text with `/bin/sh -c`, or a list with no shell. Whatever it does is a result."""
        body = given(
            args=arguments(command),
            user=user,
            workdir=workdir,
            env=env,
            timeout_secs=timeout_secs,
            max_output_bytes=max_output_bytes,
        )
        if isinstance(stdin, str):
            body["stdin"] = stdin
        elif stdin is not None:
            body["stdin_base64"] = b64encode(stdin).decode()
        execution = Execution(self._session, on_stdout=on_stdout, on_stderr=on_stderr)
        return parse(ExecResult, await execution.run(f"{self._path}/exec", body))

    @method
    async def cell(
        self,
        code: str,
        *,
        timeout_secs: int | None = None,
        max_output_bytes: int | None = None,
        on_stdout: TextHandler | None = None,
        on_stderr: TextHandler | None = None,
        callbacks: Callbacks | None = None,
        sync_callbacks: Callbacks | None = None,
    ) -> CellResult:
        """Runs code in the warm interpreter, whose names stay.

        The code awaits each of `callbacks`, and calls each of `sync_callbacks` plainly.
        """
        execution = Execution(
            self._session,
            on_stdout=on_stdout,
            on_stderr=on_stderr,
            callbacks=callbacks,
            sync_callbacks=sync_callbacks,
        )
        body = given(code=code, timeout_secs=timeout_secs, max_output_bytes=max_output_bytes)
        return parse(CellResult, await execution.run(f"{self._path}/cells", body))

    @method
    async def interrupt(self) -> None:
        """Raises `KeyboardInterrupt` in the cell that runs."""
        await self._session.call("POST", f"{self._path}/interrupt")

    @method
    async def spawn(
        self,
        command: Command,
        *,
        stdin: bool = False,
        pty: tuple[int, int] | None = None,
        user: str | None = None,
        workdir: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout_secs: int | None = None,
        max_output_bytes: int | None = None,
        hold_output: bool = False,
        idempotency_key: str | None = None,
    ) -> ProcessT:
        """Starts a background process. `stdin` keeps its input open; `pty` is (rows, columns).

        With `hold_output` it waits for a reader, as at a pipe, and none of its output is dropped.
        """
        body = given(args=arguments(command), user=user, workdir=workdir, env=env)
        body |= given(timeout_secs=timeout_secs, max_output_bytes=max_output_bytes)
        body |= given(hold_output=hold_output or None)
        body |= given(stdin=stdin or None, pty=pty and {"rows": pty[0], "cols": pty[1]})
        path = f"{self._path}/processes"
        return self._process(await self._session.create(path, body, idempotency_key))

    @method
    async def process(self, id: int) -> ProcessT:
        return self._process(await self._session.call("GET", f"{self._path}/processes/{id:d}"))

    @method
    async def processes(self) -> list[ProcessT]:
        return list(map(self._process, await self._session.call("GET", f"{self._path}/processes")))

    @method
    async def expose(self, port: int, *, host_port: int | None = None) -> Port:
        """Has the daemon's host listen for a port on the sandbox's loopback."""
        body = given(port=port, host_port=host_port)
        return parse(Port, await self._session.create(f"{self._path}/ports", body))

    @method
    async def unexpose(self, port: int) -> None:
        await self._session.call("DELETE", f"{self._path}/ports/{port:d}")

    @method
    async def set_network(self, network: Network) -> SandboxInfo:
        """Replaces the whole policy, and cuts the connections that it no longer allows."""
        return await self._see("PUT", "/network", network)

    @method
    async def update(self, **changes: Unpack[SandboxLifetime]) -> SandboxInfo:
        """`labels` replaces all of them, `ttl_secs` counts from now, and None removes a time."""
        return await self._see("PATCH", "", checked(changes, SandboxLifetime))

    @method
    async def refresh(self) -> SandboxInfo:
        return await self._see("GET", "")

    @method
    async def branch(
        self,
        tag: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        ttl_secs: int | None = None,
        durable: bool | None = None,
        allow_secrets: bool | None = None,
        idempotency_key: str | None = None,
    ) -> Snapshot:
        """Takes a snapshot, which outlives this sandbox. The sandbox runs on."""
        body = given(
            tag=tag, labels=labels, ttl_secs=ttl_secs, durable=durable, allow_secrets=allow_secrets
        )
        path = f"{self._path}/branch"
        return parse(Snapshot, await self._session.create(path, body, idempotency_key))

    @method
    async def rollback(self, tag: str) -> SandboxInfo:
        """Gives it a snapshot's memory, disk and processes, under the same id."""
        return await self._see("POST", "/rollback", {"tag": tag})

    @method
    async def pause(self) -> SandboxInfo:
        return await self._see("POST", "/pause")

    @method
    async def resume(self) -> SandboxInfo:
        return await self._see("POST", "/resume")

    @method
    async def delete(self) -> None:
        """Returns when nothing of it is left. It may be gone already, as by its time to live."""
        with suppress(NotFound):
            await self._session.call("DELETE", self._path)

    def _process(self, body: Mapping[str, Any]) -> ProcessT:
        return self._process_type(self._session, self._path, body)

    async def _see(
        self, verb: str, route: str, body: Mapping[str, Any] | None = None
    ) -> SandboxInfo:
        self.info = parse(SandboxInfo, await self._session.call(verb, self._path + route, body))
        return self.info


class Sandbox(BaseSandbox[Blocking, Process]):
    """A sandbox, which `with` deletes at its end."""

    _process_type = Process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()


class AsyncSandbox(BaseSandbox[Asyncio, AsyncProcess]):
    """A sandbox, which `async with` deletes at its end."""

    _process_type = AsyncProcess

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.delete()
