/**
 * The headers of a tar archive.
 *
 * A name here is a string of bytes, one to a character, so that one that is not UTF-8 stays exact.
 */

export const BLOCK = 512;

export const Type = {
  file: "0",
  hardLink: "1",
  link: "2",
  folder: "5",
  longLink: "K",
  longName: "L",
  pax: "x",
} as const;

export interface Entry {
  name: string;
  type: string;
  mode: number;
  size: number;
  modified: number;
  link: string;
}

/** Where it starts, and its length. */
type Field = readonly [number, number];

const FIELD = {
  name: [0, 100],
  mode: [100, 8],
  uid: [108, 8],
  gid: [116, 8],
  size: [124, 12],
  modified: [136, 12],
  checksum: [148, 8],
  type: [156, 1],
  link: [157, 100],
  magic: [257, 8],
  prefix: [345, 155],
} as const satisfies Record<string, Field>;

/** A string of bytes as `node:fs` takes it. */
export const raw = (name: string): Buffer => Buffer.from(name, "latin1");
export const bytesOf = (text: string): string => Buffer.from(text).toString("latin1");
export const shown = (name: string): string => JSON.stringify(raw(name).toString());
export const padding = (size: number): number => (BLOCK - (size % BLOCK)) % BLOCK;

const slice = (block: Buffer, [start, length]: Field) => block.subarray(start, start + length);

function checksum(block: Buffer): number {
  const sum = (bytes: Buffer) => bytes.reduce((total, byte) => total + byte, 0);
  return sum(block) - sum(slice(block, FIELD.checksum)) + 8 * " ".charCodeAt(0);
}

/** In GNU's format, with an entry before it for each name that is too long. */
export function* encode(entry: Entry): Generator<Buffer> {
  for (const [type, text] of [
    [Type.longName, entry.name],
    [Type.longLink, entry.link],
  ] as const) {
    if (text.length < FIELD.name[1]) continue;
    const size = text.length + 1;
    yield header({ name: "././@LongLink", type, mode: 0, size, modified: 0, link: "" });
    yield Buffer.concat([raw(text)], size + padding(size));
  }
  yield header(entry);
}

function header(entry: Entry): Buffer {
  const block = Buffer.alloc(BLOCK);
  const put = (field: Field, value: string | number) => {
    const [bytes, digits] = [slice(block, field), field[1] - 1];
    if (typeof value === "string") {
      bytes.write(value, "latin1");
    } else if (value < 8 ** digits) {
      bytes.write(value.toString(8).padStart(digits, "0"));
    } else {
      bytes[0] = 0x80;
      bytes.writeBigUInt64BE(BigInt(value), bytes.length - 8);
    }
  };
  for (const [name, value] of Object.entries({ ...entry, uid: 0, gid: 0, magic: "ustar  " })) {
    put(FIELD[name as keyof typeof FIELD], value);
  }
  put(FIELD.checksum, checksum(block));
  return block;
}

/** Undefined if it is malformed. */
export function decode(block: Buffer): Entry | undefined {
  const text = (field: Field) => slice(block, field).toString("latin1").split("\0")[0]!;
  const number = (field: Field) => {
    const bytes = slice(block, field);
    if (bytes[0] !== 0x80) return Number(`0o0${text(field).trim()}`);
    return bytes.subarray(1).reduce((total, byte) => total * 256 + byte, 0);
  };
  if (number(FIELD.checksum) !== checksum(block)) return undefined;
  // GNU's format has other things in that field.
  const prefix = text(FIELD.magic) === "ustar" ? text(FIELD.prefix) : "";
  return {
    name: prefix ? `${prefix}/${text(FIELD.name)}` : text(FIELD.name),
    type: text(FIELD.type) || Type.file,
    mode: number(FIELD.mode) || 0,
    size: number(FIELD.size),
    modified: number(FIELD.modified) || 0,
    link: text(FIELD.link),
  };
}

/** Each record is `LENGTH KEY=VALUE` and a newline, all counted in LENGTH. */
export function decodePax(records: string): Partial<Entry> | undefined {
  const fields: Partial<Entry> = {};
  while (records) {
    const [start, length, key] = /^(\d+) ([^=]*)=/.exec(records) ?? [];
    if (!start || Number(length) <= start.length) return undefined;
    const value = records.slice(start.length, Number(length) - 1);
    if (key === "path") fields.name = value;
    if (key === "linkpath") fields.link = value;
    if (key === "size") fields.size = Number(value);
    records = records.slice(Number(length));
  }
  return fields;
}
