"""Monte Carlo tree search over real sandbox states: repair a broken data set.

The sandbox holds a messy CSV file. Each action is a cleaning step that rewrites it in place, and
some of them destroy data, so their order matters and none can be undone. A checker scores the file.
Every node of the search is a snapshot: the search rolls one sandbox back to a node, takes a step,
and branches. Steps that lose data or change nothing are pruned, and so are exhausted subtrees.

    warmfork build --tag python
    warmfork serve &
    python3 examples/tree_search.py --tag python

It needs only Python's standard library.
"""

from __future__ import annotations

import argparse
import ast
import json
import math
import os
import random
import sys
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from typing import Any

SET_UP = r"""
PATH, WANTED = '/srv/prices.csv', ['fig,3.50', 'kiwi,0.80', 'plum,1.25']
def read(): return open(PATH).read().splitlines()
def write(rows): open(PATH, 'w').write('\n'.join(rows))
def score():
    rows = read()
    if not all(name in ' '.join(rows).lower() for name in ('fig', 'kiwi', 'plum')):
        return 0.0
    return (sum(row in rows for row in WANTED) + 1) / (max(len(rows), len(WANTED)) + 1)
write(['Fig;3,50', 'kiwi,0.80', 'fig,3.50', 'PLUM;1,25'])
"""

ACTIONS = {
    "lower the case": "write(row.lower() for row in read())",
    "convert European rows": (
        "write(row.replace(',', '.').replace(';', ',') if ';' in row else row for row in read())"
    ),
    "drop odd rows": "write(row for row in read() if ';' not in row)",
    "drop duplicates": "write(sorted(set(read())))",
}
EXPLORATION = 0.5


class Daemon:
    def __init__(self, url: str, token: str | None) -> None:
        self.url = url.rstrip("/")
        self.headers = {"Content-Type": "application/json"}
        if token:
            self.headers["Authorization"] = f"Bearer {token}"
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, method: str, path: str, **body: object) -> Any:
        data = json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/v1/{path}", data, self.headers, method=method)
        try:
            with self.opener.open(request) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            sys.exit(f"{method} {path}: {error.read().decode()}")
        except urllib.error.URLError as error:
            sys.exit(f"cannot reach a daemon at {self.url}: {error.reason}")


@dataclass(eq=False)
class Node:
    tag: str
    steps: list[str]
    parent: Node | None
    untried: list[str]
    children: list[Node] = field(default_factory=list)
    visits: int = 0
    total: float = 0.0

    def promise(self) -> float:
        """The upper confidence bound: its mean score, and a bonus for being little tried."""
        assert self.parent is not None
        bonus = math.sqrt(math.log(self.parent.visits) / self.visits)
        return self.total / self.visits + EXPLORATION * bonus


class Search:
    def __init__(self, daemon: Daemon, sandbox_id: str, seed: int) -> None:
        self.daemon, self.sandbox = daemon, f"sandboxes/{sandbox_id}"
        self.random = random.Random(seed)
        self.run(SET_UP)
        self.seen = {self.run("read()")}
        self.root = self.branch(None, [])

    def run(self, code: str) -> str:
        reply = self.daemon.call("POST", f"{self.sandbox}/eval", code=code)
        if reply["error"]:
            sys.exit(reply["traceback"])
        return str(reply["result"])

    def branch(self, parent: Node | None, steps: list[str]) -> Node:
        link = parent.tag if parent else None
        reply = self.daemon.call("POST", f"{self.sandbox}/branch", mode="diff", parent_tag=link)
        return Node(reply["tag"], steps, parent, self.random.sample(list(ACTIONS), len(ACTIONS)))

    def iterate(self) -> list[str] | None:
        """Selects, expands, plays out and backs up. Returns a solution, if it met one."""
        node = self.root
        while not node.untried:
            node = max(node.children, key=Node.promise)
        steps = [*node.steps, node.untried.pop()]
        self.daemon.call("POST", f"{self.sandbox}/rollback", tag=node.tag)
        rows, score = ast.literal_eval(self.run(f"{ACTIONS[steps[-1]]}; read(), score()"))
        if score == 1:
            return steps
        if score > 0 and repr(rows) not in self.seen:
            self.seen.add(repr(rows))
            child = self.branch(node, steps)
            node.children.append(child)
            # The playout spoils the sandbox, and the next rollback mends it.
            playout = ACTIONS[self.random.choice(list(ACTIONS))]
            node, score = child, (score + float(self.run(f"{playout}; score()"))) / 2
            print(f"{score:.2f}   {' > '.join(steps)}")
        else:
            print(f"pruned {' > '.join(steps)}")
        self.back_up(node, score)
        return None

    def back_up(self, node: Node | None, score: float) -> None:
        while node:
            node.visits, node.total = node.visits + 1, node.total + score
            if node.parent and not node.untried and not node.children:
                node.parent.children.remove(node)
                self.daemon.call("DELETE", f"snapshots/{node.tag}")
            node = node.parent

    def solve(self) -> list[str] | None:
        try:
            while self.root.untried or self.root.children:
                if steps := self.iterate():
                    return steps
            return None
        finally:
            self.daemon.call("DELETE", f"snapshots/{self.root.tag}?cascade=true")


def main() -> None:
    parser = argparse.ArgumentParser(description="Repair a data set by tree search over sandboxes.")
    parser.add_argument("--url", default=os.environ.get("WARMFORK_URL", "http://127.0.0.1:8889"))
    parser.add_argument("--tag", default="python", help="a snapshot that has Python")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    daemon = Daemon(arguments.url, os.environ.get("WARMFORK_TOKEN"))
    [sandbox] = daemon.call("POST", "sandboxes", snapshot_tag=arguments.tag)
    try:
        steps = Search(daemon, sandbox["id"], arguments.seed).solve()
    finally:
        daemon.call("DELETE", f"sandboxes/{sandbox['id']}")
    if not steps:
        sys.exit("no order of these steps repairs the file")
    print(f"solved: {' > '.join(steps)}")


if __name__ == "__main__":
    main()
