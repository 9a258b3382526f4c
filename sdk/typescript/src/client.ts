/** One daemon: its sandboxes, snapshots, pools, volumes and snippets. */

import { build } from "./builds.js";
import { execute } from "./execution.js";
import type {
  BuildOptions,
  ClientOptions,
  ForkOptions,
  LabelFilter,
  Lifetime,
  RunOptions,
  VolumeOptions,
} from "./options.js";
import type { Pool, RunResult, Snapshot, Volume } from "./replies.js";
import { Sandbox } from "./sandbox.js";
import { Session } from "./session.js";
import { type Json, labelQuery, runResult, segment, snapshot } from "./wire.js";

export class Client {
  readonly #session: Session;

  constructor(options: ClientOptions = {}) {
    this.#session = new Session(options);
  }

  /** Makes a sandbox from a snapshot. */
  async fork(tag: string, options: ForkOptions = {}): Promise<Sandbox> {
    return (await this.forkMany(tag, 1, options))[0]!;
  }

  /** Makes all `n`, or none. */
  async forkMany(tag: string, n: number, options: ForkOptions = {}): Promise<Sandbox[]> {
    const fields = { ...options, snapshotTag: tag, n };
    return this.#handles(await this.#session.create("/v1/sandboxes", fields));
  }

  async sandbox(id: string): Promise<Sandbox> {
    const body = await this.#session.call("GET", `/v1/sandboxes/${segment(id)}`);
    return new Sandbox(this.#session, body);
  }

  /** Those that have all of `labels`. */
  async sandboxes(labels: LabelFilter = {}): Promise<Sandbox[]> {
    return this.#handles(await this.#byLabel("GET", "sandboxes", labels));
  }

  /** Needs at least one label, and gives the ids. */
  async deleteSandboxes(labels: LabelFilter): Promise<string[]> {
    return (await this.#byLabel("DELETE", "sandboxes", labels)).deleted;
  }

  /** Returns when the build has ended. It goes on if the caller leaves. */
  build(options: BuildOptions): Promise<Snapshot> {
    return build(this.#session, options);
  }

  async snapshot(tag: string): Promise<Snapshot> {
    return snapshot(await this.#session.call("GET", `/v1/snapshots/${segment(tag)}/info`));
  }

  async snapshots(labels: LabelFilter = {}): Promise<Snapshot[]> {
    return (await this.#byLabel("GET", "snapshots", labels)).map(snapshot);
  }

  async updateSnapshot(tag: string, changes: Lifetime): Promise<Snapshot> {
    const path = `/v1/snapshots/${segment(tag)}`;
    return snapshot(await this.#session.call("PATCH", path, { json: changes }));
  }

  /** Its sandboxes and its branches are not harmed. */
  async deleteSnapshot(tag: string): Promise<void> {
    await this.#session.call("DELETE", `/v1/snapshots/${segment(tag)}`);
  }

  /** Needs at least one label, and gives the tags. */
  async deleteSnapshots(labels: LabelFilter): Promise<string[]> {
    return (await this.#byLabel("DELETE", "snapshots", labels)).deleted;
  }

  /** Keeps `min` sandboxes of a snapshot ready, or up to `max` as demand grows. */
  async setPool(tag: string, size: { min: number; max?: number }): Promise<Pool> {
    return this.#session.call("PUT", `/v1/pools/${segment(tag)}`, { json: size });
  }

  async pools(): Promise<Pool[]> {
    return this.#session.call("GET", "/v1/pools");
  }

  async deletePool(tag: string): Promise<void> {
    await this.#session.call("DELETE", `/v1/pools/${segment(tag)}`);
  }

  /** Makes an empty one, in a fleet. */
  async createVolume(name: string, options: VolumeOptions = {}): Promise<Volume> {
    return this.#session.call("POST", "/v1/volumes", { json: { ...options, name } });
  }

  async volume(name: string): Promise<Volume> {
    return this.#session.call("GET", `/v1/volumes/${segment(name)}`);
  }

  async volumes(): Promise<Volume[]> {
    return this.#session.call("GET", "/v1/volumes");
  }

  /** Makes another with all that `source` holds now, even while that is in use. */
  async forkVolume(source: string, name: string): Promise<Volume> {
    return this.#session.call("POST", `/v1/volumes/${segment(source)}/fork`, { json: { name } });
  }

  /** No sandbox may have it. Its forks stay whole. */
  async deleteVolume(name: string): Promise<void> {
    await this.#session.call("DELETE", `/v1/volumes/${segment(name)}`);
  }

  /** Runs Python once, in a child of its own, on the cheapest rung that can. */
  async run(code: string, options: RunOptions = {}): Promise<RunResult> {
    return runResult(await execute(this.#session, "/v1/run", { ...options, code }));
  }

  #handles(bodies: Json[]): Sandbox[] {
    return bodies.map((body) => new Sandbox(this.#session, body));
  }

  #byLabel(method: string, kind: string, labels: LabelFilter): Promise<Json> {
    return this.#session.call(method, `/v1/${kind}`, { query: labelQuery(labels) });
  }
}
