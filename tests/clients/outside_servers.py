"""The servers that `outside.py` puts around its host.

Each of ADDRESSES serves all of these:

    80, 8080, 443 (TLS)   /bytes/N sends N bytes; /upgrade echoes after a 101; /hangup closes the
                          connection after its reply; /chunks sends each chunk of the body back as
                          it comes. Any other path describes the request in JSON: method, path,
                          headers (by lower-case name, repeats joined by ", "), body_length,
                          connection (its number), and address (the server's)
    7                     echoes, on TCP and UDP
    25                    sends a greeting, then echoes
"""

import contextlib
import http.server
import itertools
import json
import socket
import ssl
import struct
import subprocess
import threading

HOST = "198.51.100.2"
RESOLVER = "127.0.0.53"
# The certificate is for these.
CERTIFIED = {
    "a.test": "203.0.113.10",
    "b.test": "203.0.113.20",
    "api.test": "203.0.113.30",
    "beside-a.test": "203.0.113.10",
    "beside-api.test": "203.0.113.30",
    "www.a.test": "203.0.113.10",
    "private.a.test": "10.9.0.10",
}
# No name has an IPv6 address.
NAMES = {
    **CERTIFIED,
    "uncertified.test": "203.0.113.30",
    "link-local.test": "169.254.77.7",
    "subnet.test": "10.42.0.9",
    "host.test": HOST,
    "loopback.test": "127.0.0.1",
}
ADDRESSES = sorted(set(NAMES.values()) - {HOST, "127.0.0.1"})
BLOCK = bytes(range(256)) * 256

connections = itertools.count(1)


def in_background(function, *arguments):
    def run():
        # A peer may leave at any time.
        with contextlib.suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()


def make_certificates(folder):
    def make(name, *options):
        command = "openssl req -x509 -config /dev/null -nodes -days 30 -newkey ec".split()
        command += ["-pkeyopt", "ec_paramgen_curve:P-256", "-subj", f"/CN=outside {name}"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem", *options]
        command += ["-addext", "subjectKeyIdentifier=hash"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    make("ca", "-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=keyCertSign")
    names = "subjectAltName=" + ",".join(f"DNS:{name}" for name in CERTIFIED)
    issuer = "authorityKeyIdentifier=keyid"
    make("server", "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", names, "-addext", issuer)


class Web(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.number = next(connections)

    def log_message(self, *_):
        pass

    def body(self):
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            while size := int(self.rfile.readline().strip() or "0", 16):
                yield self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            left = int(self.headers.get("Content-Length", 0))
            while part := self.rfile.read(min(left, len(BLOCK))):
                left -= len(part)
                yield part

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()

    def answer(self):
        if self.path == "/upgrade":
            self.begin(101, {"Connection": "Upgrade", "Upgrade": self.headers["Upgrade"]})
            while data := self.rfile.read1():
                self.wfile.write(data)
        elif self.path == "/chunks":
            self.begin(200, {"Transfer-Encoding": "chunked"})
            for part in itertools.chain(self.body(), [b""]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(part), part))
        elif self.path.startswith("/bytes/"):
            size = int(self.path.rpartition("/")[2])
            self.begin(200, {"Content-Length": size})
            for sent in range(0, size, len(BLOCK)):
                self.wfile.write(BLOCK[: size - sent])
        else:
            self.describe()
        self.close_connection |= self.path in ("/upgrade", "/hangup")

    def describe(self):
        headers = {name.lower(): ", ".join(self.headers.get_all(name)) for name in self.headers}
        facts = {
            "method": self.command,
            "path": self.path,
            "headers": headers,
            "body_length": sum(map(len, self.body())),
            "connection": self.number,
            "address": self.connection.getsockname()[0],
        }
        text = json.dumps(facts).encode()
        self.begin(200, {"Content-Type": "application/json", "Content-Length": len(text)})
        if self.command != "HEAD":
            self.wfile.write(text)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_TRACE = answer


def serve_tcp(port, handle):
    def serve(connection):
        with connection:
            handle(connection)

    def accept():
        while True:
            in_background(serve, listener.accept()[0])

    listener = socket.create_server(("", port), backlog=1024)
    in_background(accept)


def serve_udp(address, port, answer):
    def serve():
        while True:
            message, sender = server.recvfrom(65535)
            server.sendto(answer(message), sender)

    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind((address, port))
    in_background(serve)


def start_remote(folder):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")

    def web(connection):
        Web(connection, connection.getpeername(), None)

    def secure_web(connection):
        with context.wrap_socket(connection, server_side=True) as secured:
            web(secured)

    def echo(connection):
        while data := connection.recv(65536):
            connection.sendall(data)

    def greet(connection):
        connection.sendall(b"220 hello\r\n")
        echo(connection)

    for port, handle in {80: web, 8080: web, 443: secure_web, 7: echo, 25: greet}.items():
        serve_tcp(port, handle)
    for address in ADDRESSES:
        serve_udp(address, 7, lambda message: message)


def start_resolver(log):
    def answer(query):
        labels, at = [], 12
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode("latin-1"))
            at += 1 + query[at]
        name, question = ".".join(labels).lower(), query[12 : at + 5]
        with log.open("a") as file:
            print(name, file=file)
        record = b""
        if name in NAMES and question.endswith(b"\0\1\0\1"):
            record = struct.pack("!HHHIH", 0xC00C, 1, 1, 60, 4) + socket.inet_aton(NAMES[name])
        flags = 0x8180 if name in NAMES else 0x8183
        return query[:2] + struct.pack("!5H", flags, 1, bool(record), 0, 0) + question + record

    log.touch()
    serve_udp(RESOLVER, 53, answer)
