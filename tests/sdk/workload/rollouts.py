"""Evals and RL rollouts with tree search, on a snapshot of the default image.

The daemon must find mocks at `http://a.test/` and `http://b.test/`, each answering 200.
"""

from __future__ import annotations

import asyncio
import os
import signal
import tempfile
from pathlib import Path

from warmfork import AsyncClient, AsyncSandbox, ExecResult, SandboxLost

from . import PATIENCE, SCALE, TTL, Labels, assert_equal, ok, size, step

BUG = "return a - b"
# What a rollout puts in its place, and the verdict that this deserves.
PATCHES = {
    "return a + b": "passed",
    "return a * b": "failed",
    "import time; time.sleep(99999)": "timeout",
    "return len(b'x' * (300 << 20))": "out_of_memory",
}
HIDDEN_TEST = """import os, sys
print("grading as", os.getuid(), flush=True)
open("/tmp/grade.log", "w").write(f"uid {os.getuid()}")
sys.path.insert(0, "/srv/repo")
from calc import add
sys.exit(add(2, 3) != 5)
"""
GRADER, GRADER_UID = "nobody", 65534


def run(tag: str, labels: Labels) -> None:
    async def main(folder: Path) -> None:
        # Branches that find every slot taken are sent again, and slow guests hold theirs long.
        async with AsyncClient(retries=16) as client:
            await Trainer(client, labels, folder).train(tag)

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))


async def sh(sandbox: AsyncSandbox, script: str) -> str:
    return ok(await sandbox.exec(script, workdir="/srv/repo", timeout_secs=PATIENCE)).stdout


async def fetch(sandbox: AsyncSandbox, domain: str, seconds: int) -> ExecResult:
    curl = ["curl", "-fsS", "--max-time", str(seconds), f"http://{domain}/"]
    return await sandbox.exec(curl, timeout_secs=seconds + PATIENCE)


async def assert_unreachable(sandbox: AsyncSandbox, domain: str) -> None:
    result = await fetch(sandbox, domain, 3 * SCALE)
    # No name, no connection, no time left, no reply, a reset in either direction, or a refusal.
    assert result.outcome == "exited" and result.exit_code in (6, 7, 28, 52, 55, 56, 22), result


class Trainer:
    def __init__(self, client: AsyncClient, labels: Labels, folder: Path) -> None:
        self.client, self.labels, self.folder = client, labels, folder
        self.losses = 0
        files = {"repo/calc.py": f"def add(a, b):\n    {BUG}\n", "hidden/test.py": HIDDEN_TEST}
        for name, text in files.items():
            (folder / name).parent.mkdir()
            (folder / name).write_text(text)
            # The grader must read it, whatever our umask.
            (folder / name).chmod(0o644)

    async def train(self, image: str) -> None:
        task = await self.set_up(image)
        step("fork the rollouts, twice under one key")
        patches, key = list(PATCHES) * size(1, 1, 4), self.labels["run"]
        rollouts, again = [
            await self.client.fork_many(
                task, len(patches), labels=self.labels, ttl_secs=TTL, idempotency_key=key
            )
            for _ in range(2)
        ]
        assert_equal([it.id for it in again], [it.id for it in rollouts])
        await assert_unreachable(rollouts[0], "a.test")

        verdicts = await asyncio.gather(*map(self.roll_out, rollouts, patches))
        assert_equal(verdicts, [PATCHES[patch] for patch in patches])
        assert_equal(self.losses, verdicts.count("passed"))

        step("clear up by label, as after a crash")
        async with AsyncClient() as successor:
            assert_equal(len(await successor.delete_sandboxes(self.labels)), len(rollouts))
            assert task in await successor.delete_snapshots(self.labels)

    async def set_up(self, image: str) -> str:
        step("set up with a network")
        setup = await self.client.fork(image, labels=self.labels, network={"allow": ["a.test"]})
        async with setup:
            ok(await fetch(setup, "a.test", PATIENCE))
            await assert_unreachable(setup, "b.test")
            await setup.files.upload(self.folder / "repo", "/srv/repo")
            await sh(setup, "cp calc.py /srv/calc.orig")
            step("cut egress, and take the task's snapshot")
            await setup.set_network({"allow": []})
            await assert_unreachable(setup, "a.test")
            return (await setup.branch(labels=self.labels)).tag

    async def roll_out(self, sandbox: AsyncSandbox, patch: str) -> str:
        step(f"commands, for {patch}")
        await self.work(sandbox)
        edit = ["sed", "-i", f"s/{BUG}/{patch}/", "/srv/repo/calc.py"]
        ok(await sandbox.exec(edit, timeout_secs=PATIENCE))
        is_promising = PATCHES[patch] == "passed"
        if is_promising:
            sandbox = await self.descend(sandbox)
        step(f"grade {patch}")
        tag = (await sandbox.branch(labels=self.labels)).tag
        try:
            return await self.grade(tag, patch, is_doomed=is_promising)
        except SandboxLost:
            step(f"grade {patch} again, since its sandbox was lost")
            self.losses += 1
            return await self.grade(tag, patch, is_doomed=False)

    async def work(self, sandbox: AsyncSandbox) -> None:
        for turn in range(size(1, 10, 60)):
            result = await sandbox.exec(
                'echo "$(id -u) $PWD $TURN"; seq 1000',
                user=GRADER,
                workdir="/srv",
                env={"TURN": f"turn '{turn}'"},
                timeout_secs=PATIENCE,
                max_output_bytes=64,
            )
            first_line = ok(result).stdout.split("\n")[0]
            assert_equal((first_line, result.truncated), (f"{GRADER_UID} /srv turn '{turn}'", True))
        # The model thinks.
        await asyncio.sleep(size(1, 20, 180))

    async def descend(self, sandbox: AsyncSandbox) -> AsyncSandbox:
        """Goes on in a branch of a branch, and prunes each ancestor."""
        depths = [str(depth) for depth in range(size(2, 10, 12))]
        for depth in depths:
            step(f"branch at depth {depth}")
            await sh(sandbox, f"echo {depth} >>steps")
            branch = await sandbox.branch(labels=self.labels)
            ancestor, sandbox = sandbox, await self.client.fork(branch.tag, labels=self.labels)
            await ancestor.delete()
            await self.client.delete_snapshot(branch.tag)
        assert_equal((await sh(sandbox, "cat steps")).split(), depths)
        return sandbox

    async def grade(self, tag: str, patch: str, is_doomed: bool) -> str:
        async with await self.client.fork(tag, labels=self.labels, memory_limit_mib=128) as grader:
            await grader.files.upload(self.folder / "hidden", "/srv/hidden")
            if is_doomed:
                await self.lose(grader)
            # Only the one that must time out has a limit that a slow guest could reach.
            limit = 5 * SCALE if PATCHES[patch] == "timeout" else PATIENCE
            test = ["python3", "-IS", "/srv/hidden/test.py"]
            result = await grader.exec(test, user=GRADER, timeout_secs=limit)
            if result.outcome != "exited":
                return result.outcome
            assert_equal((result.stdout, result.stderr), (f"grading as {GRADER_UID}\n", ""))

            await sh(grader, "diff -u /srv/calc.orig calc.py >/tmp/patch; [ $? = 1 ]")
            await grader.files.download("/tmp/patch", self.folder / grader.id)
            assert f"\n+    {patch}\n" in (self.folder / grader.id).read_text()
            assert_equal(await grader.files.read_text("/tmp/grade.log"), f"uid {GRADER_UID}")
            return "passed" if result.ok else "failed"

    async def lose(self, grader: AsyncSandbox) -> None:
        """Kills the monitor under a running command, as a failing host would."""
        pid = grader.info.pid
        assert pid, grader.info
        result = await grader.exec(
            "echo; sleep 99999",
            timeout_secs=PATIENCE,
            on_stdout=lambda _: os.kill(pid, signal.SIGKILL),
        )
        raise AssertionError(f"a lost sandbox gave a result: {result}")
