# PID 1 of the lab once its root is in place: runs job.sh, relays its output and reports its status.
# Busybox's shell runs its own applets, so nothing here waits for a program to come over 9p.

grep -q '^kvm:' /etc/group || echo 'kvm:x:360:' >>/etc/group
chown "0:$(awk -F: '$1 == "kvm" { print $3 }' /etc/group)" /dev/kvm
chmod 660 /dev/kvm
chmod 666 /dev/fuse /dev/net/tun

for port in /sys/class/virtio-ports/*; do
    # A port's name comes from QEMU a moment after the port itself.
    until [ -s "$port/name" ]; do sleep 0.01; done
    ln -s "/dev/${port##*/}" "/lab/$(cat "$port/name").port"
done

# A port opens only once, so the job gets pipes, which /dev/stdout and /dev/stderr can open again.
mkfifo -m 666 /lab/stdout /lab/stderr
cat /lab/stdout >/lab/stdout.port &
stdout_relay=$!
cat /lab/stderr >/lab/stderr.port &
stderr_relay=$!

/lab/busybox sh /lab/job.sh </dev/null >/lab/stdout 2>/lab/stderr
status=$?

# What the job left running would hold the pipes open. These are the lab's processes alone.
for process in /proc/[0-9]*; do
    case ${process#/proc/} in
    1 | "$stdout_relay" | "$stderr_relay") ;;
    *) kill -KILL "${process#/proc/}" 2>/dev/null ;;
    esac
done
(sleep 10 && kill "$stdout_relay" "$stderr_relay") &
wait "$stdout_relay" "$stderr_relay"

echo "$status" >/lab/status.port
poweroff -f
