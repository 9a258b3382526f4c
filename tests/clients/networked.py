"""What the scripts that run under `outside.py` and `with_daemon.py` share."""

import json
import os
import urllib.error
import urllib.request

URL, TAG = os.environ["WARMFORK_URL"], os.environ["WARMFORK_TEST_TAG"]
SECONDS = 60 * int(os.environ.get("WARMFORK_TIME_SCALE", 1))
KEY = "Bearer " + os.urandom(12).hex()
# Plain sockets, as importing an HTTP library takes long in an emulated guest.
TOOLS = """
import socket
def dial(host, port=7):
    try:
        return socket.create_connection((host.encode(), port))
    except OSError as error:
        return type(error).__name__
def echo(connection, data=b"x"):
    if isinstance(connection, str):
        return connection
    try:
        connection.sendall(data)
        return connection.recv(9) == data
    except OSError as error:
        return type(error).__name__
def fetch(connection, host, path, body=b""):
    head = f"PUT {path} HTTP/1.1\\r\\nHost: {host}\\r\\nConnection: close\\r\\n"
    connection.sendall(f"{head}Content-Length: {len(body)}\\r\\n\\r\\n".encode() + body)
    return b"".join(iter(lambda: connection.recv(9999), b"")).split(b"\\r\\n\\r\\n", 1)[1]
def ask(connection, host, body=b""):
    return fetch(connection, host, "/", body).decode()
"""


def call(method, path, body=None):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(URL + path, data, headers, method=method)
    try:
        with urllib.request.urlopen(request) as reply:
            return json.loads(reply.read() or "null")
    except urllib.error.HTTPError as error:
        raise AssertionError(f"{method} {path}: {error.read()}") from None


class Sandbox:
    def __init__(self, tag, **fields):
        self.info = call("POST", "/v1/sandboxes", {"snapshot_tag": tag, **fields})[0]
        self.path = f"/v1/sandboxes/{self.info['id']}"
        self.python(TOOLS)

    def python(self, code):
        reply = call("POST", f"{self.path}/eval", {"code": code, "timeout_secs": SECONDS})
        assert reply["error"] is None, reply
        return reply["result"] and eval(reply["result"])

    def expect(self, code, *allowed):
        value = self.python(code)
        assert value in allowed, f"{code} gave {value!r}"

    def allow(self, *rules, **fields):
        return call("PUT", f"{self.path}/network", {"allow": rules, **fields})

    def branch(self):
        return call("POST", f"{self.path}/branch", {})["tag"]


REFUSED, UNKNOWN = "ConnectionRefusedError", "gaierror"
CUT = "ConnectionResetError", "ConnectionAbortedError", "BrokenPipeError"
