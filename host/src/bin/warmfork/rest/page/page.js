"use strict";
const PERIOD_MS = 2000;
/** Deeper than this, a tree is indented no further. */
const MOST_RAILS = 16;

/** A string becomes a text node, so no name is ever read as markup. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const byId = (id) => document.getElementById(id);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const pairs = (labels) => Object.entries(labels ?? {}).map((pair) => pair.join("=")).join(", ");

function bytes(count) {
  if (!count) return "–";
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(count) / 10)));
  const value = count / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function time(ms) {
  if (!ms) return "–";
  return ms < 1000 ? `${ms.toFixed(ms < 10 ? 2 : 0)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

function status(word) {
  const isBad = ["failed", "lost", "unreachable"].includes(word);
  const isGood = ["ready", "running", "available"].includes(word);
  return element("span", isGood ? "good" : isBad ? "bad" : "faint", word);
}

function bar(parts, most) {
  const pieces = Object.entries(parts).map(([kind, value]) => {
    const piece = element("span", kind);
    piece.style.width = `${(100 * value) / (most || 1)}%`;
    return piece;
  });
  return element("span", "bar", ...pieces);
}

/** Each column is its heading, its class, and what it shows of a row. */
function table(id, title, { rows, total = rows.length, none }, columns) {
  const line = (cell) => element("tr", "", ...columns.map(cell));
  const head = line(([heading, kind]) => element("th", kind === "number" ? kind : "", heading));
  const body = rows.map((row) => line(([, kind, show]) => element("td", kind, show(row) ?? "")));
  const parts = [rows.length ? element("table", "", head, ...body) : element("p", "", none)];
  if (total > rows.length) parts.push(element("p", "", `The newest ${rows.length} of ${total}.`));
  replace(byId(id), element("h2", "", title), ...parts);
}

/** It leaves alone what someone is copying. */
function replace(place, ...children) {
  const selection = getSelection();
  if (selection.isCollapsed || !selection.containsNode(place, true)) place.replaceChildren(...children);
}

/** In the order of a tree, each with the lines that lead to it. */
function asTree(snapshots) {
  const tags = new Set(snapshots.map((it) => it.tag));
  const children = new Map([null, ...tags].map((tag) => [tag, []]));
  for (const it of snapshots) children.get(tags.has(it.based_on) ? it.based_on : null).push(it);
  const walk = (snapshot, lead, rails) => {
    const below = children.get(snapshot.tag).flatMap((child, index, all) => {
      const [branch, rail] = index === all.length - 1 ? ["└ ", "  "] : ["├ ", "│ "];
      return walk(child, rails + branch, (rails + rail).slice(0, 2 * MOST_RAILS));
    });
    return [{ ...snapshot, lead }, ...below];
  };
  return children.get(null).flatMap((root) => walk(root, "", ""));
}

function showSnapshots({ snapshots, snapshot_count: total }) {
  const none = "None yet. `warmfork build --tag NAME` makes one.";
  table("snapshots", "Snapshots", { rows: asTree(snapshots), total, none }, [
    ["Tag", "name", (it) => it.lead + it.tag],
    ["Status", "", (it) => status(it.status === "ready" && !it.durable ? "syncing" : it.status)],
    ["Runs on", "", (it) => it.engine ?? it.rung],
    ["Adds to memory", "number", (it) => bytes(it.memory_changed_bytes)],
    ["Adds to disk", "number", (it) => bytes(it.disk_changed_bytes)],
    ["Pause", "number", (it) => time(it.pause_us / 1000)],
    ["Labels", "prose faint", (it) => [pairs(it.labels), it.warning].filter(Boolean).join("; ")],
  ]);
}

function showSandboxes({ sandboxes, sandbox_count: total, worker }) {
  const rows = sandboxes.map(({ info, usage }) => ({ ...info, ...usage }));
  const parts = (it) => ({ private: it.memory_bytes ?? 0, shared: it.shared_bytes ?? 0 });
  const most = Math.max(0, ...rows.map(parts).map((it) => it.private + it.shared));
  table("sandboxes", worker ? `Sandboxes on ${worker}` : "Sandboxes", { rows, total, none: "None." }, [
    ["Id", "name", (it) => it.id],
    ["Status", "", (it) => status(it.status)],
    ["Snapshot", "name", (it) => it.snapshot_tag],
    ["CPU", "number", (it) => time(it.cpu_ms)],
    ["Private", "number", (it) => bytes(it.memory_bytes)],
    ["", "", (it) => bar(parts(it), most)],
    ["Shared", "number", (it) => bytes(it.shared_bytes)],
    ["Labels", "prose faint", (it) => [pairs(it.labels), it.reason].filter(Boolean).join("; ")],
  ]);
}

function showTimings({ timings }) {
  const names = new Map([
    ["fork total", "A create"],
    ["fork start", "A child's start"],
    ["branch total", "A branch"],
    ["branch pause", "Its pause"],
  ]);
  const rows = [...names].flatMap(([key, name]) =>
    timings.filter((it) => `${it.work} ${it.phase}` === key).map((it) => ({ ...it, name })),
  );
  table("timings", "Fork and pause times", { rows, none: "Nothing has been forked yet." }, [
    ["Work", "", (it) => it.name],
    ["Rung", "", (it) => it.rung],
    ["Count", "number", (it) => it.count],
    ["Mean", "number", (it) => time((1000 * it.seconds) / it.count)],
  ]);
}

function showHost({ rungs, pools, workers, worker }) {
  const ranked = Object.entries(rungs).sort(([, a], [, b]) => a.rank - b.rank);
  table("rungs", "Rungs", { rows: ranked }, [
    ["Rung", "", ([name]) => name],
    ["Status", "", ([, it]) => status(it.available ? "available" : "unavailable")],
    ["", "prose faint", ([, it]) => it.reason],
  ]);
  table("pools", "Pools", { rows: pools, none: "None." }, [
    ["Snapshot", "name", (it) => it.snapshot_tag],
    ["Ready", "number", (it) => `${it.ready} of ${it.target}`],
    ["Hits", "number", (it) => it.hits],
    ["Misses", "number", (it) => it.misses],
    ["", "prose faint", (it) => it.warning],
  ]);
  const none = worker ? "Only an admin sees them." : "This daemon is in no fleet.";
  table("workers", "Workers", { rows: workers, none }, [
    ["Name", "name", (it) => it.name],
    ["Status", "", (it) => status(it.status)],
    ["Sandboxes", "number", (it) => it.sandboxes],
    ["Load", "number", (it) => `${Math.round(100 * it.load)}%`],
    ["Stored", "number", (it) => bytes(it.stored_bytes)],
  ]);
}

function showTotals(state) {
  const usages = state.sandboxes.map((it) => it.usage).filter(Boolean);
  const mean = (name) => bytes(sum(usages, (it) => it[name]) / usages.length);
  const totals = {
    Sandboxes: state.sandbox_count,
    Snapshots: state.snapshot_count,
    "Private memory, each": mean("memory_bytes"),
    "Shared memory, each": mean("shared_bytes"),
  };
  const card = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  replace(byId("totals"), ...Object.entries(totals).map(card));
  const place = [state.version, state.worker, state.tenant && `tenant ${state.tenant}`];
  byId("place").textContent = place.filter(Boolean).join(" · ");
}

function announce(text, kind) {
  Object.assign(byId("status"), { textContent: text, className: kind });
}

async function refresh() {
  let isStale = true;
  try {
    // Not a relative address, which fails if the page's own has a password in it.
    const reply = await fetch(`${location.origin}${location.pathname}/state`, { signal: AbortSignal.timeout(30_000) });
    const state = await reply.json();
    if (!reply.ok) throw new Error(state.error);
    [showTotals, showSnapshots, showSandboxes, showTimings, showHost].forEach((show) => show(state));
    announce(state.warning ?? "Live", state.warning ? "bad" : "good");
    isStale = false;
  } catch (error) {
    announce(`Not live: ${error.message}`, "bad");
  }
  document.querySelector("main").classList.toggle("stale", isStale);
}

(async () => {
  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((wake) => setTimeout(wake, PERIOD_MS));
  }
})();
