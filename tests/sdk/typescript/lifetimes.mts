import assert from "node:assert/strict";
import { once } from "node:events";
import { connect } from "node:net";
import { test } from "node:test";

import {
  assertFields,
  client,
  eventually,
  firstText,
  newLabels,
  ODD_TEXTS,
  TAG,
} from "./support.mjs";
import {
  BuildFailed,
  Client,
  Conflict,
  InvalidRequest,
  NotFound,
  Unauthorized,
  Unavailable,
} from "./support.mjs";

test("a sandbox is deleted at the end of its block", async () => {
  const sandbox = await client.fork(TAG);
  {
    await using same = await client.sandbox(sandbox.id);
    assertFields(same.info, { status: "running", snapshotTag: TAG, reason: null, limits: {} });
  }
  await assert.rejects(sandbox.refresh(), { name: NotFound.name, code: "sandbox_not_found" });
  await sandbox.delete();
});

test("labels list and delete", async () => {
  await using own = newLabels();
  const odd = Object.fromEntries(ODD_TEXTS.map((text) => [text.replace("=", ""), text]));
  const labels = { ...own.labels, ...odd, camelCase: "", snake_case: "" };
  const ids = (await client.forkMany(TAG, 2, { labels })).map(({ id }) => id);
  const other = await client.fork(TAG, { labels: own.labels });
  assert.deepEqual(
    (await client.sandboxes(labels)).map(({ info }) => info.labels),
    [labels, labels],
  );
  assert.equal((await client.sandboxes({ ...own.labels, "a\nb": null })).length, 2);
  for (const tooWide of [{}, { [`test=${own.labels.test}`]: null }]) {
    await assert.rejects(client.deleteSandboxes(tooWide), InvalidRequest);
  }
  assert.deepEqual((await client.deleteSandboxes(labels)).sort(), ids.sort());
  assert.deepEqual(
    (await client.sandboxes(own.labels)).map(({ id }) => id),
    [other.id],
  );
});

test("a time to live is changed, and ends", async () => {
  await using own = newLabels();
  const { labels } = own;
  const sandbox = await client.fork(TAG, { labels, ttlSecs: 3600, limits: { processes: 99 } });
  assert(sandbox.info.expiresAtUnix);
  const cleared = await sandbox.update({ ttlSecs: null });
  assertFields(cleared, { expiresAtUnix: null, labels, limits: { processes: 99 } });
  await sandbox.update({ ttlSecs: 1 });
  await eventually(async () => (await client.sandboxes(labels)).length === 0);
});

test("mistakes are refused", async () => {
  await assert.rejects(client.fork("no-such-tag"), NotFound);
  await assert.rejects(client.sandbox(".."), InvalidRequest);
  await assert.rejects(client.sandbox("../snapshots"), NotFound);
  assert.throws(() => new Client({ url: "localhost:8889" }), TypeError);
});

const token = process.env["WARMFORK_TOKEN"];
test("an option overrides the token", { skip: !token && "the daemon has none" }, async () => {
  assert.equal((await new Client({ token: `${token}\n` }).snapshot(TAG)).tag, TAG);
  await assert.rejects(new Client({ token: "wrong" }).snapshots(), Unauthorized);
});

test("a port is exposed", async () => {
  await using sandbox = await client.fork(TAG);
  const server = `import socket; s = socket.create_server(("127.0.0.1", 7000)); print(flush=True)
s.accept()[0].sendall(b"hello")`;
  await firstText(await sandbox.spawn(["python3", "-c", server]));
  const exposed = await sandbox.expose(7000);
  const [host, port] = exposed.address.split(":");
  const connection = connect(Number(port), host);
  assert.equal(`${await once(connection, "data")}`, "hello");
  connection.destroy();
  await assert.rejects(sandbox.expose(7001, { hostPort: Number(port) }), Conflict);
  assert.deepEqual((await sandbox.refresh()).ports, [exposed]);
  await sandbox.unexpose(7000);
  assert.deepEqual((await sandbox.refresh()).ports, []);
});

test("a network and a secret are set", async () => {
  const env = { KEY: { value: "swordfish", secret: true } };
  await using sandbox = await client.fork(TAG, { env });
  assertFields(sandbox.info, { network: null, hasSecrets: true });
  assert.equal((await sandbox.exec("echo $KEY")).stdout, "swordfish\n");
  const credentials = [{ domain: "b.test", headers: { "X-Key": "k" }, allowPlainHttp: true }];
  const policy = { allow: ["a.test:80"], bytesPerSec: 1 << 20 };
  const { network } = await sandbox.setNetwork({ ...policy, credentials });
  assert.deepEqual(network, { ...policy, credentialDomains: ["b.test"] });
});

test("branching needs a microVM", async () => {
  await using own = newLabels();
  const { labels } = own;
  const sandbox = await client.fork(TAG, { labels });
  if (sandbox.info.rung !== "microvm") {
    await assert.rejects(sandbox.branch(), Unavailable);
    await assert.rejects(sandbox.rollback(TAG), Unavailable);
    return await assert.rejects(sandbox.pause(), Unavailable);
  }
  await sandbox.cell("x = 1");
  const { tag } = await sandbox.branch({ labels, ttlSecs: 3600 });
  await sandbox.cell("x = 2");
  assert.equal((await (await client.fork(tag, { labels })).cell("x")).result, "1");
  assert.equal((await sandbox.pause()).status, "paused");
  assert.equal((await sandbox.resume()).status, "running");
  await sandbox.rollback(tag);
  assert.equal((await sandbox.cell("x")).result, "1");
});

test("snapshots are built, labelled and deleted", async () => {
  await using own = newLabels();
  const [{ labels }, log] = [own, [] as string[]];
  const tag = `sdk-${labels.test}`;
  const recipe = (step: string) => `base = "${TAG}"\n[[step]]\nrun = "${step}"`;
  const options = { tag, recipe: recipe(`echo ${tag} é | tee /built`) };
  assertFields(await client.build({ ...options, onLog: (text) => log.push(text) }), { tag });
  assert(log.join("").includes(`${tag} é\n`));
  assert((await client.updateSnapshot(tag, { labels, ttlSecs: 3600 })).expiresAtUnix);
  assert.deepEqual(
    (await client.snapshots(labels)).map((snapshot) => snapshot.tag),
    [tag],
  );
  assert.deepEqual(await client.deleteSnapshots(labels), [tag]);

  await client.build(options);
  await client.deleteSnapshot(tag);
  await assert.rejects(client.snapshot(tag), NotFound);
  await assert.rejects(client.build({ tag, recipe: recipe("exit 3") }), BuildFailed);
});

test("a fork takes from a pool", async () => {
  assertFields(await client.setPool(TAG, { min: 1, max: 2 }), { snapshotTag: TAG, min: 1, max: 2 });
  try {
    await eventually(async () => (await client.pools())[0]!.ready);
    await using sandbox = await client.fork(TAG);
    assert(sandbox.info.pooled);
  } finally {
    await client.deletePool(TAG);
  }
  assert.deepEqual(await client.pools(), []);
});
