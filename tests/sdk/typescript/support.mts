/** What the tests share. */

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomUUID } from "node:crypto";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { setImmediate as turn, setTimeout as sleep } from "node:timers/promises";

import { Client, type Process } from "../../../sdk/typescript/dist/index.js";

export * from "../../../sdk/typescript/dist/index.js";

export const DAEMON = new URL(process.env["WARMFORK_URL"]!);
export const TAG = process.env["WARMFORK_TEST_TAG"]!;
export const SCALE = Number(process.env["WARMFORK_TIME_SCALE"] ?? 1);
/** For code that must not time out. */
export const PATIENCE = 60 * SCALE;

export const ODD_TEXTS = [
  "two words",
  `it's "so" $HOME`,
  "a\nb",
  "-rf",
  "a+b&c=%2F#?\\",
  "日本語 עברית 🙂",
];

export const client = new Client();

export async function eventually(holds: () => unknown): Promise<void> {
  const deadline = Date.now() + 1000 * PATIENCE;
  while (!(await holds())) {
    assert(Date.now() < deadline, "it never came about");
    await sleep(20 * SCALE);
  }
}

/** Checks these fields, among others. */
export function assertFields<T extends object>(actual: T, expected: Partial<T>): void {
  assert.deepEqual(actual, { ...actual, ...expected });
}

export async function textsOf(process: Process, options = {}): Promise<string[]> {
  const texts = [];
  for await (const piece of process.output(options)) texts.push(piece.text);
  return texts;
}

export async function firstText(process: Process): Promise<string> {
  for await (const piece of process.output()) return piece.text;
  assert.fail("it printed nothing");
}

/** Whatever has these is deleted at the end of the block. */
export function newLabels() {
  const labels = { test: randomUUID() };
  const dispose = async () => {
    await client.deleteSandboxes(labels);
    await client.deleteSnapshots(labels);
  };
  return { labels, [Symbol.asyncDispose]: dispose };
}

export function scratch() {
  const path = mkdtempSync(`${tmpdir()}/warmfork-sdk-`);
  const sh = (script: string) => execFileSync("sh", ["-ec", script], { cwd: path });
  const dispose = () => {
    sh("chmod -R u+rwX .");
    rmSync(path, { recursive: true });
  };
  return { path, sh, [Symbol.dispose]: dispose };
}

export async function warningsOf(work: () => Promise<unknown>): Promise<string[]> {
  const texts: string[] = [];
  const note = ({ name, message }: Error) => name === "WarmforkWarning" && texts.push(message);
  process.on("warning", note);
  await work();
  await turn();
  process.off("warning", note);
  return texts;
}
