/** What callers pass in. Each name is the REST API's, in camel case. */

/** Text is for `/bin/sh -c`; a list of arguments needs no shell. */
export type Command = string | readonly string[];
/** A value of null matches any. */
export type LabelFilter = Record<string, string | null>;
/** If it returns a promise, the next piece waits for that. */
export type TextHandler = (text: string) => unknown;

export interface ClientOptions {
  /** WARMFORK_URL by default, or else loopback. */
  url?: string;
  /** WARMFORK_TOKEN by default. */
  token?: string;
  /** How often a call is sent again where that is safe; 5 by default. */
  retries?: number;
}

export interface Abortable {
  signal?: AbortSignal;
}

export interface Idempotent {
  /** Made up by default. Set it to repeat a create from another run of your program. */
  idempotencyKey?: string;
}

export interface AsUser {
  /** The snapshot's by default. */
  user?: string;
}

/** Headers that the host adds to requests for a domain. They never enter the guest. */
export interface Credential {
  domain: string;
  headers: Record<string, string>;
  allowPlainHttp?: boolean;
}

/** What a sandbox may reach. With nothing in `allow`, that is nothing. */
export interface Network {
  allow?: readonly string[];
  bytesPerSec?: number;
  credentials?: readonly Credential[];
}

export interface Limits {
  cpuMillicores?: number;
  diskBytesPerSec?: number;
  diskOpsPerSec?: number;
  diskMib?: number;
  processes?: number;
}

/** A volume, by its name, and the folder that shows it. */
export interface Mount {
  name: string;
  path: string;
}

export interface VolumeOptions {
  sizeMib?: number;
  mode?: "sync" | "async";
  maxLossSecs?: number;
}

/** In an update `labels` replaces all of them, `ttlSecs` counts from now, and null removes it. */
export interface Lifetime {
  labels?: Record<string, string>;
  ttlSecs?: number | null;
}

export interface SandboxLifetime extends Lifetime {
  idlePauseSecs?: number | null;
}

export interface ForkOptions extends SandboxLifetime, Idempotent, Abortable {
  /** A secret keeps its sandbox from being branched by mistake. */
  env?: Record<string, string | { value: string; secret: boolean }>;
  network?: Network;
  ports?: readonly number[];
  limits?: Limits;
  memoryLimitMib?: number;
  memoryMib?: number;
  vcpus?: number;
  keepSeeds?: boolean;
  minIsolation?: string;
  checkpointSecs?: number;
  volumes?: readonly Mount[];
  explain?: boolean;
}

export interface BranchOptions extends Lifetime, Idempotent {
  tag?: string;
  durable?: boolean;
  allowSecrets?: boolean;
}

export interface BuildOptions extends Idempotent, Abortable {
  /** The text of a `warmfork.toml`, whose paths start at the server's `folder`. */
  recipe?: string;
  folder?: string;
  tag?: string;
  image?: string;
  rung?: string;
  engine?: string;
  noCache?: boolean;
  replace?: boolean;
  onLog?: TextHandler;
}

export interface Bounded {
  timeoutSecs?: number;
  maxOutputBytes?: number;
}

export interface Streamed extends Abortable {
  onStdout?: TextHandler;
  onStderr?: TextHandler;
}

/** Functions of yours, plain or async, that become globals in the sandbox. */
export interface Callbacks {
  /** The code awaits these. */
  callbacks?: Record<string, (...args: any[]) => unknown>;
  /** The code calls these plainly. */
  syncCallbacks?: Callbacks["callbacks"];
}

export interface CommandOptions extends AsUser, Bounded {
  workdir?: string;
  env?: Record<string, string>;
}

export interface ExecOptions extends CommandOptions, Streamed {
  stdin?: string | Uint8Array;
}

export interface SpawnOptions extends CommandOptions, Idempotent {
  /** Keeps its input open. */
  stdin?: boolean;
  pty?: { rows: number; cols: number };
  /** It waits for a reader, as at a pipe, and none of its output is dropped. */
  holdOutput?: boolean;
}

export interface CellOptions extends Bounded, Streamed, Callbacks {}

export interface RunOptions extends Callbacks, Abortable {
  vars?: Record<string, unknown>;
  snapshotTag?: string;
  preload?: readonly string[];
  rung?: string;
  minIsolation?: string;
  timeoutSecs?: number;
  memoryMib?: number;
}
