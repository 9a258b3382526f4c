/** One attempt at a request, with `fetch`. */

import { ConnectionLost, warn } from "./errors.js";
import type { Abortable, Idempotent } from "./options.js";
import { lost, Reply } from "./reply.js";
import { snakeCased } from "./wire.js";

export interface Request extends Abortable, Idempotent {
  method: string;
  path: string;
  json?: object;
  query?: Record<string, string | number | boolean | string[] | undefined>;
  /** A function makes a streamed body anew for each attempt. */
  content?: string | Uint8Array | (() => AsyncIterable<Uint8Array>);
}

interface Dispatcher {
  dispatch(options: object, handler: object): boolean;
}

/**
 * Node's `fetch` gives up after five minutes of silence, and has no option for that. So requests
 * go to its own dispatcher with those limits off. TCP's keep-alive finds a dead daemon.
 */
const patient: Dispatcher = {
  dispatch(options, handler) {
    const version = parseInt(process.versions["undici"] ?? "") >= 8 ? 2 : 1;
    const own = Reflect.get(globalThis, Symbol.for(`undici.globalDispatcher.${version}`));
    return own.dispatch({ ...options, headersTimeout: 0, bodyTimeout: 0 }, handler);
  },
};

export async function attempt(url: string, token: string, request: Request): Promise<Reply> {
  const { method, json, content, idempotencyKey, signal } = request;
  const headers = new Headers({ "User-Agent": "warmfork-node" });
  if (token) headers.set("Authorization", `Bearer ${token}`);
  if (idempotencyKey !== undefined) headers.set("Idempotency-Key", idempotencyKey);
  if (json) headers.set("Content-Type", "application/json");
  else if (content !== undefined) headers.set("Content-Type", "application/octet-stream");

  // `fetch` reports a local file that cannot be read as a fault of the network.
  let unreadable: unknown;
  async function* watched(source: AsyncIterable<Uint8Array>) {
    try {
      yield* source;
    } catch (error) {
      throw (unreadable = error);
    }
  }
  const bytes = typeof content === "function" ? watched(content()) : content;
  const body = json ? JSON.stringify(snakeCased(json)) : bytes;
  // In case it must follow a redirect, `fetch` would otherwise keep all of a streamed body.
  const uncopied = { redirect: "error", window: null, duplex: "half" };
  const init = { method, headers, body, signal, dispatcher: patient, ...uncopied };
  const target = url + request.path + queryString(request.query);

  let response;
  try {
    response = await fetch(target, init as RequestInit);
  } catch (error) {
    signal?.throwIfAborted();
    const { cause } = error as Error;
    if (unreadable || !cause) throw unreadable ?? error;
    if (!neverConnected(cause)) throw lost(cause);
    throw new ConnectionLost(`cannot connect to ${url}: ${cause}`, "connection_failed", { cause });
  }
  const warning = response.headers.get("Warning");
  if (warning) textsOf(warning).forEach(warn);
  return new Reply(response, signal);
}

function queryString(query: Request["query"] = {}): string {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values ?? []].flat().map((value) => `${name}=${encodeURIComponent(value)}`),
  );
  return pairs.length > 0 ? `?${pairs.join("&")}` : "";
}

function neverConnected(cause: unknown): boolean {
  if (cause instanceof AggregateError) return cause.errors.every(neverConnected);
  const { code, syscall } = cause as NodeJS.ErrnoException;
  return code === "UND_ERR_CONNECT_TIMEOUT" || syscall === "connect" || syscall === "getaddrinfo";
}

function textsOf(warnings: string): string[] {
  const quoted = [...warnings.matchAll(/\d{3} \S+ "((?:[^"\\]|\\.)*)"/g)];
  return quoted.length > 0 ? quoted.map(([, text]) => text!.replace(/\\(.)/g, "$1")) : [warnings];
}
