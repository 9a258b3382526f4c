#!/bin/busybox sh
# PID 1 of the lab: builds a root from the outer machine's files, then hands over to supervise.sh.
# If a step fails the kernel panics, QEMU exits, and xtask shows the console.
set -e
/bin/busybox mkdir -p /dev /proc /outer /changes /new
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
for module in /modules/*; do insmod "$module"; done

# The lab is saved in this loop, and resumed with other disks and a job. The job's disk starts with
# its length on a line. Closing the disk drops its cached blocks, so each read is afresh.
echo "waiting for a job"
until read -r length </dev/vdd && [ "$length" -gt 0 ]; do usleep 20000; done
head -c $((${#length} + 1 + length)) /dev/vdd | tail -n +2 >/lab/job.sh

mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 outer /outer
mount -t tmpfs -o size=90%,mode=755 changes /changes
mkdir -m 755 /changes/upper /changes/work
mount -t overlay -o lowerdir=/outer,upperdir=/changes/upper,workdir=/changes/work overlay /new

cd /new
mkdir -p lab scratch scratch-xfs results lib/modules run /dev/pts /dev/shm
mount -t tmpfs -o size=90%,mode=755 lab lab
mount -t tmpfs -o mode=755 run run
mount -t sysfs sys sys
mount -t cgroup2 -o nsdelegate cgroup2 sys/fs/cgroup
mount -t debugfs debugfs sys/kernel/debug
mount -t devpts -o ptmxmode=666 devpts /dev/pts
mount -t tmpfs -o size=90% shm /dev/shm
mount -t ext4 -o noinit_itable /dev/vda scratch
mount -t xfs /dev/vdb scratch-xfs
mkdir lab/image-disk
mount -t ext4 -o ro /dev/vdc lab/image-disk
mount -t 9p -o trans=virtio,msize=512000 results results
chmod 1777 scratch scratch-xfs
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
ip link set lo up

cp -a /lab/. /bin/busybox lab/
mount --move /dev dev
mount --move /proc proc
# Unlike chroot, this makes the new root the root of the mount namespace, without which the kernel
# refuses user namespaces and pivot_root.
exec switch_root /new /lab/busybox sh /lab/supervise.sh
