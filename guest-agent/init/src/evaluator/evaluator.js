// The warm Node process. `mod.rs` describes the lines that it reads and writes.
'use strict';

const crypto = require('crypto');
const fs = require('fs');
const { createRequire, syncBuiltinESMExports } = require('module');
const path = require('path');
const readline = require('readline');

const AsyncFunction = (async () => {}).constructor;
const write = process.stdout.write.bind(process.stdout);
const send = (message) => write(JSON.stringify(message, keepUnusualNumbers) + '\n');

// JSON would turn these into null, or refuse them. The first three are spelt as forkd spells them.
function keepUnusualNumbers(_name, value) {
  if (typeof value === 'number' && !Number.isFinite(value)) return `__js_${value}__`;
  return typeof value === 'bigint' ? String(value) : value;
}

// Node cannot reseed OpenSSL, whose state every child would share. The kernel's is renewed.
function drawFromTheKernel() {
  const kernel = fs.openSync('/dev/urandom', 'r');
  const fill = (target, offset = 0, size) => {
    const unit = target.BYTES_PER_ELEMENT || 1;
    const start = (target.byteOffset || 0) + offset * unit;
    const length = size === undefined ? target.byteLength - offset * unit : size * unit;
    const bytes = new Uint8Array(target.buffer || target, start, length);
    for (let done = 0; done < length; ) done += fs.readSync(kernel, bytes, done, length - done);
    return target;
  };
  const mayCallBack = (draw) => (...given) => {
    if (typeof given[given.length - 1] !== 'function') return draw(...given);
    process.nextTick(given.pop(), null, draw(...given));
  };
  const randomUUID = () => {
    const bytes = fill(Buffer.alloc(16));
    [bytes[6], bytes[8]] = [(bytes[6] & 0x0f) | 0x40, (bytes[8] & 0x3f) | 0x80];
    return bytes.toString('hex').replace(/(.{8})(.{4})(.{4})(.{4})/, '$1-$2-$3-$4-');
  };
  const checkRange = crypto.randomInt;
  const randomInt = (...range) => {
    checkRange(...range);
    const [least, end] = range.length > 1 ? range : [0, range[0]];
    const wide = BigInt('0x' + fill(Buffer.alloc(16)).toString('hex'));
    return least + Number(wide % BigInt(end - least));
  };
  Object.assign(crypto, {
    randomBytes: mayCallBack((size) => fill(Buffer.alloc(size))),
    randomFill: mayCallBack(fill),
    randomFillSync: fill,
    randomInt: mayCallBack(randomInt),
    randomUUID,
  });
  if (crypto.webcrypto) {
    Object.assign(crypto.webcrypto, { getRandomValues: (array) => fill(array), randomUUID });
  }
  syncBuiltinESMExports();
}

async function answer(line) {
  const { id, code } = JSON.parse(line);
  try {
    send({ id, result: await new AsyncFunction(code)() });
  } catch (error) {
    send({ id, error: String(error), stack: error && error.stack });
  }
}

drawFromTheKernel();
globalThis.require = createRequire(path.join(process.cwd(), '[eval]'));
process.argv.splice(2).forEach((name) => globalThis.require(name));
// A forgotten promise or timer is no reason to lose the warm state.
process.on('uncaughtException', (error) => console.error(error));
readline.createInterface({ input: process.stdin }).on('line', answer);
send({ ready: true });
