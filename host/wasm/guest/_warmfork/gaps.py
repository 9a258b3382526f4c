"""Notices, as a snippet runs, that it needs something that Linux has and this build has not.

The run ends there and then, so that the snippet cannot swallow the error and go on to a wrong
answer. The host does the same for whatever reaches the file system.
"""

from __future__ import annotations

import errno
import importlib
import sys
import types
from typing import Any, NoReturn

import wit_world

from . import foresight

FILE_NAME = "<string>"
IMPORT_MACHINERY = ("<frozen importlib", "/python/importlib/")
NOT_THE_SNIPPET = ("<frozen ", "/python/", "/0/")
INCOMPLETE_MODULES = ("hashlib", "os", "select", "signal", "socket", "time")
AUDITED = {
    "open": "files",
    "_thread.start_joinable_thread": "threads",
    "_thread.start_new_thread": "threads",
    "socket.__new__": "sockets",
    "socket.getaddrinfo": "sockets",
    "socket.gethostbyname": "sockets",
}


def report(what: str) -> NoReturn:
    line = None
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_filename == FILE_NAME:
            line = frame.f_lineno
        frame = frame.f_back
    wit_world.lacks(printable(what), line)


def printable(text: str) -> str:
    return text[:200].encode("utf-8", "backslashreplace").decode()


def is_snippet(frame: types.FrameType | None) -> bool:
    """The standard library probes for what is optional, and copes without it."""
    while frame and frame.f_code.co_filename.startswith(IMPORT_MACHINERY):
        frame = frame.f_back
    return frame is not None and not frame.f_code.co_filename.startswith(NOT_THE_SNIPPET)


def audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in AUDITED:
        if event == "open":
            if isinstance(arguments[0], int):
                return
            # The compiler looks for a file such as "<string>", to quote it in an error.
            if isinstance(arguments[0], str) and arguments[0].startswith("<"):
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", arguments[0])
        report(AUDITED[event])


class ImportWatcher:
    def find_spec(self, name: str, path: object = None, _target: object = None) -> None:
        if path is None and foresight.is_missing(name) and is_snippet(sys._getframe().f_back):
            report(f"the module {name}")


def watch_attributes(module: types.ModuleType) -> None:
    def missing(name: str) -> NoReturn:
        if not name.startswith("_") and is_snippet(sys._getframe().f_back):
            report(f"{module.__name__}.{name}")
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = missing


def behind(error: BaseException) -> str | None:
    """The gap that an uncaught exception comes from, if any."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        if what := directly_behind(error):
            return printable(what)
        if cause := error.__cause__ or error.__context__:
            pending.append(cause)
        if isinstance(error, BaseExceptionGroup):  # noqa: F821
            pending.extend(error.exceptions)
    return None


def directly_behind(error: BaseException) -> str | None:
    innermost = error.__traceback__
    while innermost and innermost.tb_next:
        innermost = innermost.tb_next
    in_library = innermost is not None and not is_snippet(innermost.tb_frame)
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"the module {error.name}"
    if isinstance(error, AttributeError) and isinstance(error.obj, types.ModuleType):
        if in_library and error.obj.__name__ in INCOMPLETE_MODULES:
            return f"{error.obj.__name__}.{error.name}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSYS, errno.ENOTSUP, errno.EBADF):
        return f"a system call ({error.strerror})"
    if isinstance(error, NotImplementedError) and in_library:
        return "a part of the standard library"
    if type(error) is OverflowError and any(sign in str(error) for sign in (" C ", "-sized")):
        return "64-bit sizes"
    if type(error) in (RecursionError, MemoryError) and "stack overflow" in str(error).lower():
        return "a deeper C stack"
    return None


def install() -> None:
    for name in INCOMPLETE_MODULES:
        watch_attributes(importlib.import_module(name))
    sys.meta_path.insert(0, ImportWatcher())
    sys.addaudithook(audit)
