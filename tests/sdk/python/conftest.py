"""Each test runs with both clients, against the daemon at WARMFORK_URL."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, cast

import pytest
from proxy import Proxy
from support import TAG, URL, Driven, Loop
from warmfork import AsyncClient, Client, Sandbox


@pytest.fixture(scope="session")
def loop() -> Loop:
    return Loop()


@pytest.fixture(params=["sync", "async"])
def connect(request: pytest.FixtureRequest, loop: Loop) -> Iterator[Callable[..., Client]]:
    def new(*args: Any, **options: Any) -> Client:
        if request.param == "sync":
            return clients.enter_context(Client(*args, **options))
        return clients.enter_context(cast(Client, Driven(AsyncClient(*args, **options), loop)))

    with ExitStack() as clients:
        yield new


@pytest.fixture
def client(connect: Callable[..., Client]) -> Client:
    return connect()


@pytest.fixture
def sandbox(client: Client) -> Iterator[Sandbox]:
    with client.fork(TAG) as sandbox:
        yield sandbox


@pytest.fixture
def labels() -> Iterator[dict[str, str]]:
    """Whatever has these is deleted afterwards."""
    labels = {"test": uuid.uuid4().hex}
    yield labels
    with Client() as client:
        client.delete_sandboxes(labels)
        client.delete_snapshots(labels)


@pytest.fixture
def proxy() -> Iterator[Proxy]:
    proxy = Proxy(URL)
    proxy.listen()
    yield proxy
    proxy.close()
    assert not proxy.cuts, "a request that was to be cut never came"


@pytest.fixture
def direct(sandbox: Sandbox) -> Iterator[Sandbox]:
    """The same sandbox through a sync client, for use inside a handler."""
    with Client() as client:
        yield client.sandbox(sandbox.id)
