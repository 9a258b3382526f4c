/** Background processes. */

import { decoders } from "./execution.js";
import type { Abortable } from "./options.js";
import type { Output, ProcessInfo } from "./replies.js";
import type { Reply } from "./reply.js";
import type { Session } from "./session.js";
import { type Json, processInfo } from "./wire.js";

/** A long wait is made of short ones, each of which has its own retries. */
const WAIT_SECS = 30;

/** A process that belongs to its sandbox, and outlives this handle. */
export class Process {
  readonly id: number;
  /** As it was last seen. */
  info: ProcessInfo;
  readonly #session: Session;
  readonly #path: string;

  /** @internal */
  constructor(session: Session, sandboxPath: string, body: Json) {
    this.info = processInfo(body);
    this.id = this.info.id;
    this.#session = session;
    this.#path = `${sandboxPath}/processes/${this.id}`;
  }

  /** Returns when it has ended, or with the status `running` after `timeoutSecs`. */
  async wait(options: { timeoutSecs?: number } & Abortable = {}): Promise<ProcessInfo> {
    let { timeoutSecs: left = Infinity, signal } = options;
    do {
      const query = { wait_secs: Math.min(left, WAIT_SECS) };
      this.info = processInfo(await this.#session.call("GET", this.#path, { query, signal }));
      left -= query.wait_secs;
    } while (this.info.status === "running" && left > 0);
    return this.info;
  }

  /**
   * Its output from `offset` until it ends, or with `follow: false`, as far as there is any.
   * A piece that starts beyond the end of the one before shows that the guest dropped some.
   */
  output(options: { offset?: number; follow?: boolean } & Abortable = {}): AsyncGenerator<Output> {
    let { offset = 0, follow = true, signal } = options;
    const [path, decoder] = [`${this.#path}/output`, decoders()];
    const read = async (reply: Reply): Promise<Output | undefined> => {
      let event;
      while ((event = await reply.event()).event !== "process") {
        if (event.event !== "output") continue;
        const stream: Output["stream"] = event.stream;
        const data = Buffer.from(event.data, "base64");
        offset = event.offset + data.length;
        return { stream, offset: event.offset, data, text: decoder[stream].write(data) };
      }
      this.info = processInfo(event);
      return undefined;
    };
    const resume = () => ({ method: "GET", path, query: { offset, follow }, signal });
    return this.#session.follow(resume, read);
  }

  /** Writes to its input, and with `close` then ends that. */
  async write(data: string | Uint8Array, { close }: { close?: boolean } = {}): Promise<void> {
    await this.#session.call("POST", `${this.#path}/stdin`, { content: data, query: { close } });
  }

  async signal(signal: string | number = "TERM"): Promise<void> {
    await this.#session.call("POST", `${this.#path}/signal`, { json: { signal } });
  }

  async resize(rows: number, cols: number): Promise<void> {
    await this.#session.call("POST", `${this.#path}/resize`, { json: { rows, cols } });
  }

  /** Kills all that it started, and forgets it. */
  async delete(): Promise<void> {
    await this.#session.call("DELETE", this.#path);
  }
}
