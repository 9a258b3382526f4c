"""One Postgres for each test, on a snapshot of `examples/postgres`."""

from __future__ import annotations

import hashlib
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pg8000.native import Connection, DatabaseError  # type: ignore[import-untyped]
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
    size,
    step,
)
from .runner import Runner

PORT = 5432
# Of about 1 KB each.
ROWS = size(500, 5_000, 1_000_000)
TESTS, WORKERS = size(4, 12, 2000), size(2, 4, 16)
FAILING_TEST = 1
MIGRATIONS = [
    "CREATE TABLE orders (id integer PRIMARY KEY, account text NOT NULL, note text)",
    f"INSERT INTO orders SELECT n, 'ada', repeat(md5(n::text), 30) "
    f"FROM generate_series(1, {ROWS}) n",
    "CHECKPOINT",
]
# All that tests change. It reads little, however large the seed.
CHANGES = f"""SELECT
    (SELECT string_agg(relname::text, ',') FROM pg_class WHERE relname LIKE 'only\\_%'),
    (SELECT string_agg(note, ',') FROM orders WHERE id > {ROWS})"""


class Report(NamedTuple):
    uuid: str
    seconds_to_first_query: float
    kept_as: str | None


def run(tag: str, labels: Labels) -> None:
    with tempfile.TemporaryDirectory(dir=os.environ["WARMFORK_TEST_DIR"]) as folder:
        pack, runner = f"{folder}/seeded.pack", Runner(Path(folder) / "data")
        with Client() as client:
            seeded = migrate(client, tag, labels)
            step("export it, and import it on another runner")
            Runner().command("pack", seeded, "-o", pack)
            client.delete_snapshot(seeded)
        runner.command("unpack", pack)
        with runner, Client(runner.url) as client:
            client.update_snapshot(seeded, labels=labels)
            run_tests(client, runner, seeded, labels)


def run_tests(client: Client, runner: Runner, seeded: str, labels: Labels) -> None:
    imported = runner.stored_files()
    step(f"{TESTS} tests, in {WORKERS} workers")
    with ThreadPoolExecutor(WORKERS) as workers:
        reports = list(workers.map(lambda n: test(client, seeded, labels, n), range(TESTS)))
    assert_all_differ([report.uuid for report in reports])
    for name, half in (("first", reports[: TESTS // 2]), ("second", reports[TESTS // 2 :])):
        median = statistics.median(report.seconds_to_first_query for report in half)
        step(f"to the first query, in the {name} half: {median:.3f} s")
    assert_equal(client.sandboxes(labels), [])

    step("the failed test's branch has its changes, and the seed has none")
    [kept] = [report.kept_as for report in reports if report.kept_as]
    inspect(client, kept, labels, [f"only_{FAILING_TEST}", f"test {FAILING_TEST}"], ROWS + 1)
    inspect(client, seeded, labels, [None, None], ROWS)

    step("the files that were imported are as they were")
    # Compaction may have replaced a small layer.
    left = {name: state for name, state in runner.stored_files().items() if name in imported}
    assert left and left.items() <= imported.items(), (imported, left)

    step("a cancelled job leaves everything to its time to live")
    client.fork_many(seeded, WORKERS, labels=labels, ttl_secs=SCALE)
    for snapshot in (kept, seeded):
        client.update_snapshot(snapshot, ttl_secs=1)
    eventually("no sandbox is left", lambda: not client.sandboxes(labels))
    eventually("no snapshot is left", lambda: not client.snapshots(labels))


@contextmanager
def database(client: Client, tag: str, labels: Labels) -> Iterator[tuple[Sandbox, Any]]:
    """A new sandbox, and a connection to it that must work at the first try."""
    with client.fork(tag, labels=labels, ttl_secs=TTL, ports=[PORT]) as sandbox:
        host, port = sandbox.info.ports[0].address.rsplit(":", 1)
        login = {"user": "postgres", "password": "example", "ssl_context": False}
        with closing(Connection(host=host, port=int(port), timeout=5 * PATIENCE, **login)) as sql:
            yield sandbox, sql


def migrate(client: Client, tag: str, labels: Labels) -> str:
    step("migrate, seed, and take a snapshot under the migrations' hash")
    with database(client, tag, labels) as (sandbox, sql):
        assert_equal(sql.run("SELECT sum(balance) FROM accounts"), [[150]])
        for statement in MIGRATIONS:
            sql.run(statement)
        digest = hashlib.sha256(repr((tag, MIGRATIONS)).encode()).hexdigest()
        return sandbox.branch(f"seeded-{digest[:16]}", labels=labels, ttl_secs=TTL).tag


def test(client: Client, tag: str, labels: Labels, number: int) -> Report:
    begun = time.monotonic()
    with database(client, tag, labels) as (sandbox, sql):
        before = time.time()
        [[now, uuid]] = sql.run("SELECT extract(epoch FROM now()), gen_random_uuid()::text")
        assert_clock(before, float(now))
        seconds = time.monotonic() - begun

        # Every test takes the same id, so any that were shared would collide.
        sql.run(f"INSERT INTO orders VALUES ({ROWS + 1}, 'grace', 'test {number}')")
        sql.run(f"CREATE TABLE only_{number} ()")
        assert_equal(sql.run(CHANGES), [[f"only_{number}", f"test {number}"]])
        try:
            cost = 1000 if number == FAILING_TEST else 1
            sql.run(f"UPDATE accounts SET balance = balance - {cost} WHERE name = 'ada'")
        except DatabaseError as error:
            assert "accounts_balance_check" in str(error), error
            return Report(uuid, seconds, sandbox.branch(labels=labels, ttl_secs=TTL).tag)
        return Report(uuid, seconds, None)


def inspect(client: Client, tag: str, labels: Labels, changes: list[Any], rows: int) -> None:
    with database(client, tag, labels) as (_, sql):
        assert_equal(sql.run(CHANGES), [changes])
        # Every row of the seed is whole, and the index has each row of the table.
        whole = "count(*) FILTER (WHERE note = repeat(md5(id::text), 30))"
        assert_equal(sql.run(f"SELECT count(*), {whole} FROM orders"), [[rows, ROWS]])
        sql.run("SET enable_seqscan = off")
        assert_equal(sql.run("SELECT count(id) FROM orders WHERE id > 0"), [[rows]])
