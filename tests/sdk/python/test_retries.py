from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from proxy import Proxy
from support import TAG, URL, eventually
from warmfork import Client, Conflict, ConnectionLost, Overloaded, Sandbox, WarmforkWarning

Connect = Callable[..., Client]
Labels = dict[str, str]


@pytest.fixture
def client(connect: Connect, proxy: Proxy) -> Client:
    return connect(proxy.url)


def test_a_create_whose_reply_is_lost_happens_once(
    client: Client, proxy: Proxy, labels: Labels
) -> None:
    proxy.cut(b"POST /v1/sandboxes ")
    proxy.cut(b"POST /v1/sandboxes ", before=b"snapshot_tag")
    made = client.fork_many(TAG, 2, labels=labels)
    assert {it.id for it in client.sandboxes(labels)} == {it.id for it in made}
    proxy.cut(b"/processes ")
    process = made[0].spawn("true")
    assert [it.id for it in made[0].processes()] == [process.id]
    proxy.cut(b"/ports ")
    assert [made[0].expose(80)] == made[0].refresh().ports


def test_a_caller_may_set_the_key(client: Client, labels: Labels) -> None:
    key = labels["test"]
    first = client.fork(TAG, labels=labels, idempotency_key=key)
    assert client.fork(TAG, labels=labels, idempotency_key=key).id == first.id
    with pytest.raises(Conflict) as conflict:
        client.fork_many(TAG, 2, labels=labels, idempotency_key=key)
    assert conflict.value.code == "idempotency_conflict"


def test_what_may_have_run_is_not_sent_again(sandbox: Sandbox, proxy: Proxy) -> None:
    process = sandbox.spawn("cat >>/tmp/ran", stdin=True)
    calls: dict[bytes, Callable[[], object]] = {
        b"/exec": lambda: sandbox.exec("echo exec >>/tmp/ran"),
        b"/cells": lambda: sandbox.cell("print('cell', file=open('/tmp/ran', 'a'), flush=True)"),
        b"/stdin": lambda: process.write("stdin\n", close=True),
    }
    for route, call in calls.items():
        proxy.cut(route)
        with pytest.raises(ConnectionLost) as lost:
            call()
        assert lost.value.code == "connection_lost"
    process.wait()
    assert sandbox.files.read_text("/tmp/ran") == "exec\ncell\nstdin\n"


@pytest.mark.parametrize("politely", [False, True])
def test_a_stream_without_its_result_is_an_error(
    sandbox: Sandbox, proxy: Proxy, politely: bool
) -> None:
    proxy.cut(b"/exec", before=b'"result"', politely=politely)
    with pytest.raises(ConnectionLost, match="last event" if politely else "Error"):
        sandbox.exec("echo out", on_stdout=print)
    assert proxy.sent.count(b"/exec") == 1


def test_a_handlers_own_failure_does_not_repeat_a_command(sandbox: Sandbox, proxy: Proxy) -> None:
    def forward(_: str) -> None:
        raise ConnectionLost("of another call", "connection_failed")

    with pytest.raises(ConnectionLost, match="another call"):
        sandbox.exec("echo", on_stdout=forward)
    assert proxy.sent.count(b"/exec") == 1


def test_output_is_followed_on_from_its_offset(sandbox: Sandbox, proxy: Proxy) -> None:
    process = sandbox.spawn("printf one; read line; printf two >&2", stdin=True)
    next(process.output())
    process.write("\n")
    proxy.cut(b"/output", before=b"stderr")
    proxy.cut(b"/output", before=b'"process"', politely=True)
    assert [piece.text for piece in process.output()] == ["one", "two"]
    assert b"offset=3" in proxy.sent and process.info.exit_code == 0


def test_a_cut_download_starts_again(sandbox: Sandbox, proxy: Proxy, tmp_path: Path) -> None:
    content = os.urandom(100_000) + b"middle" + os.urandom(100_000)
    sandbox.files.write("/tmp/folder/file", content)
    for route, path in ((b"/files?", "folder/file"), (b"/archive?", "folder")):
        proxy.cut(route, before=b"middle")
        sandbox.files.download(f"/tmp/{path}", tmp_path / path)
        assert [file.read_bytes() for file in (tmp_path / "folder").iterdir()] == [content]


def test_retries_are_bounded(connect: Connect, proxy: Proxy) -> None:
    for _ in range(3):
        proxy.cut(b"GET /v1/snapshots")
    with pytest.raises(ConnectionLost) as lost:
        connect(proxy.url, retries=2).snapshots()
    # As a pool of worker processes would pass it on.
    assert pickle.loads(pickle.dumps(lost.value)).code == "connection_lost"


def test_what_never_connected_is_sent_again(
    connect: Connect, sandbox: Sandbox, monkeypatch: pytest.MonkeyPatch
) -> None:
    late = Proxy(URL)
    with pytest.raises(ConnectionLost) as refused:
        connect(late.url, retries=0).snapshots()
    assert refused.value.code == "connection_failed"

    async def listen(_: float) -> None:
        late.listen()

    # The proxy starts in the wait between two attempts.
    session = connect(late.url)._session
    monkeypatch.setattr(session.transport, "sleep", listen)
    monkeypatch.setattr(getattr(sandbox, "_inner", sandbox), "_session", session)
    assert sandbox.exec("echo once").stdout == "once\n"
    monkeypatch.undo()
    late.close()


def test_overload_is_waited_out_as_told(connect: Connect, proxy: Proxy, labels: Labels) -> None:
    held, impatient, client = [], connect(retries=0), connect(proxy.url)
    # The daemon has a budget of memory that these exceed, and no queue.
    with pytest.raises(Overloaded):
        for _ in range(32):
            held.append(impatient.fork(TAG, labels=labels))

    proxy.replacements[b"retry-after: "] = b"retry-after: 360"
    with pytest.raises(Overloaded):
        client.fork(TAG, labels=labels)
    assert proxy.sent.count(b"POST") == 1

    proxy.replacements.clear()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(client.fork, TAG, labels=labels)
        eventually(lambda: proxy.sent.count(b"POST") >= 3)
        held[0].delete()
    assert waiting.result().info.status == "running"


def test_a_warning_header_is_a_warning(client: Client, proxy: Proxy, labels: Labels) -> None:
    # As if the daemon were too old for that field.
    proxy.replacements[b'"keep_seeds"'] = b'"keep_weeds"'
    with pytest.warns(WarmforkWarning, match="keep_weeds") as warnings:
        client.fork(TAG, labels=labels, keep_seeds=True)
    assert not str(warnings[0].message).startswith("299")
