"""Output goes to the host as it is written, so that it survives any ending."""

from __future__ import annotations

import io
import sys
from typing import Any

import wit_world

CHUNK_BYTES = 1 << 20


class Channel(io.BufferedIOBase):
    def __init__(self, number: int, name: str) -> None:
        self.number, self.name, self.room = number, name, 0

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.number + 1

    def write(self, data: Any) -> int:
        if type(data) is not bytes:
            data = memoryview(data).tobytes()
        kept = data[: self.room]
        self.room -= len(kept)
        for start in range(0, len(kept), CHUNK_BYTES):
            wit_world.emit(self.number, kept[start : start + CHUNK_BYTES])
        return len(data)


STDOUT, STDERR, VALUE = Channel(0, "<stdout>"), Channel(1, "<stderr>"), Channel(2, "<value>")


def allow(room: int) -> None:
    STDOUT.room = STDERR.room = VALUE.room = room


def flush() -> None:
    """A snippet may have put buffered streams in place of ours."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except Exception:
            pass


def install() -> None:
    for name, channel in ("stdout", STDOUT), ("stderr", STDERR):
        text = io.TextIOWrapper(channel, "utf-8", "backslashreplace", write_through=True)
        vars(sys).update({name: text, f"__{name}__": text})
