/** Archives that only a subverted guest would send, so they go straight to the unpacker. */

import assert from "node:assert/strict";
import { test } from "node:test";

import { decode, encode, type Entry, Type } from "../../../sdk/typescript/dist/tar.js";
import { unpack } from "../../../sdk/typescript/dist/unpack.js";
import { scratch, warningsOf } from "./support.mjs";

const END = Buffer.alloc(1024);

function entry(name: string, fields: Partial<Entry> = {}): Buffer {
  const plain = { name, type: Type.file, mode: 0o644, size: 0, modified: 0, link: "" };
  return Buffer.concat([...encode({ ...plain, ...fields })]);
}

const link = (name: string, to: string) => entry(name, { type: Type.link, link: to });
const hardLink = (name: string, to: string) => entry(name, { type: Type.hardLink, link: to });

/** Unpacks into `target`, and checks that nothing beside that has changed. */
async function unpackIn(root: ReturnType<typeof scratch>, ...entries: Buffer[]): Promise<void> {
  let rest = Buffer.concat(entries);
  const read = async () => {
    const piece = rest.subarray(0, 100);
    rest = rest.subarray(100);
    return piece.length > 0 ? piece : undefined;
  };
  root.sh("mkdir -p target; echo old >outside");
  const look = () => root.sh("ls -A; stat -c %a .; stat -c '%a %h %z' outside; cat outside");
  const before = look();
  await unpack(read, `${root.path}/target`).finally(() => assert.deepEqual(look(), before));
}

const REFUSED: Record<string, [RegExp, ...Buffer[]]> = {
  climbs: [/outside the folder/, entry("a/../../outside"), END],
  "climbs in a long name": [/outside the/, entry(`${"a/".repeat(60)}${"../".repeat(61)}x`), END],
  "writes through its own link": [/through/, link("link", "."), entry("link/x"), END],
  "has a hard link out": [/outside the folder/, hardLink("link", "../outside"), END],
  "has a hard link to a link": [/not a file/, link("a/up", ".."), hardLink("up", "a/up"), END],
  "makes the target a link": [/replace the target/, link(".", "x"), END],
  "has a huge name": [/malformed/, entry("name", { type: Type.longName, size: 2 ** 32 })],
  "is not one": [/malformed/, Buffer.alloc(1024, "x")],
  "has no end": [/too soon/, entry("a")],
};

for (const [name, [message, ...entries]] of Object.entries(REFUSED)) {
  test(`an archive that ${name} is refused`, async () => {
    using root = scratch();
    await assert.rejects(unpackIn(root, ...entries), { name: "UnsafeArchive", message });
  });
}

test("an absolute name is refused, and links that were there are not followed", async () => {
  using root = scratch();
  root.sh("mkdir target; ln -s .. target/up; ln -s ../outside target/file");
  const through = [
    entry("up/outside"),
    entry("up", { type: Type.folder }),
    hardLink("x", "up/outside"),
  ];
  for (const bad of [entry(`${root.path}/outside`), ...through]) {
    await assert.rejects(unpackIn(root, bad, END), { code: "unsafe_archive" });
  }
  await unpackIn(root, entry("file"), END);
  root.sh("test ! -L target/file");
});

test("what is dangerous is left out", async () => {
  using root = scratch();
  root.sh("mkdir -m 700 target");
  const kept = [
    entry(".", { type: Type.folder, mode: 0o777 }),
    entry("a", { type: Type.folder, mode: 0o3755 }),
    entry("a/file", { mode: 0o6755 }),
    link("a/top", ".."),
    hardLink("twin", "a/file"),
  ];
  const devices = [entry("device", { type: "3" }), entry("pipe", { type: "6" })];
  const leftOut = [
    ...devices,
    link("absolute", root.path),
    link("up", ".."),
    link("a/on", "top/.."),
  ];
  const warnings = await warningsOf(() => unpackIn(root, ...kept, ...leftOut, END));
  assert.equal(warnings.length, leftOut.length);
  const listed = root.sh(String.raw`cd target; find . -printf '%p %m\n' | LC_ALL=C sort`);
  assert.equal(`${listed}`, ". 700\n./a 755\n./a/file 755\n./a/top 777\n./twin 755\n");
});

test("half a file does not replace a whole one", async () => {
  using root = scratch();
  root.sh("mkdir target; echo whole >target/file");
  await assert.rejects(unpackIn(root, entry("file", { size: 9999 }), END), /too soon/);
  assert.equal(`${root.sh("ls -A target; cat target/file")}`, "file\nwhole\n");
});

test("each of tar's own formats is read", async () => {
  using root = scratch();
  const path = `${"é".repeat(45)}/${"b".repeat(90)}`;
  root.sh(`mkdir -p source/${path}; echo deep >source/${path}/c`);
  for (const format of ["gnu", "pax", "ustar"]) {
    await unpackIn(root, root.sh(`tar -c --format=${format} -C source .`));
    root.sh("diff -r source target; rm -r target");
  }
});

test("a size beyond the octal field is written as tar reads it", () => {
  using root = scratch();
  const header = entry("huge", { size: 2 ** 34 + 1 });
  const listed = root.sh(`echo ${header.toString("base64")} | base64 -d | tar -tv 2>&1 || true`);
  assert.match(`${listed}`, / 17179869185 /);
  assert.equal(decode(header)?.size, 2 ** 34 + 1);
});
