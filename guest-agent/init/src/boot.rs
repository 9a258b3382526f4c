//! From the initramfs to a root that looks like a container's.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::{io, mem};

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::modules;

/// The agent's own files. They live in memory, so renewing them touches no disk.
pub const AGENT_DIR: &str = "/dev/.warmfork";
const ROOT_DEVICE: &str = "/dev/vda";

pub fn prepare_guest() -> Result<()> {
    mount_at("/dev", "devtmpfs", MountFlags::NOSUID, c"mode=755")?;
    load_modules()?;
    modules::keep().context("keeping the kernel's modules")?;
    switch_root()?;
    mount_kernel_filesystems()?;
    modules::offer().context("making the modules' devices")?;
    fs::create_dir_all(AGENT_DIR)?;
    // The runner keeps a script there, as whatever user it runs.
    rustix::fs::chmod(AGENT_DIR, rustix::fs::Mode::from_raw_mode(0o1777))?;
    crate::quiet::configure();
    // Or the CPUs' caches of free pages grow to an eighth of the memory, which the balloon never sees.
    let _ = fs::write("/proc/sys/vm/percpu_pagelist_high_fraction", "128");
    raise_loopback().context("bringing up the loopback interface")?;
    setrlimit(Resource::Nofile, Rlimit { current: Some(65536), maximum: Some(1 << 20) })?;
    Ok(())
}

fn load_modules() -> Result<()> {
    let Ok(entries) = fs::read_dir("/modules") else { return Ok(()) };
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        modules::insert(&path).with_context(|| format!("loading {}", path.display()))?;
        fs::remove_file(&path)?;
    }
    Ok(())
}

fn switch_root() -> Result<()> {
    fs::create_dir_all("/image")?;
    // In the background, ext4 would zero inode tables and load bitmaps in every child. Kernels
    // before 5.13 do not know the second option.
    let mount_with = |options| mount(ROOT_DEVICE, "/image", "ext4", MountFlags::NOATIME, options);
    mount_with(c"noinit_itable,no_prefetch_block_bitmaps").or_else(|_| mount_with(c"noinit_itable")).context(
        "mounting the root filesystem (the kernel needs ACPI, virtio-mmio, virtio-blk and ext4)",
    )?;
    fs::create_dir_all("/image/dev")?;
    mount_move("/dev", "/image/dev")?;
    std::env::set_current_dir("/image")?;
    mount_move(".", "/")?;
    rustix::process::chroot(".")?;
    Ok(std::env::set_current_dir("/")?)
}

fn mount_kernel_filesystems() -> Result<()> {
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount_at("/proc", "proc", inert, c"")?;
    mount_at("/sys", "sysfs", inert, c"")?;
    mount_at("/sys/fs/cgroup", "cgroup2", inert, c"")?;
    mount_at("/dev/pts", "devpts", MountFlags::NOSUID, c"gid=5,mode=620,ptmxmode=666")?;
    mount_at("/dev/shm", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=1777")?;
    if fs::read_to_string("/proc/filesystems")?.contains("mqueue") {
        mount_at("/dev/mqueue", "mqueue", inert, c"")?;
    }
    if !Path::new("/tmp").exists() {
        fs::create_dir("/tmp")?;
        rustix::fs::chmod("/tmp", rustix::fs::Mode::from_raw_mode(0o1777))?;
    }
    Ok(link_descriptors()?)
}

pub fn link_descriptors() -> io::Result<()> {
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].into_iter().enumerate() {
        symlink(format!("/proc/self/fd/{number}"), format!("/dev/{name}"))?;
    }
    Ok(())
}

pub fn mount_at(
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &std::ffi::CStr,
) -> Result<()> {
    fs::create_dir_all(target)
        .and_then(|()| Ok(mount(kind, target, kind, flags, options)?))
        .with_context(|| format!("mounting {kind} at {target}"))
}

pub fn raise_loopback() -> io::Result<()> {
    // As under Docker, any user may serve on port 80.
    let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
    let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
    // SAFETY: `ifreq` is plain data, for which zeros are valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as _;
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, which outlives the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
