/** Translates between this package's names and values, and the daemon's. */

import { InvalidRequest } from "./errors.js";
import type { Command, LabelFilter } from "./options.js";
import type * as replies from "./replies.js";

/** JSON from the daemon, whose shape `/openapi.json` gives. */
export type Json = any;

/** The keys of these are the caller's or the code's own, and stay as they are. */
const VERBATIM = new Set(
  "answer args columns env headers index kwargs labels reported result rows vars".split(" "),
);

function renamed(value: Json, rename: (key: string) => string): Json {
  if (Array.isArray(value)) return value.map((item) => renamed(item, rename));
  if (typeof value !== "object" || value === null) return value;
  const entries = Object.entries(value);
  return Object.fromEntries(
    entries.map(([key, item]) => [rename(key), VERBATIM.has(key) ? item : renamed(item, rename)]),
  );
}

export function snakeCased(value: object): Json {
  return renamed(value, (key) => key.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`));
}

export function camelCased(value: Json): Json {
  return renamed(value, (key) => key.replace(/_[a-z]/g, (pair) => pair.slice(1).toUpperCase()));
}

export function argumentsOf(command: Command): readonly string[] {
  return typeof command === "string" ? ["/bin/sh", "-c", command] : command;
}

export function labelQuery(labels: LabelFilter): { label: string[] } {
  const label = Object.entries(labels).map(([key, value]) => {
    // The daemon would split such a key, and match other labels than were meant.
    if (key.includes("=")) {
      throw new InvalidRequest("a label's key cannot hold `=`", "invalid_argument");
    }
    return value === null ? key : `${key}=${value}`;
  });
  return { label };
}

/** An id or a tag as part of a path. */
export function segment(name: string): string {
  // No quoting keeps these from naming another route.
  if (["", ".", ".."].includes(name)) {
    throw new InvalidRequest(`"${name}" is not an id or a tag`, "invalid_argument");
  }
  return encodeURIComponent(name);
}

// Each of the following fills in what the daemon leaves out when it is empty.

export function execResult(body: Json): replies.ExecResult {
  const ok = body.outcome === "exited" && body.exitCode === 0;
  return { stdout: "", stderr: "", error: null, ...body, ok };
}

export function cellResult(body: Json): replies.CellResult {
  const absent = { traceback: null, interpreterRestarted: false };
  const images = body.images.map(({ mime, data }: Json) => ({
    mime,
    data: Buffer.from(data, "base64"),
  }));
  return { ...absent, ...body, ...execResult(body), images };
}

export function runResult(body: Json): replies.RunResult {
  return { ...body, ok: body.error === null };
}

export function fileInfo(body: Json): replies.FileInfo {
  return { ...body, mode: parseInt(body.mode, 8) };
}

export function processInfo({ event: _, ...fields }: Json): replies.ProcessInfo {
  return fields;
}

function labelled(body: Json): Json {
  return { labels: {}, expiresAtUnix: null, warning: null, ...body };
}

export function sandboxInfo(body: Json): replies.SandboxInfo {
  const limits = Object.entries(body.limits ?? {}).filter(([, limit]) => limit !== null);
  const absent = { reason: null, idlePauseSecs: null, network: null };
  const alone = { worker: null, placement: null, checkpointSecs: null, restored: null };
  return { ...absent, ...alone, volumes: [], ...labelled(body), limits: Object.fromEntries(limits) };
}

export function snapshot(body: Json): replies.Snapshot {
  return { basedOn: null, branchedFrom: null, ...labelled(body) };
}
