// Drives npm's `@deeplethe/forkd`. Arguments: as for controller.py.
const assert = require("node:assert/strict");
const path = require("node:path");

async function main() {
  const folder = process.env.CLIENT_PACKAGE;
  const entry = path.join(folder, require(path.join(folder, "package.json")).main);
  const { Controller, Sandbox } = await import(entry);
  const snapshotTag = process.argv[2];

  const controller = new Controller();
  assert.ok((await controller.listSnapshots()).some((snapshot) => snapshot.tag === snapshotTag));
  const sandbox = await Sandbox.create({ snapshotTag });
  const [listed] = await controller.listSandboxes();
  assert.deepEqual(await controller.getSandbox(listed.id), listed);
  assert.equal((await sandbox.ping()).pong, true);
  assert.equal((await sandbox.exec(["echo", "hi"])).stdout, "hi\n");
  assert.equal(await sandbox.eval("2 + 2"), "4");
  await assert.rejects(sandbox.eval("1 / 0"), /ZeroDivisionError/);
  await sandbox.kill();
  await assert.rejects(controller.killSandbox(listed.id), { status: 404 });
  await assert.rejects(controller.deleteSnapshot("nonesuch"), { status: 404 });
  console.log("all checked");
}

main();
