from __future__ import annotations

import os
import socket
import uuid
from collections.abc import Callable

import pytest
from support import ODD_TEXTS, TAG, eventually
from warmfork import (
    BuildFailed,
    Client,
    Conflict,
    InvalidRequest,
    NetworkInfo,
    NotFound,
    Sandbox,
    Secret,
    Unauthorized,
    Unavailable,
)

SHOUT = """import socket
server = socket.create_server(("127.0.0.1", 7000))
print(flush=True)
peer, _ = server.accept()
peer.sendall(peer.recv(99).upper())"""


def test_with_deletes_a_sandbox_even_after_an_error(client: Client) -> None:
    with pytest.raises(ZeroDivisionError), client.fork(TAG) as sandbox:
        assert client.sandbox(sandbox.id).info.status == "running"
        raise ZeroDivisionError
    with pytest.raises(NotFound) as gone:
        sandbox.refresh()
    assert gone.value.code == "sandbox_not_found"
    sandbox.delete()


def test_labels_list_and_delete(client: Client, labels: dict[str, str]) -> None:
    odd = {**labels, **{text.replace("=", ""): text for text in ODD_TEXTS}}
    ids = sorted(sandbox.id for sandbox in client.fork_many(TAG, 2, labels=odd))
    other = client.fork(TAG, labels=labels)
    assert [sandbox.info.labels for sandbox in client.sandboxes(odd)] == [odd, odd]
    assert len(client.sandboxes({**labels, "a\nb": None})) == 2
    for too_wide in ({}, {f"test={labels['test']}": None}):
        with pytest.raises(InvalidRequest):
            client.delete_sandboxes(too_wide)
    assert sorted(client.delete_sandboxes(odd)) == ids
    assert [sandbox.id for sandbox in client.sandboxes(labels)] == [other.id]


def test_a_time_to_live_is_changed_and_ends(client: Client, labels: dict[str, str]) -> None:
    sandbox = client.fork(TAG, labels=labels, ttl_secs=3600, limits={"processes": 99})
    first = sandbox.info.expires_at_unix
    assert first and sandbox.info.limits["processes"] == 99
    assert sandbox.update(labels={**labels, "new": ""}).expires_at_unix == first
    assert sandbox.update(ttl_secs=None).expires_at_unix is None
    assert "new" in sandbox.update(ttl_secs=1).labels
    eventually(lambda: not client.sandboxes(labels))


def test_mistakes_are_refused(client: Client) -> None:
    with pytest.raises(TypeError, match="ttl_sec"):
        client.fork(TAG, ttl_sec=1)  # type: ignore[call-arg]
    with pytest.raises(NotFound):
        client.fork("no-such-tag")
    for name, kind in (("..", InvalidRequest), ("../snapshots", NotFound), ("?", NotFound)):
        with pytest.raises(kind):
            client.sandbox(name)


@pytest.mark.skipif("WARMFORK_TOKEN" not in os.environ, reason="the daemon has no token")
def test_an_argument_overrides_the_token(connect: Callable[..., Client]) -> None:
    assert connect(token=os.environ["WARMFORK_TOKEN"] + "\n").snapshot(TAG).tag == TAG
    with pytest.raises(Unauthorized):
        connect(token="wrong").snapshots()


def test_a_port_is_exposed(sandbox: Sandbox) -> None:
    next(sandbox.spawn(["python3", "-c", SHOUT]).output())
    exposed = sandbox.expose(7000)
    host, port = exposed.address.rsplit(":", 1)
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"hello")
        assert connection.recv(99) == b"HELLO"
    assert sandbox.refresh().ports == [exposed]
    with pytest.raises(Conflict):
        sandbox.expose(7001, host_port=int(port))
    sandbox.unexpose(7000)
    assert sandbox.refresh().ports == []


def test_a_network_is_set(sandbox: Sandbox) -> None:
    assert sandbox.info.network is None
    sandbox.set_network({"allow": ["a.test:80"], "bytes_per_sec": 1 << 20})
    assert sandbox.info.network == NetworkInfo(1 << 20, ["a.test:80"], [])
    sandbox.set_network({"credentials": [{"domain": "a.test", "headers": {"X-Key": "k"}}]})
    assert sandbox.refresh().network == NetworkInfo(None, [], ["a.test"])


def test_a_secret_enters_the_guest_and_marks_it(client: Client, labels: dict[str, str]) -> None:
    sandbox = client.fork(TAG, labels=labels, env={"KEY": Secret("swordfish"), "PLAIN": "a"})
    assert (sandbox.exec("echo $KEY $PLAIN").stdout, sandbox.info.has_secrets) == (
        "swordfish a\n",
        True,
    )
    assert "swordfish" not in repr(Secret("swordfish"))
    if sandbox.info.rung == "microvm":
        with pytest.raises(Conflict, match="secret"):
            sandbox.branch(labels=labels)
        assert sandbox.branch(labels=labels, allow_secrets=True).status == "ready"


def test_branching_needs_a_microvm(
    client: Client, sandbox: Sandbox, labels: dict[str, str]
) -> None:
    if sandbox.info.rung != "microvm":
        for call in (sandbox.branch, sandbox.pause, sandbox.resume, lambda: sandbox.rollback(TAG)):
            with pytest.raises(Unavailable):
                call()
        return
    sandbox.cell("x = 1")
    branch = sandbox.branch(labels=labels, ttl_secs=3600)
    sandbox.cell("x = 2")
    assert client.fork(branch.tag, labels=labels).cell("x").result == "1"
    assert (sandbox.pause().status, sandbox.resume().status) == ("paused", "running")
    assert sandbox.cell("x").result == "2"
    sandbox.rollback(branch.tag)
    assert sandbox.cell("x").result == "1"


def test_snapshots_are_built_labelled_and_deleted(client: Client, labels: dict[str, str]) -> None:
    tag, log = f"sdk-{uuid.uuid4().hex}", list[str]()
    recipe = f'base = "{TAG}"\n[[step]]\nrun = "echo {tag} é | tee /built"'
    assert client.build(recipe, tag=tag, on_log=log.append).tag == tag
    assert f"{tag} é\n" in "".join(log)
    assert client.update_snapshot(tag, labels=labels, ttl_secs=3600).expires_at_unix
    assert [snapshot.tag for snapshot in client.snapshots(labels)] == [tag]
    assert client.fork(tag, labels=labels).files.read_text("/built") == f"{tag} é\n"
    assert client.delete_snapshots(labels) == [tag]

    client.build(recipe, tag=tag)
    client.delete_snapshot(tag)
    with pytest.raises(NotFound):
        client.snapshot(tag)
    with pytest.raises(BuildFailed):
        client.build(f'base = "{TAG}"\n[[step]]\nrun = "exit 3"', tag=tag)


def test_a_fork_takes_from_a_pool(client: Client, labels: dict[str, str]) -> None:
    pool = client.set_pool(TAG, 1, 2)
    try:
        assert (pool.snapshot_tag, pool.min, pool.max) == (TAG, 1, 2)
        eventually(lambda: client.pools()[0].ready)
        assert client.fork(TAG, labels=labels).info.pooled
    finally:
        client.delete_pool(TAG)
    assert client.pools() == []
