"""Imported once, by componentize-py. The memory that this leaves is what each run starts from."""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import sys
import sysconfig
import time

import wit_world

from . import event_loop, gaps, library, runner, streams

PRELOADED = """
    base64 bisect collections contextlib copy csv dataclasses datetime decimal difflib enum
    fractions functools hashlib heapq io itertools json logging math operator pathlib pickle pprint
    random re secrets statistics string struct textwrap typing unicodedata urllib.parse uuid
    _strptime encodings.ascii encodings.latin_1
""".split()
REHEARSAL = """
import asyncio, json, math
def twice(number): return [2 * each for each in range(number)]
print(6 * 7, json.dumps({"a": twice(count)}), f"{math.pi:.2f}")
await asyncio.sleep(0)
"""
REHEARSAL_CONTEXT = '{"vars": {"count": 2}, "async": ["a"], "sync": ["b"], "token": "t"}'


class WitWorld(wit_world.WitWorld):
    run = staticmethod(runner.run)


def rehearse() -> None:
    """Lets CPython fill its caches and specialise its bytecode now, and not in each run."""
    for _ in range(64):
        for source in REHEARSAL, "print(6 * 7)":
            runner.run(source, REHEARSAL_CONTEXT, False, 0)
            runner.reset()


def prepare() -> None:
    library.pack("/0/library")
    for name in PRELOADED:
        importlib.import_module(name)
    # Its first call looks at files, which a run cannot.
    sysconfig.get_config_vars()
    library.install()
    streams.install()
    event_loop.install()
    # WASI's own stand-ins lose the status, and count time spent asleep.
    vars(os).update(_exit=lambda status: wit_world.exited(status & 0xFF))
    vars(time).update(
        process_time=lambda: wit_world.cpu_nanoseconds() / 1e9,
        process_time_ns=wit_world.cpu_nanoseconds,
    )
    sys.dont_write_bytecode = True
    atexit._clear()
    gaps.install()
    runner.reset()
    rehearse()
    # The collector would otherwise write to every object that the runs share.
    gc.collect()
    gc.freeze()


prepare()
