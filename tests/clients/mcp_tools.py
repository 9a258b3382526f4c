"""Drives PyPI's `forkd-mcp` over stdio. Arguments: as for controller.py."""

import json
import subprocess
import sys
from pathlib import Path

default = sys.argv[2]
command = Path(sys.executable).with_name("forkd-mcp")
server = subprocess.Popen([command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def send(method, params, **header):
    message = {"jsonrpc": "2.0", "method": method, "params": params, **header}
    print(json.dumps(message), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline())["result"] if header else None


def call(name, **arguments):
    return send("tools/call", {"name": name, "arguments": arguments}, id=name)


def tool(name, **arguments):
    result = call(name, **arguments)
    assert not result["isError"], result
    return [json.loads(item["text"]) for item in result["content"]]


client = {"name": "test", "version": "1"}
send(
    "initialize", {"protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": client}, id=0
)
send("notifications/initialized", {})

assert default in [snapshot["tag"] for snapshot in tool("list_snapshots")]
[spawned] = tool("spawn_sandboxes", snapshot_tag=default)
assert spawned["memory_limit_mib"] == 256, "its default, which is below the guest's size"
own = {"sandbox_id": spawned["id"]}
assert tool("list_sandboxes") == tool("get_sandbox", **own) == [spawned]
assert tool("ping_sandbox", **own)[0]["pong"] is True
assert tool("eval_code", **own, code="2 + 2")[0]["result"] == "4"
assert tool("exec_command", **own, args=["sh", "-c", "echo done > /tmp/log"])[0]["exit_code"] == 0
assert tool("wait_for_text", **own, path="/tmp/log", marker="done")[0]["found"] is True
missing = call("create_snapshot", tag="new", kernel="/no/kernel", rootfs="/no/rootfs")
assert missing["isError"] and "400" in missing["content"][0]["text"], missing
assert tool("kill_sandbox", **own)[0]["killed"] is True
assert tool("list_sandboxes") == []

server.stdin.close()
server.wait()
print("all checked")
