import assert from "node:assert/strict";
import { test } from "node:test";

import { assertFields, client, PATIENCE, TAG, warningsOf } from "./support.mjs";

test("a cell keeps names, and gives its parts apart", async () => {
  await using sandbox = await client.fork(TAG);
  const good = await sandbox.cell("import sys\nx = 6\nprint('é', file=sys.stderr)\nx * 7");
  assertFields(good, { stdout: "", stderr: "é\n", result: "42", ok: true, exception: null });
  assertFields(good, { images: [], tables: [], html: [], interpreterRestarted: false });
  const bad = await sandbox.cell("y = x\nraise KeyError(y)");
  assertFields(bad, { exception: { name: "KeyError", message: "6", line: 2 }, ok: false });
  assert.match(bad.traceback!, /KeyError: 6/);
});

test("images are bytes", async () => {
  await using sandbox = await client.fork(TAG);
  const code = "class Picture:\n  def _repr_png_(self): return bytes([0, 255])\nPicture()";
  const { images } = await sandbox.cell(code);
  assert.deepEqual(images, [{ mime: "image/png", data: Buffer.of(0, 255) }]);
});

test("a frame is a table", async (context) => {
  await using sandbox = await client.fork(TAG);
  const { exception } = await sandbox.cell("import pandas", { timeoutSecs: PATIENCE });
  if (exception?.name === "ModuleNotFoundError") return context.skip("the snapshot has no pandas");
  const { tables } = await sandbox.cell("pandas.DataFrame({'a_b': [1.5, None]})");
  const rows = [[1.5], [null]];
  assert.deepEqual(tables, [{ columns: ["a_b"], index: [0, 1], rows, totalRows: 2 }]);
});

test("an interrupt keeps the variables", async () => {
  await using sandbox = await client.fork(TAG);
  const options = { onStdout: () => sandbox.interrupt(), timeoutSecs: PATIENCE };
  const endless = await sandbox.cell("kept = 7\nprint(flush=True)\nwhile True: pass", options);
  assert.equal(endless.exception?.name, "KeyboardInterrupt");
  assert.equal((await sandbox.cell("kept")).result, "7");
});

test("callbacks are plain functions, and overlap", async () => {
  await using sandbox = await client.fork(TAG);
  let open: (value: number) => void;
  const gate = new Promise<number>((resolve) => (open = resolve));
  const code =
    "import asyncio\nawait asyncio.gather(wait(), go(5)), echo(1, snake_case={'a_b': 2})";
  const { result } = await sandbox.cell(code, {
    callbacks: { wait: () => gate, go: (value: number) => open(value) },
    syncCallbacks: { echo: (first, named) => ({ camelCase: [first, named] }) },
  });
  assert.equal(result, "([5, None], {'camelCase': [1, {'snake_case': {'a_b': 2}}]})");
});

test("a failed callback shows only its class", async () => {
  await using sandbox = await client.fork(TAG);
  const syncCallbacks = { fail: () => Promise.reject(new RangeError("swordfish")), odd: () => 1n };
  const warnings = await warningsOf(async () => {
    for (const [name, kind] of Object.entries({ fail: "RangeError", odd: "TypeError" })) {
      const { error } = await sandbox.cell(`${name}()`, { syncCallbacks });
      assert.equal(error, `RuntimeError: bridge_error:${kind}`);
    }
  });
  assert.match(warnings[0]!, /swordfish/);
});

test("a snippet runs with variables and callbacks", async () => {
  const code = "print(myN)\nFINAL_VAR('the_end', {'a_b': await times(myN, 7)})";
  const callbacks = { times: (a: number, b: number) => a * b };
  const result = await client.run(code, { vars: { myN: 6 }, callbacks, snapshotTag: TAG });
  assertFields(result, { stdout: "6\n", answer: { a_b: 42 }, ok: true });
  assert.deepEqual(result.reported["the_end"], { a_b: 42 });
  const failed = await client.run("1 / 0", { snapshotTag: TAG });
  assertFields(failed, { outcome: "exception", ok: false });
});
