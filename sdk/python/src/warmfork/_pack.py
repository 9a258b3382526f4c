"""Local files and folders as streams of bytes."""

from __future__ import annotations

import os
import stat
import tarfile
from collections.abc import Iterator

from ._errors import warn

_CHUNK_BYTES = 1 << 20


def read_file(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def pack(folder: str) -> Iterator[bytes]:
    """A tar archive of what `folder` holds. Small entries share a chunk."""
    chunk = bytearray()
    for piece in _entries(folder, ""):
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk) + bytes(2 * tarfile.BLOCKSIZE)


def _entries(folder: str, prefix: str) -> Iterator[bytes]:
    for name in sorted(os.listdir(folder)):
        path, entry = os.path.join(folder, name), tarfile.TarInfo(prefix + name)
        status = os.lstat(path)
        entry.mode, entry.mtime = stat.S_IMODE(status.st_mode), max(0, int(status.st_mtime))
        if stat.S_ISDIR(status.st_mode):
            entry.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(status.st_mode):
            entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            entry.size = status.st_size
        else:
            warn(f"{path!r} is left out: it is not a file, a folder or a link")
            continue
        # GNU's format carries a name that is not UTF-8 as it is.
        yield entry.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
        if entry.isdir():
            yield from _entries(path, f"{prefix}{name}/")
        elif entry.isfile():
            yield from _content(path, entry.size)


def _content(path: str, size: int) -> Iterator[bytes]:
    """Exactly the `size` that its header gave, even if the file has grown since."""
    with open(path, "rb") as file:
        left = size
        while left:
            if not (chunk := file.read(min(left, _CHUNK_BYTES))):
                raise OSError(f"{path!r} shrank while it was read")
            left -= len(chunk)
            yield chunk
    yield bytes(-size % tarfile.BLOCKSIZE)
