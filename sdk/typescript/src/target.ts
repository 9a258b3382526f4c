/** Writes what a sandbox sent to the local disk. None of it is trusted. Paths are as in `tar`. */

import { randomUUID } from "node:crypto";
import * as fs from "node:fs/promises";
import { basename, dirname, join } from "node:path";

import { UnsafeArchive, warn } from "./errors.js";
import { type Entry, raw, shown } from "./tar.js";

/** No setuid, setgid or sticky bit. */
const PERMISSIONS = 0o777;

type Metadata = { mode: number; modified?: number };

export function unsafe(reason: string): UnsafeArchive {
  return new UnsafeArchive(`the sandbox's archive is refused: ${reason}`, "unsafe_archive");
}

/** So that a link at `path` is never written through, and a failure leaves what was there. */
async function replace(path: string, make: (draft: Buffer) => Promise<void>): Promise<void> {
  const draft = raw(join(dirname(path), `.warmfork-${randomUUID()}`));
  try {
    await make(draft);
    await fs.rename(draft, raw(path));
  } finally {
    await fs.rm(draft, { force: true });
  }
}

async function setMetadata(path: Buffer, { mode, modified }: Metadata): Promise<void> {
  if (Number.isSafeInteger(modified)) await fs.utimes(path, modified!, modified!);
  await fs.chmod(path, mode & PERMISSIONS);
}

export function save(path: string, content: AsyncIterable<Buffer>, metadata: Metadata) {
  return replace(path, async (draft) => {
    await fs.writeFile(draft, content, { flag: "wx", mode: 0o600 });
    await setMetadata(draft, metadata);
  });
}

/** A folder that entries cannot leave: no path in it is followed through a link. */
export class Target {
  readonly #folders = new Map<string, Entry>();

  constructor(private readonly root: string) {}

  async file(entry: Entry, content: AsyncIterable<Buffer>): Promise<void> {
    await save(await this.#place(entry.name), content, entry);
  }

  async folder(entry: Entry): Promise<void> {
    const path = await this.#enter(partsOf(entry.name));
    // The target's own mode is the caller's to choose.
    if (path === this.root) return;
    await setMetadata(raw(path), { mode: entry.mode | 0o700 });
    this.#folders.set(path, entry);
  }

  async link({ name, link }: Entry): Promise<void> {
    const path = await this.#place(name);
    if (staysInside(link, partsOf(name).length - 1)) {
      await replace(path, (draft) => fs.symlink(raw(link), draft));
    } else {
      warn(`the link ${shown(name)} is left out: ${shown(link)} may be outside the folder`);
    }
  }

  async hardLink({ name, link }: Entry): Promise<void> {
    const source = raw(await this.#place(link));
    // A second name for a symbolic link would lead elsewhere than the first.
    if (!(await fs.lstat(source).catch(() => undefined))?.isFile()) {
      throw unsafe(`${shown(name)} is a hard link to ${shown(link)}, which is not a file`);
    }
    await replace(await this.#place(name), (draft) => fs.link(source, draft));
  }

  /** Folders get their modes last, and deepest first, since those may forbid writing. */
  async finish(): Promise<void> {
    for (const path of [...this.#folders.keys()].sort().reverse()) {
      await setMetadata(raw(path), this.#folders.get(path)!);
    }
  }

  /** The path for an entry that is not a folder, whose parents it makes. */
  async #place(name: string): Promise<string> {
    const parts = partsOf(name);
    const last = parts.pop();
    if (last === undefined) throw unsafe(`${shown(name)} would replace the target`);
    return join(await this.#enter(parts), last);
  }

  async #enter(parts: string[]): Promise<string> {
    let path = this.root;
    for (const part of parts) {
      path = join(path, part);
      await fs.mkdir(raw(path)).catch((error: NodeJS.ErrnoException) => {
        if (error.code !== "EEXIST") throw error;
      });
      if (!(await fs.lstat(raw(path))).isDirectory()) {
        throw unsafe(`it would write through ${shown(path)}, which is not a folder`);
      }
    }
    return path;
  }
}

const split = (path: string) => path.split("/").filter((part) => part !== "" && part !== ".");

/** Whether it names one entry of a folder, on Windows too. */
const isPlain = (part: string) => part !== ".." && !part.includes("\0") && basename(part) === part;

function partsOf(name: string): string[] {
  if (name.startsWith("/") || !split(name).every(isPlain)) {
    throw unsafe(`${shown(name)} is outside the folder`);
  }
  return split(name);
}

/** Allows `..` only at the start: after a name that is itself a link, it could lead anywhere. */
function staysInside(link: string, depth: number): boolean {
  const climbs = split(link).filter((part) => part === "..").length;
  return /^[^/]/.test(link) && climbs <= depth && split(link).slice(climbs).every(isPlain);
}
