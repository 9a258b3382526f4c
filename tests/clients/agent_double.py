"""As root in a guest, this stops the agent and misbehaves in its place, as its argument says."""

import ctypes
import os
import socket
import stat
import struct
import sys
import time

PTRACE_ATTACH, SYS_PIDFD_GETFD = 16, 438
libc = ctypes.CDLL(None)


def agents_sockets():
    agent = os.pidfd_open(1)
    for name in os.listdir("/proc/1/fd"):
        copy = libc.syscall(SYS_PIDFD_GETFD, agent, int(name), 0)
        if stat.S_ISSOCK(os.fstat(copy).st_mode):
            found = socket.socket(fileno=copy)
            if found.family == socket.AF_VSOCK:
                found.setblocking(True)
                yield found


def answer():
    connection = listener.accept()[0]
    connection.sendall(connection.recv(16, socket.MSG_WAITALL))
    return connection


def garbage():
    answer().sendall(struct.pack("<IQQ", 1 << 31, 1, 0) + os.urandom(1 << 16))


def flood():
    """Frames that only acknowledge, and a console that never rests."""
    if os.fork() == 0:
        with open("/dev/console", "wb", 0) as console:
            while True:
                console.write(b"\x1b[2J" * 1000)
    connection = answer()
    while True:
        connection.sendall(bytes(20) * 50_000)


def hang_up():
    while True:
        answer().close()


def stall():
    _unread = answer()
    time.sleep(10**6)


# Until the test has had its answer from the true agent.
while not os.path.exists("/tmp/go"):
    time.sleep(0.05)
time.sleep(1)
assert libc.ptrace(PTRACE_ATTACH, 1, 0, 0) == 0
for found in list(agents_sockets()):
    if found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        listener = found
    else:
        found.shutdown(socket.SHUT_RDWR)
print("the double has taken over", file=open("/dev/console", "w"), flush=True)
globals()[sys.argv[1]]()
time.sleep(10**6)
