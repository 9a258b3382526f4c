/** Sends requests, and decides which may be sent again. */

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

import { ConnectionLost, type WarmforkError } from "./errors.js";
import type { Abortable, ClientOptions, Idempotent } from "./options.js";
import type { Reply } from "./reply.js";
import { attempt, type Request } from "./transport.js";
import type { Json } from "./wire.js";

const DEFAULT_URL = "http://127.0.0.1:8889";
const FIRST_DELAY_MS = 200;
const LONGEST_DELAY_MS = 30_000;
/** A stream that lasted this long was sound, even if it had nothing to say. */
const SOUND_STREAM_MS = 10_000;

/** One call's allowance. */
class Retries {
  used = 0;
  #lost: WarmforkError | undefined;

  constructor(private readonly allowed: number) {}

  /** Returns when it is time for the next attempt, or throws if there is to be none. */
  async wait(error: WarmforkError, { signal }: Request, atLeastMs = 0): Promise<void> {
    if (error.code === "connection_lost") this.#lost = error;
    if (this.used >= this.allowed || atLeastMs > LONGEST_DELAY_MS) {
      // `connection_failed` promises that no attempt arrived.
      throw error.code === "connection_failed" ? (this.#lost ?? error) : error;
    }
    const backoff = Math.min(FIRST_DELAY_MS * 2 ** this.used++, LONGEST_DELAY_MS);
    await sleep(atLeastMs + (backoff * (1 + Math.random())) / 2, undefined, { signal });
  }
}

/** Whether a request does no harm by arriving twice. */
function isRepeatable(request: Request): boolean {
  return request.method === "GET" || request.idempotencyKey !== undefined;
}

export class Session {
  readonly #url: string;
  readonly #token: string;
  readonly #retries: number;

  constructor({ url, token, retries = 5 }: ClientOptions) {
    this.#url = (url || process.env["WARMFORK_URL"] || DEFAULT_URL).replace(/\/+$/, "");
    if (!/^https?:\/\//.test(this.#url)) {
      throw new TypeError(`the daemon's URL must begin with http:// or https://: ${this.#url}`);
    }
    // As read from a file, a token ends in a newline.
    this.#token = (token ?? process.env["WARMFORK_TOKEN"] ?? "").trim();
    // The refusal of `fetch` would quote it.
    if (/[^ -~]/.test(this.#token)) throw new TypeError("the token is not fit for a header");
    this.#retries = retries;
  }

  call(method: string, path: string, rest: Partial<Request> = {}): Promise<Json> {
    return this.send({ method, path, ...rest }, (reply) => reply.json());
  }

  create<Fields extends object>(path: string, options: Fields & Idempotent & Abortable) {
    const { idempotencyKey, signal, ...json } = options;
    return this.call("POST", path, {
      json,
      signal,
      idempotencyKey: idempotencyKey || randomUUID(),
    });
  }

  /** `read` starts afresh if a repeatable request's reply is cut. */
  async send<T>(request: Request, read: (reply: Reply) => Promise<T>): Promise<T> {
    const retries = new Retries(this.#retries);
    for (;;) {
      const reply = await this.#open(request, retries);
      try {
        return await read(reply);
      } catch (error) {
        if (!(error instanceof ConnectionLost && isRepeatable(request))) throw error;
        await retries.wait(error, request);
      } finally {
        await reply.close();
      }
    }
  }

  /** Yields what `read` gives until that is undefined. After a cut it asks `resume` again. */
  async *follow<T>(resume: () => Request, read: (reply: Reply) => Promise<T | undefined>) {
    const retries = new Retries(this.#retries);
    for (;;) {
      const request = resume();
      const [reply, opened] = [await this.#open(request, retries), performance.now()];
      try {
        for (let item; (item = await read(reply)) !== undefined; retries.used = 0) yield item;
        return;
      } catch (error) {
        if (!(error instanceof ConnectionLost)) throw error;
        if (performance.now() - opened > SOUND_STREAM_MS) retries.used = 0;
        await retries.wait(error, request);
      } finally {
        await reply.close();
      }
    }
  }

  async #open(request: Request, retries: Retries): Promise<Reply> {
    for (;;) {
      let reply, refusal;
      try {
        reply = await attempt(this.#url, this.#token, request);
        if (reply.status < 300) return reply;
        refusal = await reply.error();
      } catch (error) {
        if (!(error instanceof ConnectionLost)) throw error;
        if (error.code !== "connection_failed" && !isRepeatable(request)) throw error;
        await retries.wait(error, request);
        continue;
      }
      // These say that nothing was done, so any request may be sent again.
      if (reply.status !== 429 && refusal.code !== "too_many_branches") throw refusal;
      await retries.wait(refusal, request, 1000 * (Number(reply.headers.get("Retry-After")) || 0));
    }
  }
}
