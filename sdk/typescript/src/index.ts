/** Fork, run and branch warmfork sandboxes. */

export { Client } from "./client.js";
export {
  BuildFailed,
  Conflict,
  ConnectionLost,
  InvalidRequest,
  NotFound,
  Overloaded,
  PermissionDenied,
  SandboxLost,
  StorageFull,
  Unauthorized,
  Unavailable,
  UnsafeArchive,
  WarmforkError,
} from "./errors.js";
export type { Files } from "./files.js";
export type * from "./options.js";
export type { Process } from "./process.js";
export type * from "./replies.js";
export type { Sandbox } from "./sandbox.js";
