/** Reads a tar archive from a stream. */

import { mkdir } from "node:fs/promises";
import { resolve } from "node:path";

import { warn } from "./errors.js";
import { BLOCK, bytesOf, decode, decodePax, type Entry, padding, shown, Type } from "./tar.js";
import { Target, unsafe } from "./target.js";

const LONGEST_HEADER = 1 << 20;
const DEVICES_AND_PIPES = ["3", "4", "6"];

/** Gives undefined at the end. */
type Read = () => Promise<Buffer | undefined>;

class Source {
  #unread: Buffer = Buffer.alloc(0);

  constructor(private readonly read: Read) {}

  async *take(count: number): AsyncGenerator<Buffer> {
    while (count > 0) {
      const chunk = this.#unread.length > 0 ? this.#unread : await this.read();
      if (!chunk) throw unsafe("it ends too soon");
      const taken = chunk.subarray(0, count);
      this.#unread = chunk.subarray(taken.length);
      count -= taken.length;
      yield taken;
    }
  }

  async exactly(count: number): Promise<Buffer> {
    const pieces = [];
    for await (const piece of this.take(count)) pieces.push(piece);
    return Buffer.concat(pieces);
  }
}

export async function unpack(read: Read, folder: string): Promise<void> {
  await mkdir(folder, { recursive: true });
  const [source, target] = [new Source(read), new Target(bytesOf(resolve(folder)))];
  for (let entry; (entry = await nextEntry(source));) {
    if (entry.type === Type.file) {
      await target.file(entry, source.take(entry.size));
      await source.exactly(padding(entry.size));
    } else if (entry.type === Type.folder) {
      await target.folder(entry);
    } else if (entry.type === Type.link) {
      await target.link(entry);
    } else if (entry.type === Type.hardLink) {
      await target.hardLink(entry);
    } else if (DEVICES_AND_PIPES.includes(entry.type)) {
      warn(`${shown(entry.name)} is left out: it is a device or a pipe`);
    } else {
      throw unsafe(`${shown(entry.name)} is of the unknown type ${shown(entry.type)}`);
    }
  }
  // A download that fails breaks its connection, which may show only now.
  while (await read());
  await target.finish();
}

async function nextEntry(source: Source): Promise<Entry | undefined> {
  const malformed = () => unsafe("a header is malformed");
  const long: Partial<Entry> = {};
  const text = async ({ size }: Entry) => {
    if (!(size <= LONGEST_HEADER)) throw malformed();
    return (await source.exactly(size + padding(size))).toString("latin1", 0, size);
  };
  for (let block; (block = await source.exactly(BLOCK)).some(Boolean);) {
    const header = decode(block);
    if (!header) throw malformed();
    if (header.type === Type.longName || header.type === Type.longLink) {
      long[header.type === Type.longName ? "name" : "link"] = (await text(header)).split("\0")[0];
    } else if (header.type === Type.pax) {
      const fields = decodePax(await text(header));
      if (!fields) throw malformed();
      Object.assign(long, fields);
    } else {
      const entry = { ...header, ...long };
      if (!Number.isSafeInteger(entry.size) || entry.size < 0) throw malformed();
      return entry;
    }
  }
  return undefined;
}
