"""Types into `warmfork shell` on a real terminal. Arguments: the binary, and a sandbox."""

import fcntl
import os
import pty
import struct
import sys
import termios

pid, terminal = pty.fork()
if pid == 0:
    os.execv(sys.argv[1], ["warmfork", "shell", sys.argv[2], "sh"])


def answer(keys, *endings):
    os.write(terminal, keys)
    seen = b""
    while not any(ending in seen for ending in endings):
        seen += os.read(terminal, 4096)
    return seen


answer(b"echo $((6 * 7))\n", b"42\r\n")
fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
answer(b"until [ \"$(stty size)\" = '33 111' ]; do sleep 0.1; done; echo $((6 * 8))\n", b"48\r\n")
# Ctrl-C ends the guest's program, and not the command that shows it.
answer(b"sh -c 'echo $((6 * 9)); exec sleep 6000'\n", b"54\r\n")
answer(b"\x03", b"^C")
os.write(terminal, b"exit 5\n")
assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 5
