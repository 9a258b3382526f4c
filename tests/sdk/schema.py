"""Has Schemathesis call each operation of the daemon at WARMFORK_URL, on real sandboxes.

No reply may be a 500, or outside `/openapi.json`. WARMFORK_TEST_TAG is only built upon.
With a pattern as its argument it calls only the paths that match, and each must succeed once.
"""

from __future__ import annotations

import itertools
import os
import re
import sys
import tempfile
import traceback
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import httpx
import hypothesis
import schemathesis
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.errors import Unsatisfiable
from schemathesis.errors import FailureGroup
from schemathesis.specs.openapi import checks

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "sdk/python/src"))

from warmfork import Client, NotFound  # noqa: E402

schemathesis.serializer.alias("application/x-tar", "application/octet-stream")

URL = os.environ["WARMFORK_URL"].rstrip("/")
TOKEN = os.environ.get("WARMFORK_TOKEN")
HEADERS = {"Authorization": f"Bearer {TOKEN}"} if TOKEN else {}
SCALE = int(os.environ.get("WARMFORK_TIME_SCALE", "1"))
PATIENTLY: dict[str, Any] = {"headers": HEADERS, "timeout": 60 * SCALE}
IS_FULL = os.environ.get("WARMFORK_TEST_SIZE") == "full"
ONLY = sys.argv[1] if sys.argv[1:] else None
# Every snapshot that this run makes has a tag that starts so.
PREFIX = f"schema-{uuid.uuid4().hex[:8]}"

# These name the host's paths or a registry's images. They get a path that does not exist.
SOURCE_FIELDS = {"kernel": "", "rootfs": "", "folder": "", "image": "oci:"}
NOWHERE = Path(tempfile.gettempdir(), PREFIX)
# These would download or build a rung, take a port or a name of the host's, or await an answer.
DROPPED_FIELDS = set("rung preferred preload packages host_port per_child_netns retriever".split())
# These count sandboxes.
CAPPED_FIELDS = {"n", "min", "max"}
CHECKS: list[Any] = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


@contextmanager
def real_things(client: Client, path: str) -> Iterator[dict[str, Any]]:
    """What exists for one operation, by the name of the part of a path that precedes it."""
    base = os.environ["WARMFORK_TEST_TAG"]
    if not any(snapshot.tag == PREFIX for snapshot in client.snapshots()):
        client.build(f'base = "{base}"', tag=PREFIX)
    real: dict[str, Any] = {"snapshots": PREFIX, "pools": PREFIX, "ports": 7000}
    if path.startswith("/v1/sandboxes/"):
        sandbox = client.fork(PREFIX, ports=[real["ports"]])
        sandbox.files.write("/tmp/folder/file", "text")
        real["sandboxes"] = sandbox.id
        if "/processes" in path:
            # It ends by itself, so that no request waits for it for ever.
            real["processes"] = sandbox.spawn("echo; cat", pty=(24, 80), timeout_secs=2 * SCALE).id
    if path.startswith("/v1/workspaces/"):
        real["workspaces"] = PREFIX
        workspace = {"name": PREFIX, "snapshot_tag": PREFIX}
        httpx.post(f"{URL}/v1/workspaces", json=workspace, **PATIENTLY).raise_for_status()
        if path.endswith("/resume"):
            httpx.post(f"{URL}/v1/workspaces/{PREFIX}/suspend", json={}, **PATIENTLY)
    if path.startswith("/v1/builds/"):
        real["builds"] = httpx.get(f"{URL}/v1/builds", **PATIENTLY).json()[-1]["id"]
    try:
        yield real
    finally:
        for build in httpx.get(f"{URL}/v1/builds", **PATIENTLY).json():
            # Its log ends when it does.
            httpx.get(f"{URL}/v1/builds/{build['id']}/log?follow=true", **PATIENTLY)
        httpx.delete(f"{URL}/v1/workspaces/{PREFIX}", **PATIENTLY)
        with suppress(NotFound):
            client.delete_pool(PREFIX)
        for sandbox in client.sandboxes():
            if sandbox.info.snapshot_tag.startswith(PREFIX):
                sandbox.delete()
        # That of an earlier operation may have been given a time to live.
        for snapshot in client.snapshots():
            if snapshot.tag.startswith(PREFIX) and (snapshot.tag != PREFIX or "{tag}" in path):
                client.delete_snapshot(snapshot.tag)


def confine(case: schemathesis.Case[Any]) -> None:
    """Keeps a request from reaching beyond this run's own sandboxes and snapshots."""
    if case.path == "/v1/events" and isinstance(case.query, dict):
        # Followed, it has no end.
        case.query.pop("follow", None)
    if isinstance(case.body, list):
        # The daemon may take an array as fields in their order.
        case.body = []
    if not isinstance(case.body, dict):
        return
    body: dict[str, Any] = {
        name: it for name, it in case.body.items() if name not in DROPPED_FIELDS
    }
    case.body = body
    for name in CAPPED_FIELDS:
        if isinstance(body.get(name), (int, float)) and 2 < body[name] <= 10_000:
            body[name] = 2
    if case.path in ("/v1/run", "/v1/fan-out", "/v1/sandboxes", "/v1/workspaces"):
        body["snapshot_tag"] = PREFIX
    for name, scheme in SOURCE_FIELDS.items():
        if isinstance(body.get(name), str):
            body[name] = f"{scheme}{NOWHERE}"
    if case.path == "/v1/snapshots":
        body["rung"] = "forkserver"
    if case.path == "/v1/builds" and isinstance(body.get("recipe") or "", str):
        body["recipe"] = f'base = "{PREFIX}"\n{body.get("recipe") or ""}'
    for route, name in (("/compact", "to"), (("/branch", "/snapshots", "/builds"), "tag")):
        if case.path.endswith(route):
            body[name] = f"{PREFIX}-{body.get(name)}"


def aim(case: schemathesis.Case[Any], real: dict[str, Any], turn: int) -> None:
    """Makes most requests name what exists, so that they get further than a 404."""
    parts = case.path.split("/")
    for kind, part in zip(parts, parts[1:]):
        if part.startswith("{") and kind in real and turn % 8 != 7:
            case.path_parameters[part.strip("{}")] = real[kind]
    if turn % 2 == 0:
        is_folder = case.path.endswith(("/list", "/archive"))
        file = "/tmp/folder" if is_folder else "/tmp/folder/file"
        known: dict[str, Any] = {
            "path": file,
            "from": file,
            "user": "root",
            "args": ["true"],
            "workdir": "/",
            **({"tag": PREFIX} if case.path.endswith("/rollback") else {}),
        }
        for fields in (case.query, case.body):
            if isinstance(fields, dict):
                fields.update({name: known[name] for name in known if name in fields})


def exercise(operation: Any, real: dict[str, Any], statuses: Counter[int]) -> None:
    turns = itertools.count()

    def check(case: schemathesis.Case[Any]) -> None:
        aim(case, real, next(turns))
        confine(case)
        response = case.call(**PATIENTLY)
        statuses[response.status_code] += 1
        assert response.status_code != 500, f"{response.text}\n{case.as_curl_command()}"
        case.validate_response(response, checks=CHECKS)

    settings = hypothesis.settings(
        max_examples=4 if ONLY else 200 if IS_FULL else 12,
        # Four requests by chance might all be refused.
        derandomize=bool(ONLY) or not IS_FULL,
        database=None,
        deadline=None,
        # Shrinking would replay requests on a sandbox that they have changed.
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    for mode in schemathesis.GenerationMode:
        cases: Any = hypothesis.given(operation.as_strategy(generation_mode=mode))
        # An operation with no parameters has no invalid requests. Hypothesis prints a seed even so.
        with suppress(Unsatisfiable), redirect_stdout(sys.stderr):
            settings(cases(check))()
    assert statuses, "no request could be made"
    assert not ONLY or min(statuses) < 300, f"none succeeded: {statuses}"


def main() -> None:
    schema: Any = schemathesis.openapi.from_url(f"{URL}/openapi.json", headers=HEADERS)
    operations = [result.ok() for result in schema.get_all_operations()]
    has_failed = False
    with Client() as client:
        for operation in (it for it in operations if re.search(ONLY or "", it.path)):
            statuses: Counter[int] = Counter()
            with real_things(client, operation.path) as real:
                try:
                    exercise(operation, real, statuses)
                except (Exception, FailureGroup):
                    has_failed = True
                    traceback.print_exc(limit=0)
            print(operation.label, dict(statuses), file=sys.stderr)
    if has_failed:
        sys.exit("some operations failed")
    print("all checked")


if __name__ == "__main__":
    os.environ["no_proxy"] = "*"
    with tempfile.TemporaryDirectory() as caches:
        set_hypothesis_home_dir(caches)
        main()
