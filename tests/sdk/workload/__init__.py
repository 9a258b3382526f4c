"""What the workloads share. Each module's `run` gives `labels` to all that it makes."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from warmfork import ExecResult

Result = TypeVar("Result", bound=ExecResult)
Labels = dict[str, str]

SCALE = int(os.environ.get("WARMFORK_TIME_SCALE", "1"))
# For code that must not time out.
PATIENCE = 120 * SCALE
# For what must not expire.
TTL = 3600 * SCALE
# How far a guest's clock may be from the host's.
CLOCK_SLACK = 1.0

_BEGUN = time.monotonic()


def size(small: int, in_lab: int, full: int) -> int:
    """The lab would take hours over the full size, so it has one of its own."""
    if os.environ.get("WARMFORK_TEST_SIZE") != "full":
        return small
    return in_lab if "WARMFORK_IN_LAB" in os.environ else full


def step(text: str) -> None:
    print(f"{time.monotonic() - _BEGUN:7.1f} s  {text}", file=sys.stderr, flush=True)


def ok(result: Result) -> Result:
    assert result.ok, result
    return result


def assert_equal(actual: object, expected: object) -> None:
    assert actual == expected, f"{actual!r} is not {expected!r}"


def assert_all_differ(values: list[str]) -> None:
    assert len(set(values)) == len(values) > 1, values


def assert_clock(before: float, guest: float) -> None:
    """The guest read its clock since `before`."""
    after = time.time()
    assert before - CLOCK_SLACK <= guest <= after + CLOCK_SLACK, (before, guest, after)


def eventually(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, f"still not so: {what}"
        time.sleep(0.1 * SCALE)
