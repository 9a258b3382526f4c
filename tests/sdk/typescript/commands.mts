import assert from "node:assert/strict";
import { test } from "node:test";

import {
  assertFields,
  client,
  firstText,
  ODD_TEXTS,
  PATIENCE,
  SCALE,
  TAG,
  textsOf,
} from "./support.mjs";
import { Conflict, InvalidRequest, NotFound, SandboxLost } from "./support.mjs";

/** The halves of one character, which cannot come in one piece: the second waits for a file. */
const SPLIT_CHARACTER = String.raw`printf 'a\346\227'
  until [ -e /tmp/go ]; do sleep 0.05; done; printf '\245'`;

test("text has a shell, and a list has none", async () => {
  await using sandbox = await client.fork(TAG);
  const failed = await sandbox.exec("echo $((6 * 7)); echo no >&2; exit 3");
  assertFields(failed, { stdout: "42\n", stderr: "no\n", exitCode: 3, ok: false });
  const printed = await sandbox.exec(["printf", "%s|", ...ODD_TEXTS]);
  assertFields(printed, { stdout: `${ODD_TEXTS.join("|")}|`, ok: true, error: null });
});

test("a command has its settings", async () => {
  await using sandbox = await client.fork(TAG);
  const env = { camelCase: ODD_TEXTS.join("") };
  const options = { user: "root", workdir: "/usr", env, stdin: "é" };
  const { stdout } = await sandbox.exec('pwd; id -un; printf %s "$camelCase"; cat', options);
  assert.equal(stdout, `/usr\nroot\n${env.camelCase}é`);
  const dumped = await sandbox.exec("od -An -tx1", { stdin: Uint8Array.of(0, 255) });
  assert.equal(dumped.stdout.trim(), "00 ff");
});

test("what the code did is a result", async () => {
  await using sandbox = await client.fork(TAG);
  const slow = await sandbox.exec("echo begun; sleep 600", { timeoutSecs: SCALE });
  assertFields(slow, { outcome: "timeout", stdout: "begun\n", ok: false });
  const loud = await sandbox.exec("seq 1000", { maxOutputBytes: 4 });
  assertFields(loud, { stdout: "1\n2\n", truncated: true });
  assertFields(await sandbox.exec(["no-such-program"]), { outcome: "not_started" });
});

test("output streams in whole characters", async () => {
  await using sandbox = await client.fork(TAG);
  const [out, errors]: [string[], string[]] = [[], []];
  const result = await sandbox.exec(String.raw`${SPLIT_CHARACTER}; printf 'b\346' >&2`, {
    timeoutSecs: PATIENCE,
    onStdout: (text) => out.push(text) && sandbox.files.write("/tmp/go", ""),
    onStderr: (text) => errors.push(text),
  });
  assert.deepEqual([out, errors.join("")], [["a", "日"], "b\ufffd"]);
  assertFields(result, { stdout: "a日", stderr: "b\ufffd", ok: true });
});

test("a lost sandbox is an error", async () => {
  await using sandbox = await client.fork(TAG);
  const onStdout = () => process.kill(sandbox.info.pid!, "SIGKILL");
  await assert.rejects(sandbox.exec("echo; sleep 600", { onStdout }), SandboxLost);
  assert.equal((await sandbox.refresh()).status, "lost");
});

test("a call can be aborted", async () => {
  await using sandbox = await client.fork(TAG);
  const controller = new AbortController();
  const options = { signal: controller.signal, onStdout: () => controller.abort() };
  await assert.rejects(sandbox.exec("echo; sleep 600", options), { name: "AbortError" });
});

test("a process is found again and replayed", async () => {
  await using sandbox = await client.fork(TAG);
  const started = await sandbox.spawn("printf ab; cat; exit 4", { stdin: true });
  assertFields(await started.wait({ timeoutSecs: 0 }), { status: "running", exitCode: null });
  await started.write("日本");
  await started.write(Buffer.from("!"), { close: true });
  const found = await sandbox.process(started.id);
  assertFields(await found.wait(), { outcome: "exited", exitCode: 4, outputEnd: 9 });
  assert.equal((await textsOf(found)).join(""), "ab日本!");
  assert.equal((await textsOf(found, { offset: 5 })).join(""), "本!");
  await assert.rejects(found.write("more"), { name: Conflict.name, code: "input_closed" });

  assert.deepEqual(
    (await sandbox.processes()).map(({ id }) => id),
    [started.id],
  );
  await found.delete();
  await assert.rejects(sandbox.process(started.id), NotFound);
  await assert.rejects(sandbox.spawn(["no-such-program"]), InvalidRequest);
});

test("a process is followed in whole characters", async () => {
  await using sandbox = await client.fork(TAG);
  const [process, seen] = [await sandbox.spawn(SPLIT_CHARACTER), [] as unknown[]];
  for await (const { offset, text } of process.output()) {
    seen.push(offset, text);
    if (offset === 0) assert.deepEqual(await textsOf(process, { follow: false }), ["a"]);
    await sandbox.files.write("/tmp/go", "");
  }
  assert.deepEqual([seen, process.info.exitCode], [[0, "a", 3, "日"], 0]);
});

test("a terminal is resized, and its process signalled", async () => {
  await using sandbox = await client.fork(TAG);
  const script = "stty size; read line; stty size; exec sleep 600";
  const process = await sandbox.spawn(script, { pty: { rows: 24, cols: 80 } });
  assert.match(await firstText(process), /^24 80/);
  await process.resize(50, 132);
  await process.write("\n");
  let screen = "";
  for await (const { text } of process.output()) if ((screen += text).includes("50 132")) break;
  await process.signal();
  assertFields(await process.wait(), { pty: true, outcome: "signaled", exitCode: -15 });
});
