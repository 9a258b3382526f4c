/** A TCP proxy on loopback that spoils what passes between a client and the real daemon. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { type AddressInfo, connect, createServer, type Socket } from "node:net";

import { Client, DAEMON } from "./support.mjs";

interface Cut {
  request: string;
  before: string;
  politely: boolean;
}

/** The events that were whole, and then HTTP's own sign that the body is. */
function ended(reply: string): string {
  const lines = reply.match(/{.*\n/g) ?? [];
  const chunks = lines.map((line) => `${line.length.toString(16)}\r\n${line}\r\n`);
  return `${reply.split("\r\n\r\n")[0]}\r\n\r\n${chunks.join("")}0\r\n\r\n`;
}

export class Proxy {
  sent = "";
  replacement: [string, string] = ["", ""];
  #port = 0;
  readonly #cuts: Cut[] = [];
  readonly #peers = new Set<Socket>();
  readonly #server = createServer((peer) => this.#carry(peer));

  /** After `close`, it has the same port again. */
  async listen(): Promise<this> {
    await once(this.#server.listen(this.#port, "127.0.0.1"), "listening");
    this.#port = (this.#server.address() as AddressInfo).port;
    return this;
  }

  client(retries?: number): Client {
    return new Client({ url: `http://127.0.0.1:${this.#port}`, retries });
  }

  /** Ends the reply to the next request that holds `request`, where it comes to `before`. */
  cut(request: string, before = "HTTP/", politely = false): void {
    this.#cuts.push({ request, before, politely });
  }

  count(text: string): number {
    return this.sent.split(text).length - 1;
  }

  /** Returns when the clients have closed their ends too, so that none will be used again. */
  async close(): Promise<void> {
    this.#peers.forEach((peer) => peer.end());
    await once(this.#server.close(), "close");
  }

  [Symbol.dispose](): void {
    this.#server.close();
    this.#peers.forEach((peer) => peer.destroy());
    assert.deepEqual(this.#cuts, [], "a request that was to be cut never came");
  }

  #carry(peer: Socket): void {
    const daemon = connect(Number(DAEMON.port), DAEMON.hostname);
    const replaced = (data: Buffer) => data.toString("latin1").replace(...this.replacement);
    let due: Cut | undefined;
    let held = "";
    this.#peers.add(peer);
    peer.on("data", (data: Buffer) => {
      const text = replaced(data);
      this.sent += text;
      if (this.#cuts[0] && text.includes(this.#cuts[0].request)) due = this.#cuts.shift();
      daemon.write(text, "latin1");
    });
    daemon.on("data", (data: Buffer) => {
      if (!due) return void peer.write(replaced(data), "latin1");
      held += replaced(data);
      if (!held.includes(due.before)) return;
      const kept = held.slice(0, held.indexOf(due.before));
      peer.end(due.politely ? ended(kept) : kept, "latin1");
      daemon.destroy();
    });
    // An error is followed by a close.
    peer.on("error", () => {}).on("close", () => daemon.destroy());
    daemon.on("error", () => {}).on("close", () => peer.end());
  }
}
