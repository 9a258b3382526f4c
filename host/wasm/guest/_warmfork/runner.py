"""Runs one snippet. Every object that this touches dirties a page, so the path stays short."""

from __future__ import annotations

import ast
import atexit
import json
import os
import sys
import traceback
import types
from typing import Any, NoReturn

import wit_world

from . import callbacks, event_loop, foresight, gaps, library, streams
from .gaps import FILE_NAME

CO_COROUTINE = 0x80
AWAIT = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT


def reset() -> None:
    sys.modules["__main__"] = types.ModuleType("__main__")


def compile_snippet(source: str, wants_value: bool) -> tuple[types.CodeType, types.CodeType | None]:
    """Gives the statements and, if it is wanted, the last expression apart from them."""
    if not wants_value:
        return compile(source, FILE_NAME, "exec", AWAIT, True), None
    tree: Any = compile(source, FILE_NAME, "exec", AWAIT | ast.PyCF_ONLY_AST, True)
    last = None
    if tree.body and isinstance(tree.body[-1], ast.Expr):
        last = compile(ast.Expression(tree.body.pop().value), FILE_NAME, "eval", AWAIT, True)
    return compile(tree, FILE_NAME, "exec", AWAIT, True), last


def evaluate(code: types.CodeType, names: dict[str, Any]) -> object:
    value = eval(code, names)
    if code.co_flags & CO_COROUTINE:
        return event_loop.TOP_LEVEL.run_until_complete(value)
    return value


def execute(source: str, context: dict[str, Any], wants_value: bool) -> None:
    library.remember_source(FILE_NAME, source)
    statements, last = compile_snippet(source, wants_value)
    codes = [statements, last] if last else [statements]
    if gap := foresight.predict(codes, context["async"] + context["sync"]):
        gaps.report(gap)

    names = vars(sys.modules["__main__"])
    names.update(context["vars"])
    for name in context["async"]:
        names[name] = callbacks.async_stub(context["token"], name)
    for name in context["sync"]:
        names[name] = callbacks.sync_stub(context["token"], name)
    try:
        evaluate(statements, names)
        if last:
            streams.VALUE.write(encode(repr(evaluate(last, names)), streams.VALUE.room))
    finally:
        atexit._run_exitfuncs()
        streams.flush()


def encode(text: str, limit: int) -> bytes:
    return text[:limit].encode("utf-8", "backslashreplace")


def end_with(error: BaseException) -> NoReturn:
    if isinstance(error, SystemExit) and isinstance(error.code, (int, type(None))):
        wit_world.exited((error.code or 0) & 0xFF)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != FILE_NAME:
        frames = frames.tb_next
    line = frames.tb_lineno if frames else getattr(error, "lineno", None)
    if not isinstance(line, int) or not 0 < line < 1 << 31:
        line = None
    if gap := gaps.behind(error):
        wit_world.lacks(gap, line)
    try:
        message = str(error)
        report = "".join(traceback.format_exception(type(error), error, frames))
    except Exception:
        message = report = "<unprintable>"
    wit_world.raised(
        encode(type(error).__name__, 256).decode(),
        encode(message, 16 << 10).decode(),
        encode(report[-8192:], 8192).decode(),
        line,
    )


def run(source: str, context: str, wants_value: bool, room: int) -> None:
    streams.allow(room)
    try:
        execute(source, json.loads(context), wants_value)
    except BaseException as error:
        try:
            end_with(error)
        finally:
            # Describing the error failed, for want of memory as a rule. The host knows if so.
            os.abort()
