"""What calls return."""

from __future__ import annotations

import dataclasses
from base64 import b64decode
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from ._options import Limits, Mount, given

T = TypeVar("T")

Outcome = Literal[
    "exited",
    "signaled",
    "exception",
    "not_started",
    "timeout",
    "out_of_memory",
    "guest_crashed",
    "guest_shut_down",
]


def parse(kind: type[T], body: Mapping[str, Any]) -> T:
    """Takes the fields that `kind` has, so a newer daemon may send more."""
    values = {}
    for member in dataclasses.fields(kind):  # type: ignore[arg-type]
        value = body.get(member.name)
        if value is None:
            values[member.name] = member.metadata.get("absent", lambda: None)()
        else:
            values[member.name] = member.metadata.get("read", lambda same: same)(value)
    return kind(**values)


def _or_empty(absent: Callable[[], object]) -> dict[str, object]:
    """For a field that the daemon leaves out when it is empty."""
    return {"absent": absent}


def _one(kind: type) -> dict[str, object]:
    return {"read": lambda body: parse(kind, body)}


def _many(kind: type) -> dict[str, object]:
    return {"absent": list, "read": lambda bodies: [parse(kind, body) for body in bodies]}


@dataclass(frozen=True)
class _Result:
    outcome: Outcome
    error: str | None
    cpu_ms: float
    truncated: bool
    stdout: str = field(metadata=_or_empty(str))


@dataclass(frozen=True)
class ExecResult(_Result):
    """What a command did. `exit_code` is minus the signal if one ended it."""

    exit_code: int
    stderr: str = field(metadata=_or_empty(str))

    @property
    def ok(self) -> bool:
        return self.outcome == "exited" and self.exit_code == 0


@dataclass(frozen=True)
class Image:
    mime: str
    data: bytes = field(repr=False, metadata={"read": b64decode})


@dataclass(frozen=True)
class Table:
    """The first 100 rows and columns of a pandas frame or series."""

    columns: list[str]
    index: list[Any]
    rows: list[list[Any]]
    total_rows: int


@dataclass(frozen=True)
class CellException:
    name: str
    message: str
    line: int | None


@dataclass(frozen=True)
class CellResult(ExecResult):
    """What a cell did. `result` is the `repr` of its last expression."""

    result: str | None
    traceback: str | None
    exception: CellException | None = field(metadata=_one(CellException))
    images: list[Image] = field(metadata=_many(Image))
    tables: list[Table] = field(metadata=_many(Table))
    html: list[str] = field(metadata=_or_empty(list))
    interpreter_restarted: bool = field(metadata=_or_empty(bool))


@dataclass(frozen=True)
class RunResult(_Result):
    """What a snippet did. `answer` is the last value that it gave to `FINAL_VAR`."""

    answer: Any
    reported: dict[str, Any]
    rung: str

    @property
    def ok(self) -> bool:
        return self.error is None


@dataclass(frozen=True)
class FileInfo:
    name: str
    kind: Literal["file", "folder", "link", "other"]
    size: int
    uid: int
    gid: int
    modified_unix: int
    target: str | None
    mode: int = field(metadata={"read": lambda octal: int(octal, 8)})


@dataclass(frozen=True)
class ProcessInfo:
    id: int
    pid: int
    args: list[str]
    status: Literal["running", "ended"]
    outcome: Outcome | None
    exit_code: int | None
    error: str | None
    cpu_ms: float
    output_start: int
    output_end: int
    pty: bool


@dataclass(frozen=True)
class Output:
    """A piece of a process's output. `text` holds the characters that `data` completes."""

    stream: Literal["stdout", "stderr"]
    offset: int
    data: bytes
    text: str


@dataclass(frozen=True)
class Port:
    """A sandbox's `port`, and the `host:port` on the daemon's host that leads to it."""

    port: int
    address: str


@dataclass(frozen=True)
class NetworkInfo:
    bytes_per_sec: int | None
    allow: list[str] = field(metadata=_or_empty(list))
    credential_domains: list[str] = field(metadata=_or_empty(list))


@dataclass(frozen=True)
class Restored:
    """A sandbox's worker was lost, and all that it did after this checkpoint is undone."""

    lost_worker: str
    checkpoint_at_unix: int
    count: int


@dataclass(frozen=True)
class _Labelled:
    created_at_unix: int
    expires_at_unix: int | None
    engine: str | None
    warning: str | None
    labels: dict[str, str] = field(metadata=_or_empty(dict))


@dataclass(frozen=True)
class SandboxInfo(_Labelled):
    id: str
    snapshot_tag: str
    rung: str
    status: Literal["running", "paused", "stopped", "lost"]
    reason: str | None
    pid: int | None
    memory_limit_mib: int | None
    idle_pause_secs: int | None
    worker: str | None
    placement: str | None
    checkpoint_secs: int | None
    restored: Restored | None = field(metadata=_one(Restored))
    volumes: list[Mount] = field(metadata=_or_empty(list))
    limits: Limits = field(metadata={"absent": dict, "read": lambda limits: given(**limits)})
    network: NetworkInfo | None = field(metadata=_one(NetworkInfo))
    ports: list[Port] = field(metadata=_many(Port))
    has_secrets: bool = field(metadata=_or_empty(bool))
    pooled: bool = field(metadata=_or_empty(bool))


@dataclass(frozen=True)
class Snapshot(_Labelled):
    tag: str
    rung: str | None
    status: Literal["writing", "ready", "failed"]
    durable: bool
    memory_mib: int
    vcpus: int
    based_on: str | None
    branched_from: str | None


@dataclass(frozen=True)
class Pool:
    snapshot_tag: str
    min: int
    max: int
    target: int
    ready: int
    hits: int
    misses: int
    warning: str | None


@dataclass(frozen=True)
class Volume:
    """A fleet's filesystem, which outlives its `sandbox`."""

    name: str
    size_mib: int
    mode: Literal["sync", "async"]
    max_loss_secs: int
    created_at_unix: int
    committed_at_unix: int | None
    forked_from: str | None
    sandbox: str | None
