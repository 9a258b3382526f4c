"""Errors, chosen by the daemon's `code`. What sandboxed code did is a result, and never one."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import Any


class WarmforkError(Exception):
    """Any failure of a call. `code` is stable, and the text is not."""

    def __init__(self, message: str, code: str = "internal") -> None:
        super().__init__(message)
        self.code = code


class InvalidRequest(WarmforkError):
    """An argument was refused, or a process's program could not be started."""


class Unauthorized(WarmforkError):
    """The token is missing or wrong."""


class PermissionDenied(WarmforkError):
    """The guest's user may not do that, or the snapshot is not approved."""


class NotFound(WarmforkError):
    """There is no such sandbox, snapshot, file, process, port, pool or volume."""


class Conflict(WarmforkError):
    """The sandbox, snapshot, volume or file is not in a state that allows this."""


class Overloaded(WarmforkError):
    """The daemon was still too busy after the retries."""


class Unavailable(WarmforkError):
    """The host or the rung cannot do this."""


class StorageFull(WarmforkError):
    """The host's disk is full, or the sandbox's."""


class BuildFailed(WarmforkError):
    """A build failed or was cancelled."""


class SandboxLost(WarmforkError):
    """The sandbox failed by no doing of its code, so the work may be tried in a new one."""


class ConnectionLost(WarmforkError):
    """No whole reply came. Only with the code `connection_failed` is it known that nothing ran."""


class UnsafeArchive(WarmforkError):
    """A downloaded folder's archive is malformed, or would have written outside its target."""


class WarmforkWarning(UserWarning):
    """The daemon did not use part of a request, or a transfer left something out."""


_CODES: dict[type[WarmforkError], str] = {
    InvalidRequest: "invalid_argument invalid_json invalid_field body_too_large not_started",
    Unauthorized: "unauthorized",
    PermissionDenied: "permission_denied snapshot_not_approved quota_exceeded foreign_host",
    Conflict: """call_interrupted file_error idempotency_conflict input_closed port_in_use
        renewal_failed sandbox_paused sandbox_stopped secrets_in_sandbox snapshot_damaged
        snapshot_exists snapshot_has_dependents snapshot_incompatible snapshot_writing
        volume_exists volume_in_use""",
    Overloaded: "overloaded too_many_branches too_many_builds too_many_calls",
    Unavailable: "unavailable",
    StorageFull: "storage_full sandbox_disk_full",
    BuildFailed: "build_failed",
    SandboxLost: "sandbox_lost",
}
_CLASSES = {code: kind for kind, codes in _CODES.items() for code in codes.split()}


def error_from(body: Mapping[str, Any]) -> WarmforkError:
    code = str(body["code"])
    kind = NotFound if code.endswith("_not_found") else _CLASSES.get(code, WarmforkError)
    return kind(body["error"], code)


def warn(text: str) -> None:
    """Warns at the caller's own line, however deep in this package it is said."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, WarmforkWarning, stacklevel=level)
