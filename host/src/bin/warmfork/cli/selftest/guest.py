"""What `warmfork selftest` runs in a guest. Each check raises, or returns what it saw."""

from __future__ import annotations

import ctypes
import hashlib
import mmap
import os
import threading
import time
from collections.abc import Callable

import numpy  # type: ignore[import-not-found, unused-ignore]

PAGES = 4096


class Registers:
    """A thread on each vCPU, which spins with a pattern in every vector register."""

    def __init__(self) -> None:
        with open("/proc/cpuinfo") as cpuinfo:
            flags = cpuinfo.read().split()
        self.width = 64 if "avx512f" in flags else 32 if "avx" in flags else 16
        self.count = 32 if self.width == 64 else 16
        # mov byte [rdx+1], 1; spin: cmp byte [rdx], 0; je spin
        wait = bytes.fromhex("c6420101 803a00 74fb")
        self.code = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
        self.code.write(self.moves(0x10, base=7) + wait + self.moves(0x11, base=6) + b"\xc3")
        start = ctypes.addressof(ctypes.c_char.from_buffer(self.code))
        self.hold = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(start)
        size = self.width * self.count
        self.buffers = [
            [
                ctypes.create_string_buffer(it, len(it))
                for it in (os.urandom(size), bytes(size), bytes(2))
            ]
            for _ in range(os.cpu_count() or 1)
        ]
        self.threads = [on_cpu(cpu, self.hold, *own) for cpu, own in enumerate(self.buffers)]
        while not all(signals.raw[1] for *_, signals in self.buffers):
            time.sleep(0.01)

    def moves(self, opcode: int, base: int) -> bytes:
        """A `movups` for each register, from or to its place after rdi (7) or rsi (6)."""
        code = b""
        for number in range(self.count):
            low, high = number >> 3 & 1, number >> 4
            prefix = {
                16: [0x40 | low << 2, 0x0F],
                32: [0xC5, 0xFC ^ low << 7],
                64: [0x62, 0xF1 ^ low << 7 ^ high << 4, 0x7C, 0x48],
            }[self.width]
            place = (number * self.width).to_bytes(4, "little")
            code += bytes([*prefix, opcode, 0x80 | (number & 7) << 3 | base]) + place
        return code

    def check(self) -> str:
        for *_, signals in self.buffers:
            ctypes.memset(signals, 1, 1)
        for thread in self.threads:
            thread.join()
        for cpu, (given, found, _) in enumerate(self.buffers):
            assert given.raw == found.raw, f"those of vCPU {cpu} have changed"
        return f"{self.count} of {8 * self.width} bits, on {len(self.threads)} vCPUs"


class Clocks:
    """A thread on each vCPU, which sleeps again and again, and notes any step back of its clock."""

    def __init__(self) -> None:
        self.ticks = [0] * (os.cpu_count() or 1)
        self.worst_step_back = 0.0
        self.is_over = False
        self.threads = [on_cpu(cpu, self.tick, cpu) for cpu in range(len(self.ticks))]

    def tick(self, cpu: int) -> None:
        while not self.is_over:
            before = time.monotonic()
            time.sleep(0.02)
            self.worst_step_back = max(self.worst_step_back, before - time.monotonic())
            self.ticks[cpu] += 1

    def check_timers(self) -> str:
        before, deadline = list(self.ticks), time.monotonic() + 20
        while not all(now > then + 2 for now, then in zip(self.ticks, before)):
            assert time.monotonic() < deadline, "a sleep that began in the source never ended"
            time.sleep(0.02)
        self.is_over = True
        for thread in self.threads:
            thread.join()
        assert self.worst_step_back == 0, f"a clock went back by {self.worst_step_back} s"
        return "sleeps that began in the source end, and no clock goes back"


class Writers:
    """A thread on each vCPU, which adds to all its pages, so that a lost write shows for good."""

    def __init__(self) -> None:
        count = os.cpu_count() or 1
        self.pages = [numpy.zeros((PAGES, 512), numpy.uint64) for _ in range(count)]
        self.rounds = [0] * count
        self.is_over = False
        self.threads = [on_cpu(cpu, self.write, cpu) for cpu in range(count)]
        while min(self.rounds) < 2:
            time.sleep(0.01)

    def write(self, cpu: int) -> None:
        while not self.is_over:
            self.add(cpu)

    def add(self, cpu: int) -> None:
        self.rounds[cpu] += 1
        self.pages[cpu][:, self.rounds[cpu] % 512] += numpy.uint64(self.rounds[cpu])

    def stop(self) -> int:
        self.is_over = True
        for thread in self.threads:
            thread.join()
        return max(self.rounds)

    def digest_after(self, rounds: int) -> str:
        for cpu in range(len(self.pages)):
            while self.rounds[cpu] < rounds:
                self.add(cpu)
        return hashlib.sha256(b"".join(pages.tobytes() for pages in self.pages)).hexdigest()


def on_cpu(cpu: int, work: Callable[..., object], *arguments: object) -> threading.Thread:
    def run() -> None:
        os.sched_setaffinity(0, [cpu])
        work(*arguments)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread
