/** A sandbox's files. */

import { mkdir, stat } from "node:fs/promises";
import { dirname, resolve } from "node:path";

import { Conflict, NotFound } from "./errors.js";
import type { Abortable, AsUser } from "./options.js";
import { pack, readFile } from "./pack.js";
import type { FileInfo } from "./replies.js";
import type { Reply } from "./reply.js";
import type { Session } from "./session.js";
import { bytesOf } from "./tar.js";
import { save } from "./target.js";
import type { Request } from "./transport.js";
import { unpack } from "./unpack.js";
import { fileInfo } from "./wire.js";

type Options = AsUser & Abortable;
type WithMode = Options & { mode?: number };

/** A relative path starts in the snapshot's working directory. Writes make missing parents. */
export class Files {
  readonly #session: Session;
  readonly #path: string;

  /** @internal */
  constructor(session: Session, sandboxPath: string) {
    this.#session = session;
    this.#path = `${sandboxPath}/files`;
  }

  read(path: string, options: Options = {}): Promise<Buffer> {
    return this.#get("", path, options, (reply) => reply.whole());
  }

  async readText(path: string, options: Options = {}): Promise<string> {
    return (await this.read(path, options)).toString();
  }

  /** Without `mode`, a file keeps its own, and a new one has 0o644. */
  write(path: string, data: string | Uint8Array, options: WithMode = {}): Promise<void> {
    return this.#put("", path, data, options);
  }

  /** Streams a file to `path`, or what a folder holds into `path`, with modes and links. */
  async upload(local: string, path: string, options: Options = {}): Promise<void> {
    const status = await stat(local);
    if (status.isDirectory()) return this.#put("/archive", path, () => pack(local), options);
    return this.#put("", path, () => readFile(local), { ...options, mode: status.mode & 0o7777 });
  }

  /**
   * Streams a file to `local`, or what a folder holds into `local`, with modes.
   * Setuid bits, devices, pipes and links that may lead out of `local` are left out.
   */
  async download(path: string, local: string, options: Options = {}): Promise<void> {
    if (await this.#isFolder(path, options)) {
      return this.#get("/archive", path, options, (reply) => unpack(() => reply.chunk(), local));
    }
    return this.#get("", path, options, async (reply) => {
      const mode = parseInt(reply.headers.get("Warmfork-Mode") ?? "600", 8);
      await mkdir(dirname(local), { recursive: true });
      await save(bytesOf(resolve(local)), reply.chunks(), { mode });
    });
  }

  /** Describes a link itself, and not what it leads to. */
  async stat(path: string, options: Options = {}): Promise<FileInfo> {
    return fileInfo(await this.#get("/stat", path, options, (reply) => reply.json()));
  }

  async list(path = ".", options: Options = {}): Promise<FileInfo[]> {
    return (await this.#get("/list", path, options, (reply) => reply.json())).map(fileInfo);
  }

  async move(from: string, to: string, { user, signal }: Options = {}): Promise<void> {
    await this.#session.call("POST", `${this.#path}/move`, { json: { from, to, user }, signal });
  }

  async mkdir(path: string, { mode, user, signal }: WithMode = {}): Promise<void> {
    const json = { path, mode: mode?.toString(8), user };
    await this.#session.call("POST", `${this.#path}/mkdir`, { json, signal });
  }

  async remove(path: string, options: Options & { recursive?: boolean } = {}): Promise<void> {
    const { recursive, user, signal } = options;
    await this.#session.call("DELETE", this.#path, { query: { path, recursive, user }, signal });
  }

  #get<T>(route: string, path: string, options: Options, read: (reply: Reply) => Promise<T>) {
    const { user, signal } = options;
    const request = { method: "GET", path: this.#path + route, query: { path, user }, signal };
    return this.#session.send(request, read);
  }

  async #put(route: string, path: string, content: Request["content"], options: WithMode) {
    const query = { path, mode: options.mode?.toString(8), user: options.user };
    await this.#session.call("PUT", this.#path + route, { query, content, signal: options.signal });
  }

  async #isFolder(path: string, options: Options): Promise<boolean> {
    const { kind } = await this.stat(path, options);
    if (kind !== "link") return kind === "folder";
    try {
      return (await this.stat(`${path}/.`, options)).kind === "folder";
    } catch (error) {
      if (error instanceof Conflict || error instanceof NotFound) return false;
      throw error;
    }
  }
}
