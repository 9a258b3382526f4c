"""One daemon: its sandboxes, snapshots, pools, volumes and snippets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, Literal, TypeVar

from typing_extensions import Self, Unpack

from ._builds import follow_build
from ._execution import Execution
from ._methods import Mode, Remote, method
from ._options import (
    Callbacks,
    ForkOptions,
    LabelFilter,
    Lifetime,
    TextHandler,
    checked,
    given,
    label_query,
    segment,
)
from ._replies import Pool, RunResult, Snapshot, Volume, parse
from ._sandbox import AsyncSandbox, BaseSandbox, Sandbox
from ._session import Address, Session
from ._transport import Asyncio, Blocking

SandboxT = TypeVar("SandboxT", bound=BaseSandbox[Any, Any])


class BaseClient(Remote[Mode], Generic[Mode, SandboxT]):
    _transport_type: type[Mode]
    _sandbox_type: type[SandboxT]

    def __init__(self, url: str | None = None, token: str | None = None, *, retries: int = 5):
        """`url` and `token` default to WARMFORK_URL, or else loopback, and to WARMFORK_TOKEN."""
        address = Address(url)
        self._transport: Mode = self._transport_type(address.socket_path)
        super().__init__(Session(self._transport, address, token, retries), "/v1")

    @method
    async def fork(self, tag: str, **options: Unpack[ForkOptions]) -> SandboxT:
        """Makes a sandbox from a snapshot."""
        return (await self._fork(tag, 1, options))[0]

    @method
    async def fork_many(self, tag: str, n: int, **options: Unpack[ForkOptions]) -> list[SandboxT]:
        """Makes all `n`, or none."""
        return await self._fork(tag, n, options)

    @method
    async def sandbox(self, id: str) -> SandboxT:
        return self._sandbox(await self._call("GET", f"sandboxes/{segment(id)}"))

    @method
    async def sandboxes(self, labels: LabelFilter | None = None) -> list[SandboxT]:
        """Those that have all of `labels`, in which None matches any value."""
        return list(map(self._sandbox, await self._call("GET", "sandboxes", **label_query(labels))))

    @method
    async def delete_sandboxes(self, labels: LabelFilter) -> list[str]:
        """Needs at least one label, and gives the ids."""
        return list((await self._call("DELETE", "sandboxes", **label_query(labels)))["deleted"])

    @method
    async def build(
        self,
        recipe: str = "",
        *,
        tag: str | None = None,
        image: str | None = None,
        folder: str | None = None,
        rung: str | None = None,
        engine: str | None = None,
        no_cache: bool | None = None,
        replace: bool | None = None,
        on_log: TextHandler | None = None,
        idempotency_key: str | None = None,
    ) -> Snapshot:
        """Builds the text of a `warmfork.toml`, whose paths start at the server's `folder`."""
        body = given(recipe=recipe or None, tag=tag, image=image, folder=folder, rung=rung)
        body |= given(engine=engine, no_cache=no_cache, replace=replace)
        started = await self._session.create(f"{self._path}/builds", body, idempotency_key)
        return await follow_build(self._session, started["id"], on_log)

    @method
    async def snapshot(self, tag: str) -> Snapshot:
        return parse(Snapshot, await self._call("GET", f"snapshots/{segment(tag)}/info"))

    @method
    async def snapshots(self, labels: LabelFilter | None = None) -> list[Snapshot]:
        listed = await self._call("GET", "snapshots", **label_query(labels))
        return [parse(Snapshot, snapshot) for snapshot in listed]

    @method
    async def update_snapshot(self, tag: str, **changes: Unpack[Lifetime]) -> Snapshot:
        """`labels` replaces all of them; `ttl_secs` counts from now, and None removes it."""
        body = checked(changes, Lifetime)
        return parse(Snapshot, await self._call("PATCH", f"snapshots/{segment(tag)}", body))

    @method
    async def delete_snapshot(self, tag: str) -> None:
        """Its sandboxes and its branches are not harmed."""
        await self._call("DELETE", f"snapshots/{segment(tag)}")

    @method
    async def delete_snapshots(self, labels: LabelFilter) -> list[str]:
        """Needs at least one label, and gives the tags."""
        return list((await self._call("DELETE", "snapshots", **label_query(labels)))["deleted"])

    @method
    async def set_pool(self, tag: str, min: int, max: int | None = None) -> Pool:
        """Keeps `min` sandboxes of a snapshot ready, or up to `max` as demand grows."""
        body = given(min=min, max=max)
        return parse(Pool, await self._call("PUT", f"pools/{segment(tag)}", body))

    @method
    async def pools(self) -> list[Pool]:
        return [parse(Pool, pool) for pool in await self._call("GET", "pools")]

    @method
    async def delete_pool(self, tag: str) -> None:
        await self._call("DELETE", f"pools/{segment(tag)}")

    @method
    async def create_volume(
        self,
        name: str,
        *,
        size_mib: int | None = None,
        mode: Literal["sync", "async"] | None = None,
        max_loss_secs: int | None = None,
    ) -> Volume:
        """Makes an empty one, in a fleet."""
        body = given(name=name, size_mib=size_mib, mode=mode, max_loss_secs=max_loss_secs)
        return parse(Volume, await self._call("POST", "volumes", body))

    @method
    async def volume(self, name: str) -> Volume:
        return parse(Volume, await self._call("GET", f"volumes/{segment(name)}"))

    @method
    async def volumes(self) -> list[Volume]:
        return [parse(Volume, volume) for volume in await self._call("GET", "volumes")]

    @method
    async def fork_volume(self, source: str, name: str) -> Volume:
        """Makes another with all that `source` holds now, even while that is in use."""
        route = f"volumes/{segment(source)}/fork"
        return parse(Volume, await self._call("POST", route, {"name": name}))

    @method
    async def delete_volume(self, name: str) -> None:
        """No sandbox may have it. Its forks stay whole."""
        await self._call("DELETE", f"volumes/{segment(name)}")

    @method
    async def run(
        self,
        code: str,
        *,
        vars: Mapping[str, Any] | None = None,
        callbacks: Callbacks | None = None,
        sync_callbacks: Callbacks | None = None,
        snapshot_tag: str | None = None,
        preload: Sequence[str] | None = None,
        rung: str | None = None,
        min_isolation: str | None = None,
        timeout_secs: int | None = None,
        memory_mib: int | None = None,
    ) -> RunResult:
        """Runs Python once, in a child of its own, on the cheapest rung that can.

        The code awaits each of `callbacks`, and calls each of `sync_callbacks` plainly.
        """
        body = given(code=code, vars=vars, snapshot_tag=snapshot_tag, preload=preload, rung=rung)
        body |= given(min_isolation=min_isolation, timeout_secs=timeout_secs, memory_mib=memory_mib)
        execution = Execution(self._session, callbacks=callbacks, sync_callbacks=sync_callbacks)
        return parse(RunResult, await execution.run(f"{self._path}/run", body))

    async def _call(
        self, verb: str, route: str, body: Mapping[str, Any] | None = None, /, **query: object
    ) -> Any:
        return await self._session.call(verb, f"{self._path}/{route}", body, **query)

    async def _fork(self, tag: str, n: int, options: ForkOptions) -> list[SandboxT]:
        body = given(snapshot_tag=tag, n=n, **checked(options, ForkOptions))
        key = body.pop("idempotency_key", None)
        made = await self._session.create(f"{self._path}/sandboxes", body, key)
        return list(map(self._sandbox, made))

    def _sandbox(self, body: Mapping[str, Any]) -> SandboxT:
        return self._sandbox_type(self._session, body)


class Client(BaseClient[Blocking, Sandbox]):
    """A daemon's client, which threads may share."""

    _transport_type = Blocking
    _sandbox_type = Sandbox

    def close(self) -> None:
        """Closes its connections. Its sandboxes run on."""
        self._transport.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient[Asyncio, AsyncSandbox]):
    """A `Client` for asyncio, whose methods are awaited."""

    _transport_type = Asyncio
    _sandbox_type = AsyncSandbox

    async def close(self) -> None:
        """Closes its connections. Its sandboxes run on."""
        await self._transport.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
