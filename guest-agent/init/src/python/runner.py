"""The warm interpreter: runs the guest agent's calls. `lane.rs` describes the messages.

Every object that a call touches dirties a page in each child, so the common path stays short.
"""

from __future__ import annotations

import _thread
import ast
import atexit
import gc
import importlib
import importlib.util
import itertools
import linecache
import os
import random
import signal
import struct
import sys
import threading
import traceback
import types
from typing import Any, Callable, TextIO

from warmfork_bridge import Bridge

MAIN_LANE, SIDE_LANE = 3, 4
WARM, EVAL, RENEW, INTERRUPT, OUTPUT, DONE, RAISED, CALLBACK, ANSWER, SET_VARIABLES = range(1, 11)
ENTER = 11
STDOUT, STDERR, VALUE, DISPLAY = b"1", b"2", b"3", b"4"
INTERRUPT_SIGNAL = 44
HEADER = struct.Struct("<IBQ")
LENGTH = struct.Struct("<I")
CHUNK_BYTES = 32 << 10
EVAL_NAME = "<string>"
CO_COROUTINE = 0x80
AWAIT = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT

RUNNER_PID = os.getpid()
user_module = types.ModuleType("__main__")
fork_hooks: list[Callable[[], object]] = []
numpy_seeders: list[NumpySeeder] = []
thread_state = threading.local()
side_lock = _thread.allocate_lock()
# The ticket of each thread that is running user code, and may be interrupted.
running: dict[int, int] = {}
MAIN_THREAD = _thread.get_ident()
interrupted_ticket = 0
cell_numbers = itertools.count(1)


def after_fork(hook: Callable[[], object]) -> Callable[[], object]:
    """Call `hook` in every child, once it is renewed. If it raises, the fork fails."""
    fork_hooks.append(hook)
    return hook


def read_exactly(lane: int, count: int) -> bytes:
    data = b""
    while len(data) < count:
        more = os.read(lane, count - len(data))
        if not more:
            os._exit(1)
        data += more
    return data


def receive(lane: int) -> tuple[int, int, list[bytes]]:
    length, kind, ticket = HEADER.unpack(read_exactly(lane, HEADER.size))
    return kind, ticket, split_fields(read_exactly(lane, length))


def split_fields(body: bytes) -> list[bytes]:
    fields = []
    start = 0
    while start < len(body):
        end = start + 4 + LENGTH.unpack_from(body, start)[0]
        fields.append(body[start + 4 : end])
        start = end
    return fields


def pack(kind: int, ticket: int, *fields: bytes) -> bytes:
    body = b""
    for field in fields:
        body += LENGTH.pack(len(field)) + field
    return HEADER.pack(len(body), kind, ticket) + body


def pack_output(ticket: int, stream: bytes, data: bytes) -> bytes:
    if len(data) <= CHUNK_BYTES:
        return pack(OUTPUT, ticket, stream, data)
    starts = range(0, len(data), CHUNK_BYTES)
    return b"".join(pack(OUTPUT, ticket, stream, data[at : at + CHUNK_BYTES]) for at in starts)


def send(lane: int, data: bytes) -> None:
    while data:
        data = data[os.write(lane, data) :]


def send_callback(ticket: int, number: bytes, request: bytes) -> None:
    with side_lock:
        send(SIDE_LANE, pack(CALLBACK, ticket, number, request))


bridge = Bridge(send_callback, running)


def encode(text: str, limit: int) -> bytes:
    return text[:limit].encode("utf-8", "backslashreplace")[:limit]


class NumpySeeder:
    """Reseeds numpy's global generator.

    `numpy.random.seed` would dirty some 80 pages in each child. So while nothing has been drawn
    since the last seeding, the generator's key is replaced in place.
    """

    KEY_WORDS = 624

    def __init__(self, module: Any) -> None:
        self.seed, self.owner = module.seed, module.mtrand._rand
        self.generator = self.current_generator()
        self.state: memoryview | None = None
        self.untouched = b""
        if type(self.generator).__name__ == "MT19937":
            key, position = module.get_state()[1:3]
            words = importlib.import_module("ctypes").c_uint32 * (self.KEY_WORDS + 1)
            state = memoryview(words.from_address(self.generator.ctypes.state_address)).cast("B")
            # The layout is numpy's own business, so it is used only if it is seen to hold.
            if state == key.tobytes() + LENGTH.pack(position):
                self.state = state

    def current_generator(self) -> Any:
        return getattr(self.owner, "_bit_generator", None)

    def reseed(self, entropy: bytes) -> None:
        state = self.state if self.current_generator() is self.generator else None
        if state is not None and state[-16:] == self.untouched:
            state[:-4] = os.urandom(4 * self.KEY_WORDS)
        else:
            # This also drops a normal deviate that an earlier draw has left in store.
            self.seed(memoryview(entropy).cast("I"))
        if state is not None:
            self.untouched = bytes(state[-16:])


def warm(ticket: int, modules: list[bytes]) -> bytes:
    names = user_module.__dict__
    # A build's steps may have added modules since this process started.
    importlib.invalidate_caches()
    if importlib.util.find_spec("numpy"):
        names["numpy"] = names["np"] = importlib.import_module("numpy")
        importlib.import_module("numpy.random")
    for module in modules:
        name = module.decode()
        names[name.partition(".")[0]] = __import__(name)
    # The collector would otherwise write to every object that the children share.
    gc.collect()
    gc.freeze()
    numpy_version = getattr(sys.modules.get("numpy"), "__version__", "")
    return pack(DONE, ticket, sys.version.split()[0].encode(), numpy_version.encode())


def set_variables(ticket: int, fields: list[bytes]) -> bytes:
    for at in range(0, len(fields), 2):
        os.environb[fields[at]] = fields[at + 1]
    return pack(DONE, ticket)


def enter(ticket: int, fields: list[bytes]) -> bytes:
    os.chdir(fields[0])
    return pack(DONE, ticket)


def renew(ticket: int, fields: list[bytes]) -> bytes:
    entropy, done = fields[0], set_variables(ticket, fields[1:])
    if entropy:
        random.seed(int.from_bytes(entropy[:16], "little"))
        if not numpy_seeders and "numpy.random" in sys.modules:
            numpy_seeders.append(NumpySeeder(sys.modules["numpy.random"]))
        for seeder in numpy_seeders:
            seeder.reseed(entropy[16:])
    openssl = sys.modules.get("_ssl")
    if openssl:
        openssl.RAND_add(os.urandom(48), 48.0)
    for hook in fork_hooks:
        hook()
    return done


def compile_cell(source: str, name: str) -> tuple[types.CodeType | None, types.CodeType | None]:
    """Split a cell into its statements and its last expression."""
    try:
        return None, compile(source.lstrip(" \t"), name, "eval", AWAIT, True)
    except SyntaxError:
        pass
    tree: Any = compile(source, name, "exec", AWAIT | ast.PyCF_ONLY_AST, True)
    last = None
    if tree.body and isinstance(tree.body[-1], ast.Expr):
        last = compile(ast.Expression(tree.body.pop().value), name, "eval", AWAIT, True)
    return compile(tree, name, "exec", AWAIT, True), last


def run(code: types.CodeType) -> object:
    value = eval(code, user_module.__dict__)
    if not code.co_flags & CO_COROUTINE:
        return value
    # A thread keeps its loop, so that a task made in one cell can be awaited in the next.
    loop = getattr(thread_state, "loop", None)
    if loop is None:
        loop = thread_state.loop = importlib.import_module("asyncio").new_event_loop()
    task = loop.create_task(value)
    try:
        return loop.run_until_complete(task)
    finally:
        task.cancel()


def keep_source(source: str, name: str) -> str:
    """For tracebacks and `inspect`."""
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    return name


def run_script(source: str, file_name: str) -> None:
    keep_source(source, file_name)
    sys.argv[0] = file_name
    if not file_name.startswith("<"):
        # multiprocessing, for one, reads the main module again from its file.
        user_module.__file__ = os.path.join(os.path.dirname(__file__), "script.py")
        with open(user_module.__file__, "w", encoding="utf-8") as copy:
            copy.write(source)
    run(compile(source, file_name, "exec", AWAIT, True))


def open_gallery(source: bytes) -> Any:
    name = "warmfork_display"
    if name not in sys.modules:
        module = types.ModuleType(name)
        exec(compile(source, f"<{name}>", "exec"), module.__dict__)
        sys.modules[name] = module
    return sys.modules[name].Gallery()


def evaluate(ticket: int, fields: list[bytes]) -> bytes:
    source, file_name, context, limit, is_last, display = fields
    gallery = thread_state.gallery = open_gallery(display) if display else None
    try:
        if context:
            user_module.__dict__.update(bridge.open(ticket, context))
        if file_name:
            run_script(source.decode(), file_name.decode())
            return pack(DONE, ticket)
        text = source.decode()
        name = keep_source(text, f"<cell {next(cell_numbers)}>") if gallery else EVAL_NAME
        statements, expression = compile_cell(text, name)
        if statements:
            run(statements)
        if not expression:
            return pack(DONE, ticket)
        result = run(expression)
        if gallery:
            if result is None:
                return pack(DONE, ticket)
            gallery.add(result)
        # One byte over the limit tells the agent that the value was cut.
        value = encode(repr(result), LENGTH.unpack(limit)[0] + 1)
        return pack_output(ticket, VALUE, value) + pack(DONE, ticket)
    finally:
        if gallery:
            gallery.close()
        if is_last and ticket != interrupted_ticket:
            threading._shutdown()  # type: ignore[attr-defined]
            atexit._run_exitfuncs()
        if context:
            bridge.close(ticket)


def exit_status(error: BaseException) -> int | None:
    if isinstance(error, SystemExit) and isinstance(error.code, (int, type(None))):
        return (error.code or 0) & 0xFF
    return None


def describe(ticket: int, error: BaseException) -> bytes:
    status = exit_status(error)
    if status is not None:
        return pack(DONE, ticket, b"%d" % status)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    # Code that awaits is run by asyncio, whose frames then come first.
    first_own = frames
    while first_own and first_own.tb_frame.f_globals is not user_module.__dict__:
        first_own = first_own.tb_next
    frames = first_own or frames
    try:
        message = str(error)
        report = "".join(traceback.format_exception(type(error), error, frames))
    except Exception:
        message = report = "<unprintable>"
    line = first_own.tb_lineno if first_own else getattr(error, "lineno", None)
    texts = (type(error).__name__, 256), (message, 16 << 10), (report[-8192:], 32 << 10)
    return pack(RAISED, ticket, *(encode(*text) for text in texts), encode(str(line), 16))


def answer(kind: int, ticket: int, fields: list[bytes]) -> bytes:
    thread, status = _thread.get_ident(), 0
    try:
        try:
            running[thread] = ticket
            reply = HANDLERS[kind](ticket, fields)
        finally:
            running.pop(thread, None)
    except BaseException as error:
        reply = describe(ticket, error)
        if os.getpid() != RUNNER_PID:
            chosen = exit_status(error)
            status = 1 if chosen is None else chosen
            if chosen is None:
                traceback.print_exc()
    if kind == EVAL:
        gallery, thread_state.gallery = getattr(thread_state, "gallery", None), None
        if gallery:
            reply = pack_output(ticket, DISPLAY, b"".join(gallery.lines)) + reply
        for stream in sys.stdout, sys.stderr:
            try:
                stream.flush()
            except Exception:
                pass
    if os.getpid() != RUNNER_PID:
        # The code forked, and this copy must not answer for the runner.
        os._exit(status)
    return reply


def interrupt_main(_number: int, frame: types.FrameType | None) -> None:
    global interrupted_ticket
    # In `answer` itself it could skip the line that ends the call.
    if MAIN_THREAD in running and frame and frame.f_code is not answer.__code__:
        interrupted_ticket = running[MAIN_THREAD]
        raise KeyboardInterrupt


class RoutedStream:
    """Sends what a side call prints through its lane: the pipes are the main call's."""

    def __init__(self, original: TextIO, stream: bytes) -> None:
        self._original, self._stream = original, stream

    def write(self, text: str) -> int:
        thread = _thread.get_ident()
        ticket = running.get(thread)
        if ticket is None or thread == MAIN_THREAD or os.getpid() != RUNNER_PID:
            return self._original.write(text)
        with side_lock:
            send(SIDE_LANE, pack_output(ticket, self._stream, encode(text, sys.maxsize)))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def answer_on_side(kind: int, ticket: int, fields: list[bytes]) -> None:
    reply = answer(kind, ticket, fields)
    with side_lock:
        send(SIDE_LANE, reply)


def interrupt_side(ticket: int) -> None:
    ctypes = importlib.import_module("ctypes")
    for thread, held in list(running.items()):
        if held == ticket:
            exception = ctypes.py_object(KeyboardInterrupt)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), exception)


def serve_side_lane() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [INTERRUPT_SIGNAL])
    while True:
        kind, ticket, fields = receive(SIDE_LANE)
        if kind == ANSWER:
            bridge.answer(ticket, fields)
            continue
        for name, stream in ("stdout", STDOUT), ("stderr", STDERR):
            if getattr(sys, name) is getattr(sys, f"__{name}__"):
                setattr(sys, name, RoutedStream(getattr(sys, name), stream))
        try:
            if kind == INTERRUPT:
                interrupt_side(ticket)
                with side_lock:
                    send(SIDE_LANE, pack(INTERRUPT, ticket))
            else:
                _thread.start_new_thread(answer_on_side, (kind, ticket, fields))
        except Exception as error:
            with side_lock:
                send(SIDE_LANE, describe(ticket, error))


HANDLERS = {WARM: warm, EVAL: evaluate, RENEW: renew, SET_VARIABLES: set_variables, ENTER: enter}


def prepare() -> None:
    api = types.ModuleType("warmfork", "What code in a warmfork sandbox can ask of it.")
    api.__dict__["after_fork"] = after_fork
    sys.modules.update(warmfork=api, _warmfork_runner=sys.modules["__main__"], __main__=user_module)
    sys.path[0], sys.argv[:] = "", ["-c"]
    # Line by line, so that what was printed survives a kill.
    stdout: Any = sys.stdout
    stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    signal.signal(INTERRUPT_SIGNAL, interrupt_main)


def serve() -> None:
    global RUNNER_PID
    RUNNER_PID = os.getpid()
    os.set_inheritable(MAIN_LANE, False)
    os.set_inheritable(SIDE_LANE, False)
    _thread.start_new_thread(serve_side_lane, ())
    while True:
        send(MAIN_LANE, answer(*receive(MAIN_LANE)))


if __name__ == "__main__":
    prepare()
    serve()
