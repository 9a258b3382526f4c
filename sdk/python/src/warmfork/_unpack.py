"""Reads a tar archive from a stream.

`tarfile` cannot be fed by a coroutine, and holds a header of any size in memory.
"""

from __future__ import annotations

import os
import tarfile
from collections.abc import Awaitable, Callable

from ._errors import warn
from ._target import Target, private, replacing, set_metadata, unsafe
from ._transport import Transport

_BLOCK = tarfile.BLOCKSIZE
_LONGEST_HEADER = 1 << 20
_LONG_FIELDS = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}


class Unpacker:
    def __init__(self, transport: Transport, read: Callable[[], Awaitable[bytes]]) -> None:
        self._offload = transport.offload
        self._read = read
        self._unread = memoryview(b"")

    async def unpack(self, folder: str) -> None:
        target = await self._offload(Target, folder)
        while entry := await self._next_entry():
            if entry.type in (tarfile.REGTYPE, tarfile.AREGTYPE):
                await self._write(await self._offload(target.place, entry.name), entry)
            elif entry.isdir():
                await self._offload(target.folder, entry.name, entry.mode, int(entry.mtime))
            elif entry.issym():
                await self._offload(target.symbolic_link, entry.name, entry.linkname)
            elif entry.islnk():
                await self._offload(target.hard_link, entry.name, entry.linkname)
            elif entry.isdev():
                warn(f"{entry.name!r} is left out: it is a device or a pipe")
            else:
                raise unsafe(f"{entry.name!r} is of the unknown type {entry.type!r}")
        # A download that fails breaks its connection, which may show only now.
        while await self._read():
            pass
        await self._offload(target.finish)

    async def _next_entry(self) -> tarfile.TarInfo | None:
        long: dict[str, bytes] = {}
        while any(block := await self._exactly(_BLOCK)):
            try:
                entry = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
                if entry.type in _LONG_FIELDS:
                    long[_LONG_FIELDS[entry.type]] = (await self._header(entry)).rstrip(b"\0")
                elif entry.type == tarfile.XHDTYPE:
                    long.update(_pax_fields(await self._header(entry)))
                else:
                    entry.name = os.fsdecode(long.get("path", entry.name))
                    entry.linkname = os.fsdecode(long.get("linkpath", entry.linkname))
                    entry.size = int(long.get("size", entry.size))
                    if entry.size < 0:
                        raise ValueError("a negative size")
                    return entry
            except (tarfile.HeaderError, ValueError) as error:
                raise unsafe(f"a header is malformed: {error}") from None
        return None

    async def _header(self, entry: tarfile.TarInfo) -> bytes:
        if not 0 <= entry.size <= _LONGEST_HEADER:
            raise ValueError(f"a size of {entry.size}")
        return (await self._exactly(entry.size + -entry.size % _BLOCK))[: entry.size]

    async def _write(self, path: str, entry: tarfile.TarInfo) -> None:
        with replacing(path) as draft:
            with open(draft, "xb", opener=private) as file:
                left = entry.size
                while left:
                    left -= await self._offload(file.write, await self._some(left))
            set_metadata(draft, entry.mode, int(entry.mtime))
        await self._exactly(-entry.size % _BLOCK)

    async def _some(self, most: int) -> memoryview:
        self._unread = self._unread or memoryview(await self._read())
        if not self._unread:
            raise unsafe("it ends too soon")
        taken, self._unread = self._unread[:most], self._unread[most:]
        return taken

    async def _exactly(self, count: int) -> bytes:
        data = bytearray()
        while len(data) < count:
            data += await self._some(count - len(data))
        return bytes(data)


def _pax_fields(records: bytes) -> dict[str, bytes]:
    """Each record is `LENGTH KEY=VALUE` and a newline, all counted in LENGTH."""
    fields, start = {}, 0
    while start < len(records):
        space = records.index(b" ", start)
        end = start + int(records[start:space])
        if not space < end <= len(records):
            raise ValueError("a record's length")
        key, _, value = records[space + 1 : end - 1].partition(b"=")
        if key in (b"path", b"linkpath", b"size"):
            fields[key.decode()] = value
        start = end
    return fields
