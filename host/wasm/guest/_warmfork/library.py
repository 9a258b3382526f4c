"""The standard library, for an interpreter that has no files.

It is compiled into one archive when the image is made. The index stays in the image, and the host
serves ranges of the archive.
"""

from __future__ import annotations

import linecache
import marshal
import os
import sys
import types
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source
from typing import Any

import wit_world

ROOT = "/python/"
LEFT_OUT = {"ensurepip", "idlelib", "tkinter", "turtledemo", "venv", "__pycache__"}

# By file name: the offset, the length of the bytecode, and that of the source after it.
ranges: dict[str, tuple[int, int, int]] = {}


def pack(archive_name: str) -> None:
    with open(archive_name, "wb") as archive:
        for folder, subfolders, names in os.walk(ROOT):
            subfolders[:] = sorted(set(subfolders) - LEFT_OUT)
            for name in sorted(names):
                if name.endswith(".py"):
                    path = os.path.join(folder, name)
                    with open(path, "rb") as file:
                        source = file.read()
                    code = marshal.dumps(compile(source, path, "exec", dont_inherit=True))
                    ranges[path] = archive.tell(), len(code), len(source)
                    archive.write(code + source)


def file_of(module: str) -> str | None:
    stem = ROOT + module.replace(".", "/")
    return next((path for path in (stem + "/__init__.py", stem + ".py") if path in ranges), None)


class Importer:
    def find_spec(self, name: str, _path: object = None, _target: object = None) -> Any:
        path = file_of(name)
        if path is None:
            return None
        loader: Any = self
        spec = ModuleSpec(name, loader, origin=path, is_package=path.endswith("/__init__.py"))
        spec.has_location = True
        return spec

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        offset, length, _ = ranges[vars(module)["__file__"]]
        exec(marshal.loads(wit_world.read_library(offset, length)), vars(module))


def remember_source(path: str, source: str) -> list[str]:
    lines = source.splitlines(True)
    linecache.cache[path] = (len(source), None, lines, path)
    return lines


def load_lines(path: str, _globals: object = None) -> list[str]:
    if path not in ranges:
        return []
    offset, code_length, length = ranges[path]
    source = wit_world.read_library(offset + code_length, length)
    return remember_source(path, decode_source(source))


def install() -> None:
    sys.meta_path[sys.meta_path.index(PathFinder)] = Importer()
    sys.path[:] = [""]
    sys.path_importer_cache.clear()
    linecache.clearcache()
    vars(linecache).update(updatecache=load_lines)
