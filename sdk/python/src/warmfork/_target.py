"""Writes what a sandbox sent to the local disk. None of it is trusted."""

from __future__ import annotations

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ._errors import UnsafeArchive, warn

# No setuid, setgid or sticky bit.
PERMISSIONS = 0o777


def unsafe(reason: str) -> UnsafeArchive:
    return UnsafeArchive(f"the sandbox's archive is refused: {reason}", "unsafe_archive")


@contextmanager
def replacing(path: str) -> Iterator[str]:
    """Gives a name at which to make what then replaces `path`.

    So a link at `path` is never written through, and a failure leaves what was there.
    """
    draft = os.path.join(os.path.dirname(path), f".warmfork-{uuid.uuid4().hex}")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft)


def private(path: str, flags: int) -> int:
    """An opener for a draft, which nobody else may read before it has its own mode."""
    return os.open(path, flags, 0o600)


class Target:
    """A folder that entries cannot leave: no path in it is followed through a link."""

    def __init__(self, root: str) -> None:
        os.makedirs(root, exist_ok=True)
        self._root = root
        self._folders: dict[str, tuple[int, int]] = {}

    def place(self, name: str) -> str:
        """The path for an entry that is not a folder, whose parents it makes."""
        parts = _parts(name)
        if not parts:
            raise unsafe(f"{name!r} would replace the target")
        return os.path.join(self._enter(parts[:-1]), parts[-1])

    def folder(self, name: str, mode: int, modified: int) -> None:
        # The target's own mode is the caller's to choose.
        if parts := _parts(name):
            path = self._enter(parts)
            os.chmod(path, mode & PERMISSIONS | stat.S_IRWXU)
            self._folders[path] = (mode, modified)

    def symbolic_link(self, name: str, to: str) -> None:
        path = self.place(name)
        if not _stays_inside(to, depth=len(_parts(name)) - 1):
            warn(f"the link {name!r} is left out: {to!r} may be outside the folder")
            return
        with replacing(path) as draft:
            os.symlink(to, draft)

    def hard_link(self, name: str, to: str) -> None:
        source = self.place(to)
        # A second name for a symbolic link would lead elsewhere than the first.
        if os.path.islink(source) or not os.path.isfile(source):
            raise unsafe(f"{name!r} is a hard link to {to!r}, which is not a file")
        with replacing(self.place(name)) as draft:
            os.link(source, draft)

    def finish(self) -> None:
        """Folders get their modes last, and deepest first, since those may forbid writing."""
        for path, (mode, modified) in sorted(self._folders.items(), reverse=True):
            set_metadata(path, mode, modified)

    def _enter(self, parts: list[str]) -> str:
        path = self._root
        for part in parts:
            path = os.path.join(path, part)
            with suppress(FileExistsError):
                os.mkdir(path)
            if not stat.S_ISDIR(os.lstat(path).st_mode):
                raise unsafe(f"it would write through {path!r}, which is not a folder")
        return path


def set_metadata(path: str, mode: int, modified: int) -> None:
    with suppress(OverflowError):
        os.utime(path, (modified, modified))
    os.chmod(path, mode & PERMISSIONS)


def _is_plain(part: str) -> bool:
    """Whether it names one entry of a folder, on Windows too."""
    return part != ".." and "\0" not in part and os.path.basename(part) == part


def _parts(name: str) -> list[str]:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or not all(map(_is_plain, parts)):
        raise unsafe(f"{name!r} is outside the folder")
    return parts


def _stays_inside(to: str, depth: int) -> bool:
    """Allows `..` only at the start: after a name that is itself a link, it could lead anywhere."""
    parts = [part for part in to.split("/") if part not in ("", ".")]
    climbs = parts.count("..")
    is_relative = to != "" and not to.startswith("/")
    return is_relative and climbs <= depth and all(map(_is_plain, parts[climbs:]))
