//! Names for namespaces, as `ip netns` keeps them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use rustix::fs::{fstat, stat};
use rustix::io::Errno;
use rustix::mount::{
    MountPropagationFlags, UnmountFlags, mount_bind, mount_bind_recursive, mount_change, unmount,
};

use super::{NamespaceOf, is_same_file};
use crate::{Error, Result};

const FOLDER: &str = "/run/netns";
const NAME: &str = "namespace name";

/// Undone when dropped.
pub(crate) struct Publication {
    path: PathBuf,
    /// Locked, which tells [`unpublish_abandoned`] that its owner lives.
    namespace: File,
}

impl Publication {
    /// Names the namespace that `socket` is in.
    pub fn new(socket: impl AsFd, name: &str) -> Result<Self> {
        let path = path_of(name)?;
        match bind(socket, &path) {
            Ok(namespace) => Ok(Self { path, namespace }),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::invalid(NAME, name, format!("{} exists already", path.display())))
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(Error::Unavailable(
                format!("only root can name a network namespace in {FOLDER}: {error}"),
            )),
            Err(cause) => Err(Error::Io { action: "naming a network namespace", cause }),
        }
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        // The name may have been removed, and given to another since.
        if let (Ok(found), Ok(ours)) = (stat(&self.path), fstat(&self.namespace))
            && is_same_file(&found, &ours)
            && let Err(error) = remove(&self.path)
        {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

/// Removes `/run/netns/NAME`, such as a killed daemon leaves. It need not exist.
pub fn unpublish(name: &str) -> Result<()> {
    match remove(&path_of(name)?) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome.map_err(Error::during("removing a network namespace's name")),
    }
}

/// Removes the names that start with `prefix`, and whose owners were killed.
pub fn unpublish_abandoned(prefix: &str) {
    for entry in fs::read_dir(FOLDER).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(prefix)
            && File::open(entry.path()).is_ok_and(|namespace| namespace.try_lock().is_ok())
        {
            let _ = remove(&entry.path());
        }
    }
}

fn path_of(name: &str) -> Result<PathBuf> {
    if matches!(name, "" | "." | "..") || name.len() > 255 || name.contains(['/', '\0']) {
        return Err(Error::invalid(NAME, name, "it must be a plain file name"));
    }
    Ok(Path::new(FOLDER).join(name))
}

fn bind(socket: impl AsFd, path: &Path) -> io::Result<File> {
    let namespace = File::from(NamespaceOf::Socket.open(socket)?);
    namespace.lock_shared()?;
    share_folder()?;
    let mount_point = File::create_new(path)?;
    let _ = mount_point.try_lock_shared();
    mount_bind(format!("/proc/self/fd/{}", namespace.as_raw_fd()), path)
        .inspect_err(|_| drop(fs::remove_file(path)))?;
    Ok(namespace)
}

/// `ip netns add` would do this later, and bury our mounts where they cannot be removed.
fn share_folder() -> io::Result<()> {
    fs::create_dir_all(FOLDER)?;
    let share = || mount_change(FOLDER, MountPropagationFlags::SHARED | MountPropagationFlags::REC);
    Ok(match share() {
        Err(Errno::INVAL) => mount_bind_recursive(FOLDER, FOLDER).and_then(|()| share()),
        outcome => outcome,
    }?)
}

fn remove(path: &Path) -> io::Result<()> {
    // If it is mounted and stays so, the next step says so.
    let _ = unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW);
    fs::remove_file(path)
}
