//! Volumes, from inside: ext4 on NBD devices. Neither engine can add a disk to a snapshot's guest.

mod nbd;
mod pump;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use warmfork_protocol::VOLUME_VSOCK_PORT;

use self::nbd::Device;
use crate::host::listen_on_vsock;
use crate::process::{Process, keep_only};
use crate::user::User;
use crate::workload::Workload;

const EXT4_IOC_SHUTDOWN: libc::Ioctl = 0x8004_587d_u32 as _;
const WITHOUT_FLUSHING: u32 = 2;

/// By slot.
#[derive(Default)]
pub struct Volumes(BTreeMap<u8, Volume>);

struct Volume {
    pump: Option<Pid>,
    device: Device,
    /// Where it is mounted, and its root.
    mount: Option<(PathBuf, File)>,
}

impl Volumes {
    pub fn plug(&mut self, slot: u8, token: u64, bytes: u64) -> Result<()> {
        self.0.remove(&slot).into_iter().for_each(Volume::abandon);
        let device = Device::find_free()?;
        let (file, listener) =
            (device.open()?, listen_on_vsock(VOLUME_VSOCK_PORT + u32::from(slot))?);
        let (kernels, own) = UnixStream::pair()?;
        nbd::attach(&file, &kernels, bytes).context("setting up an NBD device")?;
        // SAFETY: the agent has one thread, so the child's copy of its memory is consistent.
        let pump = match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error().into()),
            0 => {
                if let Ok([file, own, listener]) =
                    keep_only([file.as_fd(), own.as_fd(), listener.as_fd()])
                {
                    let _ = pump::run(file.into(), own.into(), &listener, token);
                }
                // SAFETY: `_exit` runs nothing of the agent's, whose copy this process is.
                unsafe { libc::_exit(1) }
            }
            pid => Pid::from_raw(pid),
        };
        self.0.insert(slot, Volume { pump, device, mount: None });
        Ok(())
    }

    /// Returns false if it was mounted already. An empty one is given to `user`.
    pub fn mount(&mut self, slot: u8, path: &Path, user: Option<User>) -> Result<bool> {
        let volume = self.0.get_mut(&slot).context("that volume has no device")?;
        if volume.mount.is_some() {
            return Ok(false);
        }
        fs::create_dir_all(path).with_context(|| format!("making {}", path.display()))?;
        // What is written while nothing is mounted would otherwise seem to be safe.
        let beneath = File::open(path)?;
        let _ = ioctl_getflags(&beneath)
            .and_then(|it| ioctl_setflags(&beneath, it | IFlags::IMMUTABLE));
        let (device, options) = (volume.device.await_start()?, c"discard,errors=remount-ro");
        mount(device, path, "ext4", MountFlags::NOATIME, options)
            .with_context(|| format!("mounting it at {}", path.display()))?;
        volume.mount = Some((path.into(), File::open(path)?));
        // Programs such as `initdb` want an empty folder.
        if fs::read_dir(path)?.take(2).count() == 1
            && fs::remove_dir(path.join("lost+found")).is_ok()
        {
            let (uid, gid) = user.map(|user| (user.uid, user.gid)).unzip();
            std::os::unix::fs::chown(path, uid, gid)?;
        }
        Ok(true)
    }

    /// In a process of its own, since it waits for the object store.
    pub fn sync(&self, workload: &mut Workload) -> io::Result<Process> {
        Process::fork("sync", workload, |_| {
            let roots = self.0.values().filter_map(|volume| volume.mount.as_ref());
            Ok(roots.filter(|(_, root)| rustix::fs::syncfs(root).is_err()).count() as i32)
        })
    }

    /// A child has its source's mounts, and none of its volumes.
    pub fn abandon_all(&mut self) {
        std::mem::take(&mut self.0).into_values().for_each(Volume::abandon);
    }

    pub fn reaped(&mut self, pid: Pid) {
        self.0.values_mut().for_each(|volume| _ = volume.pump.take_if(|pump| *pump == pid));
    }
}

impl Volume {
    /// Drops all that is cached, and writes nothing. Files that are still open fail from now on.
    fn abandon(self) {
        if let Some(pump) = self.pump {
            let _ = kill_process(pump, Signal::KILL)
                .map(|()| waitpid(Some(pump), WaitOptions::empty()));
        }
        if let Some((path, root)) = self.mount {
            // SAFETY: this request reads one `u32`.
            unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_SHUTDOWN, &WITHOUT_FLUSHING) };
            let _ = unmount(&path, UnmountFlags::DETACH);
        }
    }
}
