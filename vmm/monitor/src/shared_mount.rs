//! A FUSE file that many jails map. They share its page cache only if it is one mount, so it is
//! the launcher's, which each later jail inherits.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use warmfork_control::launcher::{MEMORY_FILE, Walls};

use crate::jail::{Owner, map_user};
use crate::root::mount_fuse_file;

static HAS_NAMESPACE: AtomicBool = AtomicBool::new(false);

/// Unmounted when dropped.
pub struct SharedMount(PathBuf);

impl SharedMount {
    /// Makes `folder`, and mounts a file in it. Also returns the connection.
    pub fn create(folder: &Path, walls: Walls, owner: Owner) -> Result<(Self, OwnedFd)> {
        if !HAS_NAMESPACE.load(Ordering::Relaxed) {
            leave_hosts_mounts(walls, owner).context("making the launcher's mount namespace")?;
            HAS_NAMESPACE.store(true, Ordering::Relaxed);
        }
        fs::create_dir(folder)?;
        let path = folder.join(MEMORY_FILE);
        let fuse = mount_fuse_file(&path, owner, ",allow_other")?;
        Ok((Self(path), fuse))
    }
}

impl Drop for SharedMount {
    fn drop(&mut self) {
        let _ = unmount(&self.0, UnmountFlags::DETACH);
    }
}

/// So that the host never sees these mounts, and none outlives a launcher that is killed.
fn leave_hosts_mounts(walls: Walls, owner: Owner) -> Result<()> {
    if walls == Walls::UserNamespace {
        // SAFETY: the descriptor table is not among what is unshared.
        unsafe { unshare_unsafe(UnshareFlags::NEWUSER) }?;
        map_user(owner)?;
    }
    // SAFETY: the descriptor table is not among what is unshared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    Ok(mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?)
}
