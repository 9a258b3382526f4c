/** One sandbox. */

import { ignoreNotFound } from "./errors.js";
import { execute } from "./execution.js";
import { Files } from "./files.js";
import type {
  BranchOptions,
  CellOptions,
  Command,
  ExecOptions,
  Network,
  SandboxLifetime,
  SpawnOptions,
} from "./options.js";
import { Process } from "./process.js";
import type { CellResult, ExecResult, Port, SandboxInfo, Snapshot } from "./replies.js";
import type { Session } from "./session.js";
import * as wire from "./wire.js";

/** A sandbox, which `await using` deletes at the end of its block. */
export class Sandbox {
  readonly id: string;
  readonly files: Files;
  /** As it was last seen. */
  info: SandboxInfo;
  readonly #session: Session;
  readonly #path: string;

  /** @internal */
  constructor(session: Session, body: wire.Json) {
    this.info = wire.sandboxInfo(body);
    this.id = this.info.id;
    this.#session = session;
    this.#path = `/v1/sandboxes/${wire.segment(this.id)}`;
    this.files = new Files(session, this.#path);
  }

  /** Runs text with `/bin/sh -c`, or a list with no shell. Whatever it does is a result. */
  async exec(command: Command, { stdin, ...options }: ExecOptions = {}): Promise<ExecResult> {
    const input =
      stdin instanceof Uint8Array
        ? { stdinBase64: Buffer.from(stdin).toString("base64") }
        : { stdin };
    const fields = { ...options, ...input, args: wire.argumentsOf(command) };
    return wire.execResult(await execute(this.#session, `${this.#path}/exec`, fields));
  }

  /** Runs code in the warm interpreter, whose names stay. */
  async cell(code: string, options: CellOptions = {}): Promise<CellResult> {
    const fields = { ...options, code };
    return wire.cellResult(await execute(this.#session, `${this.#path}/cells`, fields));
  }

  /** Raises `KeyboardInterrupt` in the cell that runs. */
  async interrupt(): Promise<void> {
    await this.#session.call("POST", `${this.#path}/interrupt`);
  }

  /** Starts a background process. */
  async spawn(command: Command, options: SpawnOptions = {}): Promise<Process> {
    const fields = { ...options, args: wire.argumentsOf(command) };
    return this.#process(await this.#session.create(`${this.#path}/processes`, fields));
  }

  async process(id: number): Promise<Process> {
    const path = `${this.#path}/processes/${wire.segment(String(id))}`;
    return this.#process(await this.#session.call("GET", path));
  }

  async processes(): Promise<Process[]> {
    const listed: wire.Json[] = await this.#session.call("GET", `${this.#path}/processes`);
    return listed.map((body) => this.#process(body));
  }

  /** Has the daemon's host listen for a port on the sandbox's loopback. */
  expose(port: number, options: { hostPort?: number } = {}): Promise<Port> {
    return this.#session.create(`${this.#path}/ports`, { ...options, port });
  }

  async unexpose(port: number): Promise<void> {
    await this.#session.call("DELETE", `${this.#path}/ports/${wire.segment(String(port))}`);
  }

  /** Replaces the whole policy, and cuts the connections that it no longer allows. */
  setNetwork(network: Network): Promise<SandboxInfo> {
    return this.#see("PUT", "/network", network);
  }

  update(changes: SandboxLifetime): Promise<SandboxInfo> {
    return this.#see("PATCH", "", changes);
  }

  refresh(): Promise<SandboxInfo> {
    return this.#see("GET", "");
  }

  /** Takes a snapshot, which outlives this sandbox. The sandbox runs on. */
  async branch(options: BranchOptions = {}): Promise<Snapshot> {
    return wire.snapshot(await this.#session.create(`${this.#path}/branch`, options));
  }

  /** Gives it a snapshot's memory, disk and processes, under the same id. */
  rollback(tag: string): Promise<SandboxInfo> {
    return this.#see("POST", "/rollback", { tag });
  }

  pause(): Promise<SandboxInfo> {
    return this.#see("POST", "/pause");
  }

  resume(): Promise<SandboxInfo> {
    return this.#see("POST", "/resume");
  }

  /** Returns when nothing of it is left. It may be gone already, as by its time to live. */
  async delete(): Promise<void> {
    await this.#session.call("DELETE", this.#path).catch(ignoreNotFound);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.delete();
  }

  #process(body: wire.Json): Process {
    return new Process(this.#session, this.#path, body);
  }

  async #see(method: string, route: string, json?: object): Promise<SandboxInfo> {
    this.info = wire.sandboxInfo(await this.#session.call(method, this.#path + route, { json }));
    return this.info;
  }
}
