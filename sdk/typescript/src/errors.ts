/** Errors, chosen by the daemon's `code`. What sandboxed code did is a result, and never one. */

/** Any failure of a call. `code` is stable, and the message is not. */
export class WarmforkError extends Error {
  constructor(
    message: string,
    readonly code: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
    this.name = new.target.name;
  }
}

/** An argument was refused, or a process's program could not be started. */
export class InvalidRequest extends WarmforkError {}
/** The token is missing or wrong. */
export class Unauthorized extends WarmforkError {}
/** The guest's user may not do that, or the snapshot is not approved. */
export class PermissionDenied extends WarmforkError {}
/** There is no such sandbox, snapshot, file, process, port, pool or volume. */
export class NotFound extends WarmforkError {}
/** The sandbox, snapshot, volume or file is not in a state that allows this. */
export class Conflict extends WarmforkError {}
/** The daemon was still too busy after the retries. */
export class Overloaded extends WarmforkError {}
/** The host or the rung cannot do this. */
export class Unavailable extends WarmforkError {}
/** The host's disk is full, or the sandbox's. */
export class StorageFull extends WarmforkError {}
/** A build failed or was cancelled. */
export class BuildFailed extends WarmforkError {}
/** The sandbox failed by no doing of its code, so the work may be tried in a new one. */
export class SandboxLost extends WarmforkError {}
/** No whole reply came. Only with the code `connection_failed` is it known that nothing ran. */
export class ConnectionLost extends WarmforkError {}
/** A downloaded folder's archive is malformed, or would have written outside its target. */
export class UnsafeArchive extends WarmforkError {}

const CODES: [typeof WarmforkError, string][] = [
  [InvalidRequest, "invalid_argument invalid_json invalid_field body_too_large not_started"],
  [Unauthorized, "unauthorized"],
  [PermissionDenied, "permission_denied snapshot_not_approved quota_exceeded foreign_host"],
  [
    Conflict,
    `call_interrupted file_error idempotency_conflict input_closed port_in_use
     renewal_failed sandbox_paused sandbox_stopped secrets_in_sandbox snapshot_damaged
     snapshot_exists snapshot_has_dependents snapshot_incompatible snapshot_writing
     volume_exists volume_in_use`,
  ],
  [Overloaded, "overloaded too_many_branches too_many_builds too_many_calls"],
  [Unavailable, "unavailable"],
  [StorageFull, "storage_full sandbox_disk_full"],
  [BuildFailed, "build_failed"],
  [SandboxLost, "sandbox_lost"],
];

export function errorFrom({ error, code }: { error: string; code: string }): WarmforkError {
  const known = CODES.find(([, codes]) => codes.split(/\s+/).includes(code))?.[0];
  return new (code.endsWith("_not_found") ? NotFound : (known ?? WarmforkError))(error, code);
}

export function ignoreNotFound(error: unknown): void {
  if (!(error instanceof NotFound)) throw error;
}

export function warn(text: string): void {
  process.emitWarning(text, "WarmforkWarning");
}
