"""A parent's warm interpreter, which forks one runner into each sandbox. No user code runs here.

`parent/zygote.rs` is the other end. Orders are datagrams on standard input, in a lane's format.
"""

from __future__ import annotations

import ctypes
import fcntl
import gc
import importlib
import importlib.util
import os
import random
import select
import socket
import struct
import sys
import traceback

import runner

FORK, LAYER = 10, 11
CLONE_NEWPID = 0x2000_0000
# The mount, UTS, IPC, user and network namespaces.
OTHER_NAMESPACES = 0x0002_0000 | 0x0400_0000 | 0x0800_0000 | 0x1000_0000 | 0x4000_0000
PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 22, 2
CAPABILITY_VERSION = 0x2008_0522
# A wait status, and the CPU time used in microseconds.
EXIT_NOTICE = struct.Struct("<iQ")
# CPython rewrites its bytecode over a function's first calls.
REHEARSALS = 10

libc = ctypes.CDLL(None, use_errno=True)


class Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Zygote:
    def __init__(self, instructions: bytes, workdir: str) -> None:
        self.workdir = workdir
        self.orders = socket.socket(fileno=0)
        self.poller = select.poll()
        self.poller.register(0, select.POLLIN)
        self.own_namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
        # By pidfd: each child's pid, and where its agent waits to hear of its end.
        self.children: dict[int, tuple[int, int]] = {}
        self.random_state = random.getstate()
        self.setns, self.capset, self.prctl = libc.setns, libc.capset, libc.prctl
        self.prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p]
        self.filter = ctypes.pointer(Filter(len(instructions) // 8, instructions))
        self.no_capabilities = (
            (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0),
            (ctypes.c_uint32 * 6)(),
        )

    def serve(self) -> None:
        while True:
            for descriptor, _ in self.poller.poll():
                if descriptor in self.children:
                    self.reap(descriptor)
                elif descriptor == 0:
                    self.obey()

    def obey(self) -> None:
        order, descriptors, _, _ = socket.recv_fds(self.orders, 1 << 16, 8)
        if not order:
            os._exit(0)
        kind = runner.HEADER.unpack_from(order)[1]
        try:
            if kind == FORK:
                self.fork(descriptors)
            elif kind == LAYER:
                self.layer(descriptors[0])
            else:
                self.orders.send(self.warm(runner.split_fields(order[runner.HEADER.size :])))
        except (OSError, ValueError):
            # Whoever gave the order finds its descriptors closed.
            traceback.print_exc()
        for descriptor in descriptors:
            os.close(descriptor)

    def warm(self, modules: list[bytes]) -> bytes:
        try:
            importlib.import_module("asyncio")
            if importlib.util.find_spec("pandas"):
                modules = [b"pandas", *modules]
            status = runner.warm(0, modules)
            with open("/proc/self/maps", "rb") as maps:
                if any(line.split()[1] in (b"rw-s", b"rwxs") for line in maps):
                    raise RuntimeError("a module holds writable memory that sandboxes would share")
            rehearse()
        except BaseException as error:
            return runner.describe(0, error)
        self.random_state = random.getstate()
        sys.stdout.flush()
        gc.freeze()
        return status

    def layer(self, orders: int) -> None:
        check(self.setns(self.own_namespace, CLONE_NEWPID))
        pid = os.fork()
        if pid != 0:
            self.watch(pid, os.open(os.devnull, os.O_WRONLY))
            return
        runner.RUNNER_PID = os.getpid()
        os.dup2(orders, 0)
        for pidfd in list(self.children):
            self.forget(pidfd)

    def fork(self, descriptors: list[int]) -> None:
        agent, notices, *streams = descriptors
        check(self.setns(agent, CLONE_NEWPID))
        pid = os.fork()
        if pid == 0:
            try:
                self.confine(agent, notices, streams)
                runner.serve()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        self.watch(pid, descriptors.pop(1))

    def watch(self, pid: int, notices: int) -> None:
        try:
            pidfd = os.pidfd_open(pid)
        except OSError:
            os.kill(pid, 9)
            os.waitpid(pid, 0)
            os.close(notices)
            raise
        self.children[pidfd] = pid, notices
        self.poller.register(pidfd, select.POLLIN)

    def confine(self, agent: int, notices: int, streams: list[int]) -> None:
        check(self.setns(agent, OTHER_NAMESPACES))
        check(self.capset(*self.no_capabilities))
        check(self.prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, self.filter))
        os.setsid()
        os.chdir(self.workdir)
        # `fork` has reseeded it, which is the renewal's to decide.
        random.setstate(self.random_state)
        self.orders.detach()
        kept = [*streams, notices]
        spares = [fcntl.fcntl(it, fcntl.F_DUPFD, len(kept)) for it in kept]
        for target, spare in enumerate(spares):
            os.dup2(spare, target)
        os.closerange(len(kept), 1 << 20)
        # Last, since the agent then lowers the limit on descriptors.
        os.write(len(streams), b"\0")
        os.close(len(streams))

    def reap(self, pidfd: int) -> None:
        pid, notices = self.children[pidfd]
        _, status, usage = os.wait4(pid, 0)
        try:
            micros = int((usage.ru_utime + usage.ru_stime) * 1e6)
            os.write(notices, EXIT_NOTICE.pack(status, micros))
        except OSError:
            # Its whole sandbox has ended.
            pass
        self.forget(pidfd)

    def forget(self, pidfd: int) -> None:
        self.poller.unregister(pidfd)
        os.close(pidfd)
        os.close(self.children.pop(pidfd)[1])


def rehearse() -> None:
    """Take the path that each child will take, so that no child has to prepare it."""
    context = b'{"vars": {}, "async": [], "sync": [], "token": ""}'
    for _ in range(REHEARSALS):
        runner.answer(runner.RENEW, 1, [os.urandom(32), b"HOSTNAME", os.environb[b"HOSTNAME"]])
        for file_name in b"", b"<string>":
            runner.answer(runner.EVAL, 1, [b"0", file_name, context, bytes(4), b""])
    sys.argv[0] = "-c"


if __name__ == "__main__":
    with open(os.path.join(os.path.dirname(__file__), "filter.bpf"), "rb") as compiled:
        zygote = Zygote(compiled.read(), sys.argv[1])
    runner.prepare()
    # A user's module may have this name.
    del sys.modules["runner"]
    zygote.serve()
