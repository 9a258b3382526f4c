"""What callers pass in, and how it is written in a request."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Optional, TypedDict, Union
from urllib.parse import quote

from typing_extensions import NotRequired

from ._errors import InvalidRequest

# Text is for `/bin/sh -c`; a list of arguments needs no shell.
Command = Union[str, Sequence[str]]
# A value of None matches any.
LabelFilter = Mapping[str, Optional[str]]
# These two may be plain functions or async ones.
TextHandler = Callable[[str], object]
Callbacks = Mapping[str, Callable[..., object]]


@dataclass(frozen=True)
class Secret:
    """A variable's value that keeps its sandbox from being branched by mistake."""

    value: str = field(repr=False)


class Credential(TypedDict):
    """Headers that the host adds to requests for a domain. They never enter the guest."""

    domain: str
    headers: Mapping[str, str]
    allow_plain_http: NotRequired[bool]


class Network(TypedDict, total=False):
    """What a sandbox may reach. With nothing in `allow`, that is nothing."""

    allow: Sequence[str]
    bytes_per_sec: int
    credentials: Sequence[Credential]


class Limits(TypedDict, total=False):
    cpu_millicores: int
    disk_bytes_per_sec: int
    disk_ops_per_sec: int
    disk_mib: int
    processes: int


class Mount(TypedDict):
    """A volume, by its name, and the folder that shows it."""

    name: str
    path: str


class Lifetime(TypedDict, total=False):
    labels: Mapping[str, str]
    ttl_secs: int | None


class SandboxLifetime(Lifetime, total=False):
    idle_pause_secs: int | None


class ForkOptions(SandboxLifetime, total=False):
    env: Mapping[str, str | Secret]
    network: Network
    ports: Sequence[int]
    limits: Limits
    memory_limit_mib: int
    memory_mib: int
    vcpus: int
    keep_seeds: bool
    min_isolation: str
    checkpoint_secs: int
    volumes: Sequence[Mount]
    explain: bool
    idempotency_key: str


def checked(options: Mapping[str, object], known: type) -> dict[str, Any]:
    """Refuses a misspelt keyword as Python would, since the daemon may only warn of it."""
    for name in options:
        if name not in known.__annotations__:
            raise TypeError(f"unexpected keyword argument {name!r}")
    return dict(options)


def given(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def to_json(value: object) -> object:
    """For the values that `json` does not know."""
    if isinstance(value, Secret):
        return {"value": value.value, "secret": True}
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} cannot be sent as JSON")


def arguments(command: Command) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)


def label_query(labels: LabelFilter | None) -> dict[str, Any]:
    labels = labels or {}
    # The daemon would split such a key, and match other labels than were meant.
    if any("=" in key for key in labels):
        raise InvalidRequest("a label's key cannot hold `=`", "invalid_argument")
    return {"label": [key if value is None else f"{key}={value}" for key, value in labels.items()]}


def segment(name: str) -> str:
    """An id or a tag as part of a path."""
    # No quoting keeps these from naming another route.
    if name in ("", ".", ".."):
        raise InvalidRequest(f"{name!r} is not an id or a tag", "invalid_argument")
    return quote(name, safe="")
