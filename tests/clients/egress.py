"""A sandbox's network, against the servers of `outside.py`. It needs `with_daemon.py`."""

import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from networked import CUT, KEY, REFUSED, TAG, UNKNOWN, Sandbox, call

IS_FULL = os.environ.get("WARMFORK_TEST_SIZE") == "full"
SIZE = 5_000_000 if IS_FULL else 200_000
RESOLVE = Path(__file__).parents[2] / "vmm/net/tests/net/resolve.c"

box = Sandbox(TAG)
box.expect("dial('203.0.113.10')", "OSError")
assert box.allow("a.test")["network"]["allow"] == ["a.test"]
box.expect("kept = dial('a.test'); echo(kept)", True)
box.expect("dial('b.test'), dial('203.0.113.20')", (UNKNOWN, REFUSED))
assert "b.test" not in Path(os.environ["OUTSIDE_QUERIES"]).read_text()
uploaded = box.python(f"ask(dial('a.test', 80), 'a.test', bytes({SIZE}))")
assert json.loads(uploaded)["body_length"] == SIZE

# musl asks for both families at once, and the name has no IPv6 address.
with tempfile.TemporaryDirectory() as folder:
    subprocess.run(["musl-gcc", "-static", "-o", "resolve", RESOLVE], cwd=folder, check=True)
    call(
        "PUT", f"{box.path}/files?path=/tmp/resolve&mode=755", Path(folder, "resolve").read_bytes()
    )
for name, answer in ("a.test", "203.0.113.10"), ("b.test", "no such name"):
    resolved = call("POST", f"{box.path}/exec", {"args": ["/tmp/resolve", name]})
    assert resolved["stdout"] == answer, resolved

# At this rate each transfer would take a quarter of an hour. They wait while a larger one ends.
box.allow("a.test", bytes_per_sec=1024)
box.python(
    "import threading; done = []\n"
    "put = lambda: done.append(ask(dial('a.test', 80), 'a.test', bytes(10**6)).count('1000000'))\n"
    "get = lambda: done.append(len(fetch(dial('a.test', 80), 'a.test', '/bytes/1000000')))\n"
    "slow = [threading.Thread(target=it) for it in (put, get)]; [it.start() for it in slow]"
)
neighbour = Sandbox(TAG, network={"allow": ["a.test"]}, ports=[7000])
neighbour.python("ask(dial('a.test', 80), 'a.test', bytes(2 * 10**6))")
box.expect("done", [])
box.allow("a.test", bytes_per_sec=1 << 30)
box.expect("[it.join() for it in slow]; sorted(done)", [2, 10**6])

if box.info["rung"] == "microvm":
    box.python(
        "waiting, seen = dial('a.test'), []\n"
        "def wait():\n  try: waiting.recv(1)\n  except OSError: seen.append('reset')\n"
        "reader = threading.Thread(target=wait); reader.start()"
    )
    tag = box.branch()
    children = [Sandbox(tag) for _ in range(4 if IS_FULL else 1)]
    for child in children:
        assert child.info["network"]["bytes_per_sec"] == 1 << 30
        child.expect("reader.join(); seen", ["reset"])
        child.expect("echo(kept)", *CUT)
        child.expect("anew = dial('203.0.113.10'); echo(anew), dial('b.test')", (True, UNKNOWN))
    box.expect("echo(kept), seen", (True, []))
    for child in children:
        child.expect("echo(anew)", True)
        call("DELETE", child.path)
    call("DELETE", f"/v1/snapshots/{tag}")
    for verb in "pause", "resume":
        call("POST", f"{box.path}/{verb}")
    box.expect("echo(kept)", True)

box.allow()
box.expect("echo(kept)", *CUT)
box.expect("dial('203.0.113.10')", REFUSED)

# Whatever is allowed, the host's own listeners and link-local ones are not.
with socket.create_server(("", 0)) as own:
    box.allow("*", "0.0.0.0/0")
    port = own.getsockname()[1]
    for address in "198.51.100.2", "10.42.0.1":
        box.expect(f"dial({address!r}, {port})", REFUSED)
box.expect("dial('169.254.77.7'), echo(dial('b.test'))", (REFUSED, True))
# Nor is a neighbour, which has this guest's own address, or the host's port that leads to it.
neighbour.python("server = socket.create_server(('', 7000))")
exposed = int(neighbour.info["ports"][0]["address"].rpartition(":")[2])
box.expect(f"dial('10.42.0.2', 7000), dial('10.42.0.1', {exposed})", (REFUSED, REFUSED))
neighbour.expect("isinstance(dial('10.42.0.2', 7000), str)", False)
call("DELETE", neighbour.path)

granted = box.allow(credentials=[{"domain": "api.test", "headers": {"Authorization": KEY}}])
assert granted["network"]["credential_domains"] == ["api.test"] and KEY not in str(granted)
secure = (
    "ssl.create_default_context().wrap_socket(dial('api.test', 443), server_hostname='api.test')"
)
box.expect(f"import ssl; len(fetch({secure}, 'api.test', '/bytes/9'))", 9)
if box.info["rung"] == "microvm":
    # Before the mock has echoed the key. A text that the guest does hold proves the search.
    held = os.urandom(12).hex()
    box.python(f"held = {held!r}")
    tag = box.branch()
    call("POST", f"/v1/snapshots/{tag}/sync")
    own, base = (call("GET", f"/v1/snapshots/{it}/info")["files"] for it in (tag, TAG))
    paths = {it["path"] for it in own} - {it["path"] for it in base}
    paths |= set(map(str, Path(os.environ["WARMFORK_DATA_DIR"]).glob("catalog.db*")))
    assert [subprocess.call(["grep", "-qF", it, *paths]) for it in (held, KEY)] == [0, 1]
    child = Sandbox(tag)
    assert child.info["network"]["credential_domains"] == []
    call("DELETE", child.path)
    call("DELETE", f"/v1/snapshots/{tag}")
described = json.loads(box.python(f"ask({secure}, 'api.test')"))
assert described["headers"]["authorization"] == KEY
assert KEY not in box.python("ask(dial('api.test', 80), 'api.test')")
call("DELETE", box.path)

with tempfile.TemporaryDirectory() as folder:
    fetch = "import socket; s = socket.create_connection((b'a.test', 25)); print(s.recv(99))"
    step = f'[[step]]\nrun = "python3 -c \\"{fetch}\\" > /greeting"\nnetwork = ["a.test:25"]\n'
    Path(folder, "warmfork.toml").write_text(f'base = "{TAG}"\n{step}')
    built = f"online-{TAG}"
    subprocess.run([os.environ["WARMFORK_BIN"], "build", "-f", folder, "--tag", built], check=True)
box = Sandbox(built)
assert box.info["network"] is None
box.expect("open('/greeting').read(2), dial('203.0.113.10')", ("b'", "OSError"))
call("DELETE", box.path)
call("DELETE", f"/v1/snapshots/{built}")
