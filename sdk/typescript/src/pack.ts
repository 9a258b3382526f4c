/** Local files and folders as streams of bytes. */

import { createReadStream } from "node:fs";
import { lstat, readdir, readlink } from "node:fs/promises";

import { warn } from "./errors.js";
import { BLOCK, bytesOf, encode, padding, raw, shown, Type } from "./tar.js";

const CHUNK_BYTES = 1 << 20;

export function readFile(path: string | Buffer, end?: number): AsyncIterable<Buffer> {
  return createReadStream(path, { highWaterMark: CHUNK_BYTES, end });
}

/** A tar archive of what `folder` holds. */
export async function* pack(folder: string): AsyncGenerator<Buffer> {
  yield* entries(bytesOf(folder), "");
  yield Buffer.alloc(2 * BLOCK);
}

async function* entries(folder: string, prefix: string): AsyncGenerator<Buffer> {
  for (const name of await readdir(raw(folder), "latin1")) {
    const path = `${folder}/${name}`;
    const status = await lstat(raw(path));
    const modified = Math.max(0, Math.floor(status.mtimeMs / 1000));
    const entry = { name: prefix + name, mode: status.mode & 0o7777, modified, size: 0, link: "" };
    if (status.isDirectory()) {
      yield* encode({ ...entry, type: Type.folder });
      yield* entries(path, `${entry.name}/`);
    } else if (status.isSymbolicLink()) {
      yield* encode({ ...entry, type: Type.link, link: await readlink(raw(path), "latin1") });
    } else if (status.isFile()) {
      yield* encode({ ...entry, type: Type.file, size: status.size });
      if (status.size > 0) yield* content(path, status.size);
    } else {
      warn(`${shown(path)} is left out: it is not a file, a folder or a link`);
    }
  }
}

/** Exactly the `size` that its header gave, even if the file has grown since. */
async function* content(path: string, size: number): AsyncGenerator<Buffer> {
  let left = size;
  for await (const chunk of readFile(raw(path), size - 1)) {
    left -= chunk.length;
    yield chunk;
  }
  if (left > 0) throw new Error(`${shown(path)} shrank while it was read`);
  if (padding(size) > 0) yield Buffer.alloc(padding(size));
}
