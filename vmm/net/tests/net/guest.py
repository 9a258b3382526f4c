"""Runs each line of JSON on stdin as Python, and prints its value, or the name of its error."""

import errno
import fcntl
import http.client
import json
import os
import socket
import ssl
import struct
import subprocess
import sys
import threading

# So that a fault fails its test and does not hang it.
socket.setdefaulttimeout(60)
PATTERN = bytes(range(256))


def plug(descriptor):
    """Does what a microVM's agent does."""
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, 0x400454CA, struct.pack("16sH22x", b"eth0", 0x5002))
    fcntl.ioctl(tap, 0x400454D0, 3)
    sh("ip link set eth0 address 02:57:46:00:00:02 up; ip address add 10.42.0.2/24 dev eth0")
    sh("ip route add default via 10.42.0.1; ip link set lo up")
    reader, writer = open(descriptor, "rb"), open(os.dup(descriptor), "wb")

    def inward():
        while length := reader.read(4):
            os.write(tap, reader.read(int.from_bytes(length, "little")))

    def outward():
        while frame := os.read(tap, 65600):
            writer.write(len(frame).to_bytes(4, "little") + frame)
            writer.flush()

    background(inward)
    background(outward)


def background(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def sh(command):
    return subprocess.check_output(["sh", "-ec", command], text=True).strip()


def dial(host, port):
    return socket.create_connection((host, port))


def secure(host, name):
    return ssl.create_default_context().wrap_socket(dial(host, 443), server_hostname=name)


def say(stream, text):
    stream.sendall(text.encode())
    return stream.recv(65536).decode()


def until(stream, end):
    received = b""
    while not received.endswith(end.encode()):
        received += stream.recv(1) or sys.exit(f"the stream ended after {received}")
    return received.decode()


def udp(host, port=7):
    peer = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    peer.connect((host, port))
    return peer


def listen(port):
    """Echoes one message of each connection."""
    listener = socket.create_server(("", port))
    listener.settimeout(None)

    def serve():
        while True:
            with listener.accept()[0] as peer:
                peer.sendall(peer.recv(100))

    background(serve)


def web(origin):
    scheme, host = origin.split("://")
    return (http.client.HTTPSConnection if scheme == "https" else http.client.HTTPConnection)(host)


def ask(peer, path="/", method="GET", body=None, **headers):
    """What the server saw, or else the status."""
    peer = web(peer) if isinstance(peer, str) else peer
    peer.request(method, path, body, headers)
    response = peer.getresponse()
    text = response.read()
    return json.loads(text) if response.status == 200 else response.status


def download(origin, size):
    peer = web(origin)
    peer.request("GET", f"/bytes/{size}")
    return peer.getresponse().read() == (PATTERN * (size // 256 + 1))[:size]


def query(name, kind=1, tcp=False):
    """The reply's code, and its addresses."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    message = struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)
    with dial("10.42.0.1", 53) if tcp else udp("10.42.0.1", 53) as server:
        server.send(struct.pack("!H", len(message)) * tcp + message)
        reply = server.recv(512)[2 * tcp :]
    ends = range(len(message) + 16, len(reply) + 1, 16)
    assert reply[:2] == message[:2] and reply[7] == len(ends)
    return [reply[3] & 15, *(socket.inet_ntoa(reply[end - 4 : end]) for end in ends)]


def evaluate(code):
    try:
        *statements, last = code.split("; ")
        exec("; ".join(statements), globals())
        return eval(last, globals())
    except socket.gaierror as error:
        return "no such name" if error.errno == socket.EAI_NONAME else repr(error)
    except OSError as error:
        is_plain = error.errno in errno.errorcode and not isinstance(error, ssl.SSLError)
        return errno.errorcode[error.errno] if is_plain else type(error).__name__


for line in sys.stdin:
    print(json.dumps(evaluate(json.loads(line)), default=lambda _: "ok"), flush=True)
