"""A sandbox's files."""

from __future__ import annotations

import builtins
import os
import stat
from collections.abc import Callable, Iterator
from functools import partial
from typing import Union

from ._errors import Conflict, NotFound
from ._methods import Mode, Remote, method
from ._options import given
from ._pack import pack, read_file
from ._replies import FileInfo, parse
from ._response import Response
from ._session import Request
from ._target import PERMISSIONS, private, replacing
from ._unpack import Unpacker

LocalPath = Union[str, "os.PathLike[str]"]


def _octal(mode: int | None) -> str | None:
    return None if mode is None else f"{mode:o}"


class Files(Remote[Mode]):
    """A relative path starts in the snapshot's working directory. Writes make missing parents."""

    @method
    async def read(self, path: str, *, user: str | None = None) -> bytes:
        return await self._session.send(self._get("", path, user), Response.whole)

    @method
    async def read_text(self, path: str, *, user: str | None = None) -> str:
        return (await self._session.send(self._get("", path, user), Response.whole)).decode()

    @method
    async def write(
        self, path: str, data: str | bytes, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Without `mode`, a file keeps its own, and a new one has 0o644."""
        await self._put("", path, data.encode() if isinstance(data, str) else data, mode, user)

    @method
    async def upload(self, local: LocalPath, path: str, *, user: str | None = None) -> None:
        """Streams a file to `path`, or what a folder holds into `path`, with modes and links."""
        local = os.fspath(local)
        mode = os.stat(local).st_mode
        if stat.S_ISDIR(mode):
            await self._put("/archive", path, partial(pack, local), None, user)
        else:
            await self._put("", path, partial(read_file, local), stat.S_IMODE(mode), user)

    @method
    async def download(self, path: str, local: LocalPath, *, user: str | None = None) -> None:
        """Streams a file to `local`, or what a folder holds into `local`, with modes.

        Setuid bits, devices, pipes and links that may lead out of `local` are left out.
        """
        local, transport = os.path.abspath(local), self._session.transport

        async def save_folder(response: Response) -> None:
            await Unpacker(transport, response.chunk).unpack(local)

        async def save_file(response: Response) -> None:
            os.makedirs(os.path.dirname(local), exist_ok=True)
            with replacing(local) as draft, open(draft, "xb", opener=private) as file:
                while chunk := await response.chunk():
                    await transport.offload(file.write, chunk)
                os.chmod(draft, int(response.headers["Warmfork-Mode"], 8) & PERMISSIONS)

        if await self._is_folder(path, user):
            await self._session.send(self._get("/archive", path, user), save_folder)
        else:
            await self._session.send(self._get("", path, user), save_file)

    @method
    async def stat(self, path: str, *, user: str | None = None) -> FileInfo:
        """Describes a link itself, and not what it leads to."""
        return await self._stat(path, user)

    @method
    async def list(self, path: str = ".", *, user: str | None = None) -> builtins.list[FileInfo]:
        entries = await self._session.send(self._get("/list", path, user), Response.json)
        return [parse(FileInfo, entry) for entry in entries]

    @method
    async def move(self, source: str, target: str, *, user: str | None = None) -> None:
        body = {"from": source, **given(to=target, user=user)}
        await self._session.call("POST", f"{self._path}/move", body)

    @method
    async def mkdir(self, path: str, *, mode: int | None = None, user: str | None = None) -> None:
        body = given(path=path, mode=_octal(mode), user=user)
        await self._session.call("POST", f"{self._path}/mkdir", body)

    @method
    async def remove(self, path: str, *, recursive: bool = False, user: str | None = None) -> None:
        await self._session.call("DELETE", self._path, path=path, recursive=recursive, user=user)

    def _get(self, route: str, path: str, user: str | None) -> Request:
        return Request("GET", self._path + route, query={"path": path, "user": user})

    async def _put(
        self,
        route: str,
        path: str,
        content: bytes | Callable[[], Iterator[bytes]],
        mode: int | None,
        user: str | None,
    ) -> None:
        query = {"path": path, "mode": _octal(mode), "user": user}
        request = Request("PUT", self._path + route, query=query, content=content)
        await self._session.send(request, Response.whole)

    async def _stat(self, path: str, user: str | None) -> FileInfo:
        request = self._get("/stat", path, user)
        return parse(FileInfo, await self._session.send(request, Response.json))

    async def _is_folder(self, path: str, user: str | None) -> bool:
        kind = (await self._stat(path, user)).kind
        if kind != "link":
            return kind == "folder"
        try:
            return (await self._stat(f"{path}/.", user)).kind == "folder"
        except (Conflict, NotFound):
            return False
