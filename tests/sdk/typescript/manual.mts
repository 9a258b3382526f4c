/** The example of `docs/sdks.md`. A test compares the two. */

import { Client, TAG } from "./support.mjs";

const client = new Client();
await using sandbox = await client.fork(TAG);
await sandbox.cell("x = 6");
await using child = await client.fork((await sandbox.branch()).tag);
console.log((await child.cell("x * 7")).result);
