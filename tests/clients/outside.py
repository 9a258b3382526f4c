"""Runs a command on a made-up host, whose only link leads to the servers of `outside_servers.py`.

    outside.py [--setup SHELL] [--plain-user] -- COMMAND...

The host is a new network and mount namespace, and for a caller who is not root, a user namespace.
It is 198.51.100.2, on a link with an MTU of 1400. The link is two tun devices and a pump, as not
every kernel has veth. Its resolver is a stub at 127.0.0.53, and its /run is empty.

COMMAND finds the servers' certificate authority in $SSL_CERT_FILE, and each name that the resolver
was asked for as a line of the file $OUTSIDE_QUERIES. Its exit status is passed on.
"""

import argparse
import contextlib
import ctypes
import fcntl
import os
import shutil
import signal
import stat
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

sys.dont_write_bytecode = True
import outside_servers as servers  # noqa: E402

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
PR_SET_PDEATHSIG = 1
NOBODY = 65534
MTU = 1400

libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    if getattr(libc, name)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


def mount(source, target, kind=None, flags=0):
    call("mount", os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None)


def enter_user_namespace(inner_id):
    uid, gid = os.geteuid(), os.getegid()
    call("unshare", CLONE_NEWUSER)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{inner_id} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{inner_id} {gid} 1")


def enter_network(addresses, gateway):
    """Moves to a new network namespace, and returns the far end of its one link."""
    call("unshare", CLONE_NEWNET)
    tun = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"uplink", IFF_TUN | IFF_NO_PI))
    commands = ["link set lo up", f"link set uplink mtu {MTU} txqueuelen 10000 up"]
    commands += [f"address add {address} dev uplink" for address in addresses]
    commands += [f"route add default via {gateway}"]
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands).encode(), check=True)
    return tun


def pump(source, sink):
    while True:
        packet = os.read(source, MTU)
        with contextlib.suppress(OSError):
            os.write(sink, packet)


def build_world(folder):
    call("unshare", CLONE_NEWNS)
    mount("none", "/", flags=MS_REC | MS_PRIVATE)
    # Hides the sockets of the real resolver's caches, and keeps /run/netns to ourselves.
    resolv_conf = Path(os.path.realpath("/etc/resolv.conf"))
    mount("run", "/run", b"tmpfs")
    os.chmod("/run", 0o755)
    if Path("/run") in resolv_conf.parents:
        resolv_conf.parent.mkdir(parents=True, exist_ok=True)
        resolv_conf.touch()
    (folder / "resolv.conf").write_text(f"nameserver {servers.RESOLVER}\n")
    mount(folder / "resolv.conf", resolv_conf, flags=MS_BIND)

    servers.make_certificates(folder)
    far = enter_network(["198.51.100.1/24", *servers.ADDRESSES], servers.HOST)
    servers.start_remote(folder)
    # Threads stay in the namespace in which they were started.
    near = enter_network([f"{servers.HOST}/24"], "198.51.100.1")
    servers.start_resolver(folder / "queries")
    servers.in_background(pump, near, far)
    servers.in_background(pump, far, near)


def give_tun_its_usual_mode():
    """In this mount namespace alone. udev makes it 0666, but not every machine runs udev."""
    os.mknod("/run/tun", stat.S_IFCHR, os.stat("/dev/net/tun").st_rdev)
    os.chmod("/run/tun", 0o666)
    mount("/run/tun", "/dev/net/tun", flags=MS_BIND)


def run(command, is_root, as_plain_user):
    # Opened now, as a plain user may have no way to it.
    program = os.open(shutil.which(command[0]) or command[0], os.O_RDONLY)

    def prepare():
        if as_plain_user and is_root:
            os.setgroups([])
            os.setgid(NOBODY)
            os.setuid(NOBODY)
        elif as_plain_user:
            enter_user_namespace(NOBODY)
        call("prctl", PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))

    by_descriptor = {"executable": f"/proc/self/fd/{program}", "pass_fds": [program]}
    child = subprocess.Popen(
        command, preexec_fn=prepare, **(by_descriptor if as_plain_user else {})
    )
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: child.send_signal(number))
    status = child.wait()
    return status if status >= 0 else 128 - status


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--setup", help="shell commands that the host's root runs first")
    parser.add_argument("--plain-user", action="store_true", help="run COMMAND as nobody")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()

    is_root = os.geteuid() == 0
    if not is_root:
        enter_user_namespace(0)
    os.umask(0o022)
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    with tempfile.TemporaryDirectory(prefix="warmfork-outside-") as name:
        folder = Path(name)
        folder.chmod(0o755)
        build_world(folder)
        if is_root and arguments.plain_user:
            give_tun_its_usual_mode()
        for variable in list(os.environ):
            if variable.upper().endswith(("_PROXY", "_CA_BUNDLE", "SSL_CERT_DIR")):
                del os.environ[variable]
        os.environ["SSL_CERT_FILE"] = str(folder / "ca.pem")
        os.environ["OUTSIDE_QUERIES"] = str(folder / "queries")
        if arguments.setup:
            subprocess.run(["sh", "-ec", arguments.setup], check=True)
        return run(arguments.command, is_root, arguments.plain_user)


if __name__ == "__main__":
    sys.exit(main())
