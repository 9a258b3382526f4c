"""A code interpreter with best-of-N branching. Its snapshot preloads pandas and matplotlib."""

from __future__ import annotations

import ast
import hashlib
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

from warmfork import Client, Sandbox

from . import (
    PATIENCE,
    SCALE,
    TTL,
    Labels,
    assert_all_differ,
    assert_clock,
    assert_equal,
    eventually,
    ok,
    size,
    step,
)
from .runner import Runner

# Of about 100 bytes each. In every ten, `units` is 1 to 9 and then missing.
ROWS = size(5_000, 50_000, 2_000_000)
REGIONS = [f"{name} {'.' * 80}" for name in ("nörth", "south")]
CLEANUPS = {
    "frame.dropna()": (ROWS // 10 * 9, ROWS // 10 * 45),
    "frame.fillna({'units': 0})": (ROWS, ROWS // 10 * 45),
    "frame.fillna({'units': frame.units.median()})": (ROWS, ROWS // 10 * 50),
    "frame[frame.units > 7]": (ROWS // 10 * 2, ROWS // 10 * 17),
}
PLOT = """import matplotlib.pyplot as plt
figure, axes = plt.subplots(figsize=(2, 2), dpi=40)
axes.bar([0, 1], totals.values); axes.set_xticks([]); axes.set_yticks([])
plt.show()"""


def run(tag: str, labels: Labels) -> None:
    with Runner() as runner, Client(runner.url) as client, tempfile.TemporaryDirectory() as folder:
        step("create a chat's sandbox, twice under one key")
        chat, again = (
            client.fork(tag, labels=labels, ttl_secs=TTL, idempotency_key=labels["run"])
            for _ in range(2)
        )
        assert_equal((again.id, chat.info.network), (chat.id, None))
        assert chat.info.expires_at_unix, chat.info

        load(chat, Path(folder))
        explore(chat)
        survive_an_endless_loop(chat)
        # In a chat of its own, whose limit makes it quick.
        with client.fork(tag, labels=labels, memory_limit_mib=256) as other:
            survive_a_lack_of_memory(other)
        with best_of_four(client, chat, labels) as best:
            sleep_and_wake(best, runner)
            export(best, Path(folder))
        assert_equal(client.sandboxes(labels), [])


def value(sandbox: Sandbox, code: str) -> Any:
    return ast.literal_eval(ok(sandbox.cell(code, timeout_secs=PATIENCE)).result or "None")


def load(chat: Sandbox, folder: Path) -> None:
    step("stream a CSV in, and load it")
    with open(folder / "sales.csv", "w", encoding="utf-8") as file:
        file.write("id,region,units\n")
        file.writelines(f"{n},{REGIONS[n % 2]},{(n + 1) % 10 or ''}\n" for n in range(ROWS))
    chat.files.upload(folder / "sales.csv", "/tmp/sales 2025.csv")
    read = "frame = pandas.read_csv('/tmp/sales 2025.csv', dtype={'region': 'category'})"
    assert_equal(value(chat, f"import pandas, sys, time\n{read}\nlen(frame)"), ROWS)


def explore(chat: Sandbox) -> None:
    step("cells: output, a table, a traceback")
    code = "print('out'); print('err', file=sys.stderr)\n"
    code += "totals = frame.groupby('region', observed=True).units.sum()\ntotals"
    cell = ok(chat.cell(code, timeout_secs=PATIENCE))
    assert_equal((cell.stdout, cell.stderr), ("out\n", "err\n"))
    rows = [[ROWS // 10 * 25], [ROWS // 10 * 20]]
    assert_equal([(table.index, table.rows) for table in cell.tables], [(REGIONS, rows)])

    cell = chat.cell("n = 0\n1 / n", timeout_secs=PATIENCE)
    assert cell.exception and "ZeroDivisionError" in (cell.traceback or ""), cell
    assert_equal((cell.exception.name, cell.exception.line), ("ZeroDivisionError", 2))

    step("cells: a plot")
    images = ok(chat.cell(PLOT, timeout_secs=PATIENCE)).images
    assert_equal([(image.mime, image.data[:4]) for image in images], [("image/png", b"\x89PNG")])


def survive_an_endless_loop(chat: Sandbox) -> None:
    step("an endless loop")
    cell = chat.cell("while True: time.sleep(0.01)", timeout_secs=SCALE)
    assert_equal((cell.outcome, cell.interpreter_restarted), ("timeout", False))
    assert_equal(value(chat, "len(frame)"), ROWS)


def survive_a_lack_of_memory(chat: Sandbox) -> None:
    step("a cell that runs out of memory")
    cell = chat.cell("kept = 1\nhoard = b'x' * (400 << 20)", timeout_secs=PATIENCE)
    assert_equal((cell.outcome, cell.interpreter_restarted), ("out_of_memory", True))
    assert_equal(value(chat, "'kept' in globals()"), False)


def best_of_four(client: Client, chat: Sandbox, labels: Labels) -> Sandbox:
    step("branch into four")
    branch = chat.branch(labels=labels, ttl_secs=TTL)
    tries = client.fork_many(branch.tag, len(CLEANUPS), labels=labels, ttl_secs=TTL)
    samples = []
    for attempt, (cleanup, expected) in zip(tries, CLEANUPS.items()):
        step(f"try {cleanup}")
        code = f"sample = frame.id.sample(8).tolist()\nframe = {cleanup}\n"
        sample, *summary = value(attempt, code + "sample, len(frame), int(frame.units.sum())")
        assert_equal(tuple(summary), expected)
        samples.append(str(sample))
    assert_all_differ(samples)

    step("keep one, and delete the rest with their source")
    best, *rest = tries
    for sandbox in (*rest, chat):
        sandbox.delete()
    client.delete_snapshot(branch.tag)
    assert_equal([sandbox.id for sandbox in client.sandboxes(labels)], [best.id])
    return best


def sleep_and_wake(chat: Sandbox, runner: Runner) -> None:
    step("pause while the user is away")
    chat.update(idle_pause_secs=3)
    eventually("it is paused", lambda: chat.refresh().status == "paused")
    step("restart the daemon, as an upgrade does")
    runner.restart()
    # Long enough that a clock which had stood still would show.
    time.sleep(size(3, 10, 120))
    step("wake on the next call")
    before = time.time()
    now, rows = value(chat, "time.time(), len(frame)")
    assert_clock(before, now)
    assert_equal(rows, ROWS // 10 * 9)


def export(chat: Sandbox, folder: Path) -> None:
    step("download a spreadsheet")
    rows = size(500, 5_000, 500_000)
    code = f"import hashlib\nframe.head({rows}).to_csv('/tmp/clean.csv.zip', index=False)\n"
    code += "hashlib.sha256(open('/tmp/clean.csv.zip', 'rb').read()).hexdigest()"
    digest, local = value(chat, code), folder / "clean.csv.zip"
    chat.files.download("/tmp/clean.csv.zip", local)
    assert_equal(hashlib.sha256(local.read_bytes()).hexdigest(), digest)
    with zipfile.ZipFile(local) as archive:
        assert_equal(archive.read(archive.namelist()[0]).count(b"\n"), 1 + rows)
