//! How a controller asks its launcher for a jailed process.
//!
//! The launcher is a small, single-threaded process, so it can `clone` cheaply and safely. It is
//! the parent of every jail, and removes each one's cgroup and folder. Its first message is a
//! [`Setup`]; each later one is an [`Order`]. It kills a jail whose channel of [`Event`]s nobody
//! holds, and once its own channel has closed, it ends with its last jail.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::servers::Region;

/// The argument that makes the monitor program a launcher. Its channel is its standard input.
pub const LAUNCHER_ARGUMENT: &str = "launcher";
/// Inside a jail, the name of the one folder that the process may write to.
pub const WORK_DIR: &str = "run";
/// Inside a jail, the name of the disk that is served to Firecracker.
pub const DISK_FILE: &str = "disk";
/// Inside Firecracker's jail, the name of the state that it restores.
pub const STATE_FILE: &str = "state";
/// The most that either engine's record of vCPUs and devices may hold.
pub const MAX_STATE_BYTES: u64 = 16 << 20;
/// The name of the memory that Firecracker restores: inside its jail, and in a server's folder.
pub const MEMORY_FILE: &str = "memory";
/// Inside Firecracker's jail, the name of the folder that it saves to. It syncs what it saves
/// while its guest stands still, so this is in memory wherever a jail can mount that.
pub const SPILL_DIR: &str = "spill";

/// Descriptor: the lock that shows `directory` to be in use.
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    /// Holds each jail's folder. Removed at the end.
    pub directory: OsString,
    /// Holds each jail's cgroup. Removed at the end.
    pub cgroup: Option<OsString>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Launch(Launch),
    /// Kills every jail, clears up and exits.
    End,
}

/// Descriptors: a channel for [`Event`]s, standard output, standard error, then the program's own.
#[derive(Debug, Serialize, Deserialize)]
pub struct Launch {
    /// Names the jail's cgroup and its folder, which the controller makes if the program needs one.
    pub name: String,
    pub program: Program,
    pub walls: Walls,
    pub memory_limit_bytes: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Walls {
    /// Namespaces, and a uid that no other process has. Needs root.
    OwnUid,
    /// Namespaces inside a user namespace, under the caller's uid.
    UserNamespace,
    /// For a plain user on a host that denies user namespaces: seccomp is all there is.
    SeccompOnly,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Program {
    /// The built-in monitor, in an empty root. Descriptor: its control channel.
    Builtin,
    /// Firecracker. Descriptors: the state, if it has `memory`; and then, to serve a disk at
    /// [`DISK_FILE`], a socket that its server holds open for as long as it works, the server's
    /// control channel, and the disk.
    Firecracker {
        executable: OsString,
        /// Shown at their own paths, for a build that is not static.
        libraries: Vec<OsString>,
        /// `None` for a boot.
        memory: Option<Memory>,
        arguments: Vec<String>,
    },
    /// Shows a stack as [`MEMORY_FILE`] in its folder, to later jails, which then share its pages.
    /// Descriptors: the stack.
    MemoryServer,
    /// Supplies the pages of one guest from a stack, those of its working set first. Descriptors:
    /// its control channel, the userfaultfd, the stack, and the working set if there is one.
    PageServer { regions: Vec<Region> },
    /// Builds a jail and exits with status 0, to learn what this host allows.
    Probe { fuse: bool },
}

/// Where a restored Firecracker gets its guest's memory.
#[derive(Debug, Serialize, Deserialize)]
pub enum Memory {
    /// Shown read-only at [`MEMORY_FILE`]. A relative path starts from [`Setup::directory`].
    File(OsString),
    /// Through userfaultfd.
    Paged,
}

/// A later release may be the one to read these.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// Descriptor: a pidfd.
    Started { pid: u32 },
    /// The jail could not be built. If it was started, `Exited` follows.
    Failed(String),
    /// The process is reaped, and its cgroup and folder are gone.
    Exited { wait_status: i32, hit_memory_limit: bool, cpu_micros: u64 },
}
