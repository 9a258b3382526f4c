"""One database for each test: a fork of a Postgres that is already running and seeded.

No test cleans up, and each still starts from the seed, in any order.

    warmfork build -f examples/postgres/warmfork.toml
    warmfork serve &
    python3 examples/postgres/test_example.py

WARMFORK_URL, WARMFORK_TOKEN and WARMFORK_TAG name another daemon or snapshot. It needs only
Python's standard library, and pytest runs it too.
"""

from __future__ import annotations

import json
import os
import unittest
from typing import Any
from urllib import request
from urllib.error import HTTPError

URL = os.environ.get("WARMFORK_URL", "http://127.0.0.1:8889").rstrip("/")
TAG = os.environ.get("WARMFORK_TAG", "postgres")
WITHOUT_PROXY = request.build_opener(request.ProxyHandler({}))


def call(method: str, path: str, **body: object) -> Any:
    message = request.Request(f"{URL}/v1/{path}", json.dumps(body).encode(), method=method)
    message.add_header("Content-Type", "application/json")
    if token := os.environ.get("WARMFORK_TOKEN"):
        message.add_header("Authorization", f"Bearer {token}")
    try:
        with WITHOUT_PROXY.open(message) as reply:
            return json.loads(reply.read() or "null")
    except HTTPError as refusal:
        raise RuntimeError(f"{method} {path}: {refusal.read().decode()}") from None


class SqlError(Exception):
    pass


class AccountsTest(unittest.TestCase):
    def setUp(self) -> None:
        [sandbox] = call("POST", "sandboxes", snapshot_tag=TAG)
        self.sandbox = f"sandboxes/{sandbox['id']}"
        self.addCleanup(call, "DELETE", self.sandbox)

    def sql(self, statements: str) -> str:
        psql = ["psql", "--quiet", "--tuples-only", "--no-align", "--command", statements]
        reply = call("POST", f"{self.sandbox}/exec", args=psql)
        if reply["exit_code"] != 0:
            raise SqlError(reply["stderr"] or reply["error"])
        return str(reply["stdout"]).strip()

    def test_a_migration_renames_a_column(self) -> None:
        self.sql("ALTER TABLE accounts RENAME balance TO cents")
        self.assertEqual(self.sql("SELECT sum(cents) FROM accounts"), "150")

    def test_an_overdraft_is_refused(self) -> None:
        with self.assertRaisesRegex(SqlError, "accounts_balance_check"):
            self.sql("UPDATE accounts SET balance = balance - 1 WHERE name = 'linus'")

    def test_empty_accounts_are_closed(self) -> None:
        closed = self.sql("DELETE FROM accounts WHERE balance = 0 RETURNING name")
        self.assertEqual(closed, "linus")


if __name__ == "__main__":
    unittest.main()
