/** What calls return. */

import type { Limits, Mount } from "./options.js";

export type Outcome =
  | "exited"
  | "signaled"
  | "exception"
  | "not_started"
  | "timeout"
  | "out_of_memory"
  | "guest_crashed"
  | "guest_shut_down";

export interface Result {
  ok: boolean;
  outcome: Outcome;
  error: string | null;
  stdout: string;
  truncated: boolean;
  cpuMs: number;
}

export interface ExecResult extends Result {
  /** Minus the signal if one ended it. */
  exitCode: number;
  stderr: string;
}

/** The first 100 rows and columns of a pandas frame or series. */
export interface Table {
  columns: string[];
  index: unknown[];
  rows: unknown[][];
  totalRows: number;
}

export interface CellResult extends ExecResult {
  /** The `repr` of its last expression. */
  result: string | null;
  traceback: string | null;
  exception: { name: string; message: string; line: number | null } | null;
  images: { mime: string; data: Buffer }[];
  tables: Table[];
  html: string[];
  interpreterRestarted: boolean;
}

export interface RunResult extends Result {
  /** The last value that it gave to `FINAL_VAR`. */
  answer: unknown;
  reported: Record<string, unknown>;
  rung: string;
}

export interface FileInfo {
  name: string;
  kind: "file" | "folder" | "link" | "other";
  size: number;
  mode: number;
  uid: number;
  gid: number;
  modifiedUnix: number;
  target: string | null;
}

export interface ProcessInfo {
  id: number;
  pid: number;
  args: string[];
  pty: boolean;
  status: "running" | "ended";
  outcome: Outcome | null;
  exitCode: number | null;
  error: string | null;
  cpuMs: number;
  outputStart: number;
  outputEnd: number;
}

/** A piece of a process's output. `text` holds the characters that `data` completes. */
export interface Output {
  stream: "stdout" | "stderr";
  offset: number;
  data: Buffer;
  text: string;
}

/** A sandbox's `port`, and the `host:port` on the daemon's host that leads to it. */
export interface Port {
  port: number;
  address: string;
}

export interface Labelled {
  labels: Record<string, string>;
  createdAtUnix: number;
  expiresAtUnix: number | null;
  engine: string | null;
  warning: string | null;
}

export interface SandboxInfo extends Labelled {
  id: string;
  snapshotTag: string;
  rung: string;
  status: "running" | "paused" | "stopped" | "lost";
  reason: string | null;
  pid: number | null;
  memoryLimitMib: number | null;
  idlePauseSecs: number | null;
  limits: Limits;
  network: { allow: string[]; bytesPerSec: number | null; credentialDomains: string[] } | null;
  ports: Port[];
  hasSecrets: boolean;
  pooled: boolean;
  worker: string | null;
  placement: string | null;
  checkpointSecs: number | null;
  /** Its worker was lost, and all that it did after this checkpoint is undone. */
  restored: { lostWorker: string; checkpointAtUnix: number; count: number } | null;
  volumes: Mount[];
}

export interface Snapshot extends Labelled {
  tag: string;
  rung: string | null;
  status: "writing" | "ready" | "failed";
  durable: boolean;
  memoryMib: number;
  vcpus: number;
  basedOn: string | null;
  branchedFrom: string | null;
}

export interface Pool {
  snapshotTag: string;
  min: number;
  max: number;
  target: number;
  ready: number;
  hits: number;
  misses: number;
  warning: string | null;
}

/** A fleet's filesystem, which outlives its `sandbox`. */
export interface Volume {
  name: string;
  sizeMib: number;
  mode: "sync" | "async";
  maxLossSecs: number;
  createdAtUnix: number;
  committedAtUnix: number | null;
  forkedFrom: string | null;
  sandbox: string | null;
}
