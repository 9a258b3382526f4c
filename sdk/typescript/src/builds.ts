/** Starts a recipe's build, and follows it to its end. */

import { StringDecoder } from "node:string_decoder";

import { BuildFailed, errorFrom } from "./errors.js";
import type { BuildOptions } from "./options.js";
import type { Snapshot } from "./replies.js";
import type { Session } from "./session.js";
import { segment, snapshot } from "./wire.js";

export async function build(session: Session, options: BuildOptions): Promise<Snapshot> {
  const { onLog, ...fields } = options;
  const { id } = await session.create("/v1/builds", fields);
  const [path, decoder, { signal }] = [`/v1/builds/${segment(id)}`, new StringDecoder(), fields];
  const query = { offset: 0, follow: true };
  const resume = () => ({ method: "GET", path: `${path}/log`, query, signal });
  // The log ends when the build does, so it is also the way to wait.
  for await (const chunk of session.follow(resume, (reply) => reply.chunk())) {
    query.offset += chunk.length;
    const text = decoder.write(chunk);
    if (text) await onLog?.(text);
  }
  const ended = await session.call("GET", path, { signal });
  if (ended.status === "succeeded") return snapshot(ended.snapshot);
  if (ended.status === "failed") throw errorFrom(ended);
  throw new BuildFailed(`the build ${id} is ${ended.status}`, "build_failed");
}
