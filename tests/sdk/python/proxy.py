"""A TCP proxy on loopback that spoils what passes between a client and the real daemon."""

from __future__ import annotations

import re
import socket
import threading
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit


@dataclass
class Cut:
    request: bytes
    before: bytes
    politely: bool

    def spoil(self, reply: bytes) -> bytes:
        kept = reply[: reply.index(self.before)]
        if not self.politely:
            return kept
        # The events that were whole, and then HTTP's own sign that the body is.
        head, _, body = kept.partition(b"\r\n\r\n")
        chunks = [b"%x\r\n%s\r\n" % (len(line), line) for line in re.findall(rb"{.*\n", body)]
        return head + b"\r\n\r\n" + b"".join(chunks) + b"0\r\n\r\n"


class Proxy:
    """It refuses connections until `listen`."""

    def __init__(self, url: str) -> None:
        self._daemon = (urlsplit(url).hostname, urlsplit(url).port or 80)
        self._listener = socket.socket()
        self._listener.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent = bytearray()
        self.replacements: dict[bytes, bytes] = {}
        self.cuts: list[Cut] = []

    def cut(self, request: bytes, before: bytes = b"HTTP/", politely: bool = False) -> None:
        """Ends the reply to the next request that holds `request`, where it comes to `before`."""
        self.cuts.append(Cut(request, before, politely))

    def listen(self) -> None:
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        _end(self._listener)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                daemon = socket.create_connection(self._daemon)
                due: list[Cut] = []
                for pump in (self._requests, self._replies):
                    threading.Thread(target=pump, args=(client, daemon, due), daemon=True).start()

    def _receive(self, source: socket.socket) -> bytes:
        data = source.recv(1 << 16)
        for old, new in self.replacements.items():
            data = data.replace(old, new)
        return data

    def _requests(self, client: socket.socket, daemon: socket.socket, due: list[Cut]) -> None:
        with suppress(OSError):
            while data := self._receive(client):
                self.sent += data
                if self.cuts and self.cuts[0].request in data:
                    due.append(self.cuts.pop(0))
                daemon.sendall(data)
        _end(daemon)

    def _replies(self, client: socket.socket, daemon: socket.socket, due: list[Cut]) -> None:
        held = b""
        with suppress(OSError):
            while data := self._receive(daemon):
                if not due:
                    client.sendall(data)
                elif due[0].before in (held := held + data):
                    client.sendall(due[0].spoil(held))
                    break
        _end(client)


def _end(connection: socket.socket) -> None:
    # A close alone would not wake the thread that reads it.
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
