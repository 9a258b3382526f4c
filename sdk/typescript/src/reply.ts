/** A reply's body, read as it comes. */

import { ConnectionLost, errorFrom, WarmforkError } from "./errors.js";
import { camelCased, type Json } from "./wire.js";

export function lost(cause: unknown): ConnectionLost {
  const text = `the connection to the daemon was lost: ${cause}`;
  return new ConnectionLost(text, "connection_lost", { cause });
}

export class Reply {
  readonly status: number;
  readonly headers: Response["headers"];
  readonly #reader: ReadableStreamDefaultReader<Uint8Array> | undefined;
  readonly #signal: AbortSignal | undefined;
  #unread: Buffer = Buffer.alloc(0);

  constructor(response: Response, signal: AbortSignal | undefined) {
    this.status = response.status;
    this.headers = response.headers;
    this.#reader = response.body?.getReader();
    this.#signal = signal;
  }

  async close(): Promise<void> {
    // A body that has failed refuses, with the error that its reader has had already.
    await this.#reader?.cancel().catch(() => {});
  }

  /** Undefined at the end. */
  async chunk(): Promise<Buffer | undefined> {
    try {
      const bytes = (await this.#reader?.read())?.value;
      return bytes && Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
    } catch (error) {
      this.#signal?.throwIfAborted();
      throw lost((error as Error).cause ?? error);
    }
  }

  async *chunks(): AsyncGenerator<Buffer> {
    for (let chunk; (chunk = await this.chunk());) yield chunk;
  }

  async whole(): Promise<Buffer> {
    const chunks = [];
    for await (const chunk of this.chunks()) chunks.push(chunk);
    return Buffer.concat(chunks);
  }

  async json(): Promise<Json> {
    return this.status === 204 ? undefined : this.#decode(await this.whole());
  }

  /** The next line of a stream. Its reader stops at the last, so an end here is a cut. */
  async event(): Promise<Json> {
    const pieces = [];
    let end;
    while ((end = this.#unread.indexOf("\n")) < 0) {
      pieces.push(this.#unread);
      const chunk = await this.chunk();
      if (!chunk) throw lost("its reply ended before the last event");
      this.#unread = chunk;
    }
    const event = this.#decode(Buffer.concat([...pieces, this.#unread.subarray(0, end)]));
    this.#unread = this.#unread.subarray(end + 1);
    if (event.event === "error") throw errorFrom(event);
    return event;
  }

  async error(): Promise<WarmforkError> {
    const body = await this.whole();
    const fields = parsed(body);
    return typeof fields?.code === "string" ? errorFrom(fields) : this.#foreign(body);
  }

  #decode(body: Buffer): Json {
    const fields = parsed(body);
    if (fields === undefined) throw this.#foreign(body);
    return camelCased(fields);
  }

  #foreign(body: Buffer): WarmforkError {
    const text = `not a reply of warmfork's: HTTP ${this.status}, ${body.subarray(0, 200)}`;
    return new WarmforkError(text, "unexpected_reply");
  }
}

function parsed(body: Buffer): Json {
  try {
    return JSON.parse(body.toString());
  } catch {
    return undefined;
  }
}
