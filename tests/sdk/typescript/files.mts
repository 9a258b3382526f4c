import assert from "node:assert/strict";
import { lstatSync, readdirSync } from "node:fs";
import { test } from "node:test";

import {
  assertFields,
  client,
  Conflict,
  NotFound,
  ODD_TEXTS,
  scratch,
  TAG,
  warningsOf,
} from "./support.mjs";

test("odd names stay text", async () => {
  await using sandbox = await client.fork(TAG);
  for (const name of ODD_TEXTS) {
    await sandbox.files.write(`/tmp/new/${name}`, name);
    assert.equal(await sandbox.files.readText(`/tmp/new/${name}`), name);
  }
  const names = (await sandbox.files.list("/tmp/new")).map(({ name }) => name);
  assert.deepEqual(names, [...ODD_TEXTS].sort());
});

test("files are made, moved and removed", async () => {
  await using sandbox = await client.fork(TAG);
  const [{ files }, user] = [sandbox, "root"];
  await files.mkdir("/tmp/a/b", { mode: 0o750, user });
  await files.write("/tmp/a/one", Uint8Array.of(0, 255), { mode: 0o600, user });
  await files.move("/tmp/a/one", "/tmp/a/two", { user });
  assertFields(await files.stat("/tmp/a/b"), { kind: "folder", mode: 0o750, target: null });
  assertFields(await files.stat("/tmp/a/two"), { kind: "file", mode: 0o600, size: 2 });
  assert.deepEqual(await files.read("/tmp/a/two"), Buffer.of(0, 255));
  await assert.rejects(files.remove("/tmp/a"), Conflict);
  await files.remove("/tmp/a", { recursive: true });
  await assert.rejects(files.read("/tmp/a/two"), { name: NotFound.name, code: "file_not_found" });
});

test("a folder comes back as it went", async () => {
  await using sandbox = await client.fork(TAG);
  using local = scratch();
  const deep = `${"long".repeat(30)}/日本 語`;
  local.sh(String.raw`mkdir -p "é/${deep}"; cd é
    printf '#!/bin/sh\necho ran' >run; chmod 751 run; touch -d @1000000000 run
    ln -s "${deep}/empty" far; cd "${deep}"; ln -s ../../run up
    : >empty; head -c 512 /dev/urandom >"$(printf 'caf\351\n"')"; chmod 555 .`);
  const described = (folder: string) =>
    local.sh(String.raw`cd ${folder}; find . -mindepth 1 -printf '%p %M %l\n' | LC_ALL=C sort
      find . -type f -printf '%Ts ' -exec cksum {} \; | LC_ALL=C sort`);

  await sandbox.files.upload(`${local.path}/é`, "/tmp/copy");
  assert.equal((await sandbox.exec("ln -s copy /tmp/link; /tmp/copy/run")).stdout, "ran\n");
  for (const path of ["/tmp/copy", "/tmp/link"]) {
    await sandbox.files.download(path, `${local.path}/zurück`);
    assert.deepEqual(described("zurück"), described("é"));
  }
});

test("a file keeps its mode, but not setuid", async () => {
  await using sandbox = await client.fork(TAG);
  using local = scratch();
  local.sh("echo x >tool; chmod 750 tool");
  await sandbox.files.upload(`${local.path}/tool`, "/tmp/tool");
  assert.equal((await sandbox.files.stat("/tmp/tool")).mode, 0o750);
  assert((await sandbox.exec("chmod 4711 /tmp/tool && ln -s tool /tmp/link")).ok);
  await sandbox.files.download("/tmp/link", `${local.path}/new/tool`);
  assert.equal(lstatSync(`${local.path}/new/tool`).mode, 0o100711);
});

test("a link out of a folder is left out", async () => {
  await using sandbox = await client.fork(TAG);
  using local = scratch();
  await sandbox.exec("mkdir /tmp/out && cd /tmp/out && ln -s ../beside link && touch file");
  const warnings = await warningsOf(() => sandbox.files.download("/tmp/out", local.path));
  assert.deepEqual([readdirSync(local.path), warnings.length], [["file"], 1]);
});

test("a refused upload says why", async () => {
  await using sandbox = await client.fork(TAG);
  using local = scratch();
  local.sh("truncate -s 16M large");
  await assert.rejects(sandbox.files.upload(`${local.path}/large`, "/etc/passwd/below"), Conflict);
  await assert.rejects(sandbox.files.upload(`${local.path}/missing`, "/tmp/x"), { code: "ENOENT" });
});

test("transfers take constant memory", async (context) => {
  await using sandbox = await client.fork(TAG);
  if (process.env["WARMFORK_IN_LAB"]) return context.skip("too large for an emulated guest");
  using local = scratch();
  // Far more than the garbage that Node lets gather.
  const mib = 384;
  local.sh(`mkdir source; truncate -s ${mib}M source/large; echo end >>source/large`);
  const peakKib = process.resourceUsage().maxRSS;
  for (const part of ["", "/large"]) {
    await sandbox.files.upload(`${local.path}/source${part}`, "/tmp/copy");
    await sandbox.files.download("/tmp/copy", `${local.path}/back${part}`);
    await sandbox.files.remove("/tmp/copy", { recursive: true });
    local.sh("cmp source/large back/large; rm -r back");
  }
  const grownMib = (process.resourceUsage().maxRSS - peakKib) / 1024;
  assert(grownMib < mib / 2, `it grew by ${grownMib} MiB`);
});
