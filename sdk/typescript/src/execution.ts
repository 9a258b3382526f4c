/** Runs code to its result, passing on its output and answering its callbacks meanwhile. */

import { StringDecoder } from "node:string_decoder";

import { ignoreNotFound, warn } from "./errors.js";
import type { Callbacks, Streamed } from "./options.js";
import type { Output } from "./replies.js";
import type { Session } from "./session.js";
import { type Json, segment } from "./wire.js";

/** For each stream, what holds back a character until it is whole. */
export function decoders(): Record<Output["stream"], StringDecoder> {
  return { stdout: new StringDecoder(), stderr: new StringDecoder() };
}

export function execute<Fields extends object>(
  session: Session,
  path: string,
  options: Fields & Streamed & Callbacks,
): Promise<Json> {
  const { onStdout, onStderr, callbacks, syncCallbacks, signal, ...fields } = options;
  const functions = new Map(Object.entries({ ...callbacks, ...syncCallbacks }));
  const stream = onStdout || onStderr ? true : undefined;
  const json = {
    ...fields,
    stream,
    callbacks: callbacks && Object.keys(callbacks),
    syncCallbacks: syncCallbacks && Object.keys(syncCallbacks),
  };
  if (!stream && functions.size === 0) return session.call("POST", path, { json, signal });

  const [handlers, decoder] = [{ stdout: onStdout, stderr: onStderr }, decoders()];
  const show = (name: Output["stream"], text: string) => text && handlers[name]?.(text);
  return session.send({ method: "POST", path, json, signal }, async (reply) => {
    let event;
    while ((event = await reply.event()).event !== "result") {
      if (event.event === "output") {
        const name: Output["stream"] = event.stream;
        await show(name, decoder[name].write(Buffer.from(event.data, "base64")));
      } else if (event.event === "call") {
        // Not awaited, so that calls overlap.
        void answer(session, event, functions.get(event.name)!);
      }
    }
    await show("stdout", decoder.stdout.end());
    await show("stderr", decoder.stderr.end());
    const { event: _, ...result } = event;
    return result;
  });
}

async function answer(session: Session, call: Json, callback: (...args: Json[]) => unknown) {
  // The code may have stopped waiting, and then its result says why.
  const send = (json: object) =>
    session.call("POST", `/v1/calls/${segment(call.id)}`, { json }).catch(ignoreNotFound);
  try {
    const named = Object.keys(call.kwargs).length > 0 ? [call.kwargs] : [];
    await send({ result: await callback(...call.args, ...named) });
  } catch (error) {
    // The code learns only the class: a message may hold what the sandbox must not see.
    warn(`the callback ${call.name} failed: ${error}`);
    await send({ error: error instanceof Error ? error.name : "Error" }).catch((failure) =>
      warn(`that could not be reported, so its call will time out: ${failure}`),
    );
  }
}
