"""Drives `warmfork mcp` with the official SDK: `stdio` and a command, or `http` and a URL."""

import asyncio
import base64
import os
import sys

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

ODD = "a \"b\" 'c'\n%2F&+#? 名前"


async def drive(session):
    await session.initialize()
    tools = {tool.name: tool for tool in (await session.list_tools()).tools}
    assert tools["exec"].input_schema["required"] == ["sandbox_id", "args"]
    assert "$ref" not in str([tool.input_schema for tool in tools.values()])

    async def call(name, **arguments):
        result = await session.call_tool(name, arguments)
        assert not result.is_error, result
        return result.structured_content

    async def refusal(name, **arguments):
        result = await session.call_tool(name, arguments)
        assert result.is_error, result
        return result.content[0].text

    assert "not an action" in await refusal("graph_sandbox", action="run")
    assert "no argument `code`" in await refusal("graph_sandbox", code="1")
    tag = os.environ["WARMFORK_TEST_TAG"]
    made = await call("create_sandboxes", snapshot_tag=tag, labels={"by": ODD})
    box = {"sandbox_id": made["items"][0]["id"]}
    rung = made["items"][0]["rung"]
    assert rung in (await call("graph_sandbox"))["warm_rungs"]
    assert (await call("list_sandboxes", label=[f"by={ODD}"])) == made

    await call("write_file", path=f"/tmp/{ODD}", content=ODD, **box)
    assert (await call("exec", args=["cat", f"/tmp/{ODD}"], **box))["stdout"] == ODD
    await call("write_file", path="/tmp/bytes", content_base64="/wA=", **box)
    assert await call("read_file", path="/tmp/bytes", **box) == {"content_base64": "/wA="}
    await call("exec", args=["truncate", "-s", "2M", "/tmp/large"], **box)
    assert "over 1 MiB" in await refusal("read_file", path="/tmp/large", **box)
    assert "file_not_found" in await refusal("read_file", path="/nonesuch", **box)

    code = "class Picture:\n  def _repr_png_(self): return b'png'\nPicture()"
    image = (await session.call_tool("run_cell", {"code": code, **box})).content[1]
    assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", b"png")

    code = "class Drawing:\n  def _repr_svg_(self): return '<svg/>'\nDrawing()"
    assert (await session.call_tool("run_cell", {"code": code, **box})).content[1].text == "<svg/>"

    numbers = "".join(f"{number}\n" for number in range(1, 10001))
    cut = (await call("exec", args=["seq", "10000"], **box))["stdout"]
    start, end = cut.split("\n[16126 bytes left out: `max_output_bytes` gives more]\n")
    assert numbers.startswith(start) and numbers.endswith(end)
    whole = await call("exec", args=["seq", "10000"], max_output_bytes=50000, **box)
    assert whole["stdout"] == numbers
    seq = {"process_id": (await call("start_process", args=["seq", "10000"], **box))["id"]}
    await call("wait_process", wait_secs=60, **box, **seq)
    first = await call("read_output", **box, **seq)
    rest = await call("read_output", offset=first["next_offset"], **box, **seq)
    assert (first["has_more"], rest["has_more"]) == (True, False)
    assert first["stdout"] + rest["stdout"] == numbers

    cat = {"process_id": (await call("start_process", args=["cat"], stdin=True, **box))["id"]}
    await call("write_stdin", content="abc", close=True, **box, **cat)
    assert (await call("wait_process", wait_secs=60, **box, **cat))["exit_code"] == 0
    output = await call("read_output", offset=1, **box, **cat)
    assert (output["stdout"], output["next_offset"]) == ("bc", 3)

    cat = {"process_id": (await call("start_process", args=["cat"], stdin=True, **box))["id"]}
    text, offset = "", 0
    for half, end in (b"a\xc3", 2), (b"\xa9", 3):
        await call("write_stdin", content_base64=base64.b64encode(half).decode(), **box, **cat)
        while (await call("wait_process", **box, **cat))["output_end"] < end:
            await asyncio.sleep(0.01)
        output = await call("read_output", offset=offset, **box, **cat)
        text, offset = text + output["stdout"], output["next_offset"]
    assert (text, offset) == ("aé", 3)

    assert (await call("expose_port", port=7000, **box))["port"] == 7000
    assert (await call("set_network", allow=[], **box))["network"]["allow"] == []
    if rung == "microvm":
        await call("run_cell", code="x = 1", **box)
        branch = {"tag": (await call("branch_sandbox", **box))["tag"]}
        await call("run_cell", code="x = 2", **box)
        assert (await call("pause_sandbox", **box))["status"] == "paused"
        assert (await call("resume_sandbox", **box))["status"] == "running"
        assert (await call("run_cell", code="x", **box))["result"] == "2"
        await call("rollback_sandbox", **branch, **box)
        assert (await call("run_cell", code="x", **box))["result"] == "1"
        await call("delete_snapshot", **branch)

    await call("delete_sandbox", **box)
    assert "sandbox_not_found" in await refusal("exec", args=["true"], **box)
    assert "sandbox_not_found" in await refusal("delete_sandbox", sandbox_id="../snapshots/" + tag)
    print("checked on", rung)


async def main(kind, target, *arguments):
    if kind == "http":
        transport = streamable_http_client(target)
    else:
        server = StdioServerParameters(command=target, args=list(arguments), env=dict(os.environ))
        transport = stdio_client(server)
    async with transport as streams, ClientSession(*streams[:2]) as session:
        await drive(session)


asyncio.run(main(*sys.argv[1:]))
