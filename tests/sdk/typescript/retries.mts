import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { subscribe, unsubscribe } from "node:diagnostics_channel";
import { test } from "node:test";

import { Proxy } from "./proxy.mjs";
import {
  Client,
  client,
  DAEMON,
  eventually,
  firstText,
  newLabels,
  Overloaded,
} from "./support.mjs";
import { scratch, TAG, textsOf, warningsOf } from "./support.mjs";

const LOST = { name: "ConnectionLost", code: "connection_lost" };

test("a create whose reply is lost happens once", async () => {
  using proxy = await new Proxy().listen();
  await using own = newLabels();
  proxy.cut("POST /v1/sandboxes ");
  proxy.cut("POST /v1/sandboxes ", "snapshot_tag");
  const sandbox = await proxy.client().fork(TAG, { labels: own.labels });
  assert.deepEqual(
    (await client.sandboxes(own.labels)).map(({ id }) => id),
    [sandbox.id],
  );
  proxy.cut("/processes ");
  await sandbox.spawn("true");
  assert.equal((await sandbox.processes()).length, 1);
});

test("a caller may set the key", async () => {
  await using own = newLabels();
  const options = { labels: own.labels, idempotencyKey: own.labels.test };
  assert.equal((await client.fork(TAG, options)).id, (await client.fork(TAG, options)).id);
  await assert.rejects(client.forkMany(TAG, 2, options), { code: "idempotency_conflict" });
});

test("what may have run is not sent again", async () => {
  using proxy = await new Proxy().listen();
  await using sandbox = await proxy.client().fork(TAG);
  const process = await sandbox.spawn("cat >>/tmp/ran", { stdin: true });
  for (const [route, call] of Object.entries({
    "/exec": () => sandbox.exec("echo exec >>/tmp/ran"),
    "/cells": () => sandbox.cell("print('cell', file=open('/tmp/ran', 'a'), flush=True)"),
    "/stdin": () => process.write("stdin\n", { close: true }),
  })) {
    proxy.cut(route);
    await assert.rejects(call, LOST);
  }
  await process.wait();
  assert.equal(await sandbox.files.readText("/tmp/ran"), "exec\ncell\nstdin\n");
});

test("a stream without its result is an error", async () => {
  using proxy = await new Proxy().listen();
  await using sandbox = await proxy.client().fork(TAG);
  const run = () => sandbox.exec("echo out", { onStdout() {} });
  proxy.cut("/exec", '"result"');
  await assert.rejects(run, LOST);
  proxy.cut("/exec", '"result"', true);
  await assert.rejects(run, { ...LOST, message: /last event/ });
  assert.equal(proxy.count("/exec"), 2);
  // That connection was left looking sound, so the next call must be one that can be repeated.
  await sandbox.refresh();
});

test("output is followed on from its offset", async () => {
  using proxy = await new Proxy().listen();
  await using sandbox = await proxy.client().fork(TAG);
  const process = await sandbox.spawn("printf one; read line; printf two >&2", { stdin: true });
  await firstText(process);
  await process.write("\n");
  proxy.cut("/output", '"process"', true);
  assert.deepEqual(await textsOf(process), ["one", "two"]);
  assert.equal(proxy.count("offset=6"), 1);
  proxy.cut("/output", "stderr");
  assert.deepEqual(await textsOf(process), ["one", "two"]);
});

test("a cut download starts again", async () => {
  using proxy = await new Proxy().listen();
  using local = scratch();
  await using sandbox = await proxy.client().fork(TAG);
  const content = Buffer.concat([randomBytes(1e5), Buffer.from("middle"), randomBytes(1e5)]);
  await sandbox.files.write("/tmp/folder/file", content);
  for (const [route, path] of Object.entries({ "/files?": "folder/file", "/archive?": "folder" })) {
    proxy.cut(route, "middle");
    await sandbox.files.download(`/tmp/${path}`, `${local.path}/${path}`);
    assert.deepEqual(local.sh("find folder -type f -exec cat {} +"), content);
  }
});

test("retries are bounded", async () => {
  using proxy = await new Proxy().listen();
  for (let attempt = 0; attempt < 3; attempt++) proxy.cut("GET /v1/snapshots");
  await assert.rejects(proxy.client(2).snapshots(), LOST);
});

test("what never connected is sent again", async () => {
  using proxy = await new Proxy().listen();
  await using sandbox = await proxy.client().fork(TAG);
  await proxy.close();
  await assert.rejects(proxy.client(0).snapshots(), { code: "connection_failed" });
  let reopened: Promise<Proxy> | undefined;
  const reopen = () => (reopened ??= proxy.listen());
  subscribe("undici:client:connectError", reopen);
  assert.equal((await sandbox.exec("echo once")).stdout, "once\n");
  // Not from inside `reopen`, where Node 18 would throw.
  unsubscribe("undici:client:connectError", reopen);
});

test("overload is waited out as told", async () => {
  using proxy = await new Proxy().listen();
  await using own = newLabels();
  const fork = (from: Client) => from.fork(TAG, { labels: own.labels });
  const first = await fork(client);
  // The daemon has a budget of memory that these exceed, and no queue.
  await assert.rejects(async () => {
    for (let count = 0; count < 32; count++) await fork(new Client({ retries: 0 }));
  }, Overloaded);

  proxy.replacement = ["retry-after: ", "retry-after: 360"];
  await assert.rejects(fork(proxy.client()), Overloaded);
  assert.equal(proxy.count("POST"), 1);

  proxy.replacement = ["", ""];
  const waiting = fork(proxy.client());
  await eventually(() => proxy.count("POST") >= 3);
  await first.delete();
  assert.equal((await waiting).info.status, "running");
});

test("a Warning header is a warning", async () => {
  await using own = newLabels();
  const misspelt = { labels: own.labels, ttlSec: 1 };
  const [warning] = await warningsOf(() => client.fork(TAG, misspelt));
  assert.match(warning!, /^(?!299).*ttl_sec/);
});

test("silence is no timeout", async () => {
  await using sandbox = await client.fork(TAG);
  // Node's own dispatcher, with its limits cut from minutes to a moment.
  const keys = [1, 2].map((version) => Symbol.for(`undici.globalDispatcher.${version}`));
  const key = keys.filter((candidate) => candidate in globalThis).at(-1)!;
  const own = Reflect.get(globalThis, key);
  // Node 18 gives them with each request, and later releases leave them to the dispatcher.
  const cut = (limit?: number) => (limit === 0 ? 0 : 100);
  const hasty = {
    dispatch(options: { headersTimeout?: number; bodyTimeout?: number }, handler: object) {
      const [headersTimeout, bodyTimeout] = [options.headersTimeout, options.bodyTimeout].map(cut);
      return own.dispatch({ ...options, headersTimeout, bodyTimeout }, handler);
    },
  };
  const before = keys.map((candidate) => Reflect.get(globalThis, candidate));
  keys.forEach((candidate) => candidate in globalThis && Reflect.set(globalThis, candidate, hasty));
  try {
    const plain = fetch(new URL(`/v1/sandboxes/${sandbox.id}/exec`, DAEMON), {
      method: "POST",
      headers: {
        "Content-Type": "application/json",
        Authorization: `Bearer ${process.env["WARMFORK_TOKEN"]}`,
      },
      body: JSON.stringify({ args: ["sleep", "600"] }),
    });
    const script = "echo; sleep 3";
    const patient = Promise.all([sandbox.exec(script), sandbox.exec(script, { onStdout() {} })]);
    await assert.rejects(plain, ({ cause }) => cause.code === "UND_ERR_HEADERS_TIMEOUT");
    assert((await patient).every(({ ok }) => ok));
  } finally {
    keys.forEach(
      (candidate, index) => before[index] && Reflect.set(globalThis, candidate, before[index]),
    );
  }
});
