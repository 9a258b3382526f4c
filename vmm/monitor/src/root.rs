//! The files that a jail sees.
//!
//! With namespaces they are mounts in an otherwise empty, read-only root. Without, they are links
//! in the jail's folder. Either way a program finds them by the same relative names.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{CWD, FileType, Mode, chown, mknodat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_bind, mount_change,
    mount_remount, unmount,
};
use rustix::process::{chdir, pivot_root};
use rustix::thread::UnshareFlags;
use warmfork_control::launcher::{DISK_FILE, MAX_STATE_BYTES, SPILL_DIR, WORK_DIR, Walls};
use warmfork_layers::sparse;

use crate::jail::Owner;

/// A diff is indexed by its holes, which a huge page would fill.
const TMPFS_OPTIONS: &CStr = c"mode=755,size=0,huge=never";

/// A root under construction, which is the working directory.
pub struct Root {
    walls: Walls,
    owner: Owner,
    /// The folder of all jails, by a path that the new root does not cover.
    jails: PathBuf,
    work_dir: PathBuf,
    _parent: File,
}

impl Root {
    pub fn begin(walls: Walls, parent_path: &Path, name: &str, owner: Owner) -> Result<Self> {
        rustix::process::umask(Mode::from_raw_mode(0o022));
        if walls != Walls::SeccompOnly {
            // SAFETY: the descriptor table is not among what is unshared.
            unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
                .context("making a mount namespace")?;
            mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
                .context("making mounts private")?;
        }
        let parent = File::open(parent_path)?;
        let jails: PathBuf = match walls {
            Walls::SeccompOnly => parent_path.into(),
            _ => format!("/proc/self/fd/{}", parent.as_raw_fd()).into(),
        };
        if walls != Walls::SeccompOnly {
            mount("jail", parent_path, "tmpfs", MountFlags::NOSUID, TMPFS_OPTIONS)
                // A kernel without huge pages knows no such option.
                .or_else(|_| {
                    mount("jail", parent_path, "tmpfs", MountFlags::NOSUID, c"mode=755,size=0")
                })
                .context("mounting the jail's root")?;
        }
        chdir(parent_path)?;
        Ok(Self { walls, owner, work_dir: jails.join(name), jails, _parent: parent })
    }

    /// Shows the jail's folder at [`WORK_DIR`]. Call this before adding anything else.
    pub fn add_work_dir(&self) -> Result<()> {
        if self.walls == Walls::SeccompOnly {
            chdir(&self.work_dir)?;
            return Ok(symlink(".", WORK_DIR)?);
        }
        chown(&self.work_dir, Some(self.owner.0), Some(self.owner.1))
            .context("giving the jail its folder")?;
        fs::create_dir(WORK_DIR)?;
        mount_bind(&self.work_dir, WORK_DIR).context("mounting the jail's folder")?;
        // Where no disk is served, a plain copy of it waits in the folder.
        if Path::new(WORK_DIR).join(DISK_FILE).exists() {
            symlink(format!("{WORK_DIR}/{DISK_FILE}"), DISK_FILE)?;
        }
        Ok(())
    }

    /// What is written there counts against the jail's memory limit.
    pub fn add_spill_dir(&self) -> Result<()> {
        fs::create_dir(SPILL_DIR)?;
        if self.walls != Walls::SeccompOnly {
            chown(SPILL_DIR, Some(self.owner.0), Some(self.owner.1))?;
            // A mount of its own stays writable when the root no longer is.
            mount_bind(SPILL_DIR, SPILL_DIR).context("mounting the jail's spill folder")?;
        }
        Ok(())
    }

    pub fn add_device(&self, path: &Path) -> Result<()> {
        if self.walls != Walls::OwnUid {
            // The caller's own groups let it in.
            return self.add_at_own_path(path, Self::bind);
        }
        let (device, node) = (fs::metadata(path)?.rdev(), path.strip_prefix("/")?);
        fs::create_dir_all("dev")?;
        mknodat(CWD, node, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, device)
            .and_then(|()| chown(node, Some(self.owner.0), Some(self.owner.1)))
            .with_context(|| format!("making the jail's {}", path.display()))
    }

    pub fn add_library(&self, path: &Path) -> Result<()> {
        self.add_at_own_path(path, Self::bind_read_only)
    }

    /// A relative `source` starts from the folder of all jails.
    pub fn add_file(&self, name: &str, source: &Path) -> Result<()> {
        match self.walls {
            Walls::SeccompOnly => Ok(symlink(self.jails.join(source), name)?),
            _ => Self::bind_read_only(&self.jails.join(source), name.as_ref()),
        }
    }

    /// For a small file whose path may change.
    pub fn add_copy(&self, name: &str, source: &File) -> Result<()> {
        Ok(fs::write(name, sparse::read_whole(source, MAX_STATE_BYTES)?)?)
    }

    pub fn add_fuse_file(&self, name: &str) -> Result<OwnedFd> {
        ensure!(self.walls != Walls::SeccompOnly, "mounting FUSE needs a mount namespace");
        mount_fuse_file(name.as_ref(), self.owner, "")
    }

    /// Makes this the root, and lets go of the host's.
    pub fn seal(self) -> Result<()> {
        if self.walls == Walls::SeccompOnly {
            return Ok(());
        }
        pivot_root(".", ".")
            .and_then(|()| unmount(".", UnmountFlags::DETACH))
            .and_then(|()| chdir("/"))
            .and_then(|()| {
                mount_remount("/", MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID, "")
            })
            .context("entering the jail's root")
    }

    fn add_at_own_path(&self, path: &Path, bind: fn(&Path, &Path) -> Result<()>) -> Result<()> {
        if self.walls == Walls::SeccompOnly {
            return Ok(());
        }
        let target = path.strip_prefix("/")?;
        target.parent().map(fs::create_dir_all).transpose()?;
        bind(path, target)
    }

    fn bind(source: &Path, target: &Path) -> Result<()> {
        File::create(target)?;
        mount_bind(source, target).with_context(|| format!("mounting {}", source.display()))
    }

    fn bind_read_only(source: &Path, target: &Path) -> Result<()> {
        Self::bind(source, target)?;
        let target = CString::new(target.as_os_str().as_encoded_bytes())?;
        // A remount would have to repeat the flags that a user namespace locks.
        let attributes = libc::mount_attr {
            attr_set: libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID,
            attr_clr: 0,
            propagation: 0,
            userns_fd: 0,
        };
        // SAFETY: the path and the attributes outlive the call, which only reads them.
        let result = unsafe {
            let size = size_of_val(&attributes);
            libc::syscall(
                libc::SYS_mount_setattr,
                libc::AT_FDCWD,
                target.as_ptr(),
                0,
                &attributes,
                size,
            )
        };
        ensure!(result == 0, "making {target:?} read-only: {}", std::io::Error::last_os_error());
        Ok(())
    }
}

/// Mounts a FUSE filesystem that is one file, and returns its connection.
pub fn mount_fuse_file(path: &Path, (uid, gid): Owner, more_options: &str) -> Result<OwnedFd> {
    let fuse = File::options().read(true).write(true).open("/dev/fuse");
    let fuse = fuse.context("opening /dev/fuse")?;
    let (descriptor, uid, gid) = (fuse.as_raw_fd(), uid.as_raw(), gid.as_raw());
    let options =
        format!("fd={descriptor},rootmode=100000,user_id={uid},group_id={gid}{more_options}");
    File::create(path)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOATIME;
    mount("warmfork", path, "fuse", flags, CString::new(options)?.as_c_str())
        .context("mounting FUSE")?;
    Ok(fuse.into())
}
