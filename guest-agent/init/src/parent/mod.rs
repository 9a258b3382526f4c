//! A warm parent on the host's own kernel, for the `forkserver` and `container` rungs.
//!
//! ```text
//! launcher ──▶ [crun] ──▶ forker (PID 1) ──▶ agent (PID 1 of a sandbox)
//!                            └──▶ zygote ──▶ runner (PID 2 of that sandbox)
//! ```
//!
//! All but the launcher are in namespaces whose root is the image. Each sandbox has further ones.

mod child;
mod container;
mod launcher;
mod seccomp;
mod zygote;

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::{fs, io, ptr};

use anyhow::{Context, Result, bail};
pub use child::drop_capabilities;
pub use launcher::launch;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::mount::MountFlags;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit};
use warmfork_protocol::parent::Order;
use warmfork_protocol::{Channel, Setting, Status};

use self::seccomp::Filters;
use self::zygote::Zygote;
use crate::boot::{AGENT_DIR, mount_at};
use crate::environment::Environment;
use crate::user::User;

/// Starts the forker, in a root that an OCI runtime has made.
pub const SERVE_ARGUMENT: &str = "serve";

/// Where the launcher leaves the host's channel: runc would put a pipe in place of standard input.
const ORDERS: RawFd = 3;

struct Forker {
    orders: Channel,
    filters: Filters,
    zygote: Option<Zygote>,
    preload: Vec<String>,
    status: Status,
    environment: Environment,
    /// The uid and the gid of each sandbox's one user.
    ids: (u32, u32),
    is_for_build: bool,
}

/// Takes orders until their channel ends.
pub fn serve() -> Result<Infallible> {
    if std::process::id() != 1 {
        bail!("a parent runs only as PID 1");
    }
    let orders = Channel::from(orders().try_clone_to_owned()?);
    // SAFETY: only its copy is used from here on, which no program that we start inherits.
    unsafe { libc::close(ORDERS) };
    // A runner's `/proc/self/exe` leads to this mount, whatever a runtime has made of it.
    make_read_only(c"/", 0)?;
    for folder in [AGENT_DIR, "/dev/pts", "/dev/shm"] {
        fs::create_dir_all(folder)?;
    }
    mount_at("/tmp", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"size=64m")?;
    // A core file would go to the host's handler.
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    // The host watches sandboxes by their pidfds, so the kernel may reap them.
    set_child_signal(libc::SIG_IGN);
    let filters = Filters::compile()?;
    seccompiler::apply_filter(&filters.parent).context("installing the seccomp filter")?;
    let environment = Environment { sandbox_id: "parent".into(), ..Environment::default() };
    let (zygote, preload, status, ids, is_for_build) = Default::default();
    Forker { orders, filters, zygote, preload, status, environment, ids, is_for_build }.run()
}

impl Forker {
    fn run(mut self) -> Result<Infallible> {
        loop {
            let mut watched = vec![PollFd::new(&self.orders, PollFlags::IN)];
            watched
                .extend(self.zygote.iter().map(|zygote| PollFd::new(zygote, PollFlags::empty())));
            retry_on_intr(|| poll(&mut watched, None))?;
            if watched[1..].iter().any(|zygote| !zygote.revents().is_empty()) {
                bail!("the warm interpreter has stopped");
            }
            let Some((order, mut files)) = self.orders.receive()? else { std::process::exit(0) };
            let file = files.pop().context("a descriptor is missing");
            let outcome = match order {
                Order::Configure { setting, is_for_build } => {
                    self.is_for_build = is_for_build;
                    self.configure(setting).map(|()| None)
                }
                Order::Warm { preload } => self.warm(preload).map(|()| None),
                Order::Fork { memory_bytes } => {
                    file.and_then(|host| child::spawn(&self, host, memory_bytes)).map(Some)
                }
                Order::Layer => match file.and_then(|orders| self.layer(orders)) {
                    Ok(true) => continue,
                    layered => layered.map(|_| None),
                },
            };
            let pidfd: Vec<_> = outcome.iter().flatten().map(AsFd::as_fd).collect();
            let answer =
                outcome.as_ref().map(|_| &self.status).map_err(|error| format!("{error:#}"));
            self.orders.send(&answer, &pidfd)?;
        }
    }

    fn configure(&mut self, setting: Setting) -> Result<()> {
        let user = setting.user.as_deref().map(User::find).transpose()?;
        self.ids = user.map_or((0, 0), |user| (user.uid, user.gid));
        self.environment.setting = setting;
        Ok(())
    }

    fn warm(&mut self, preload: Vec<String>) -> Result<()> {
        if self.zygote.is_none() {
            let surroundings = self.environment.surroundings(&Setting::default())?;
            match Zygote::spawn(&self.filters.sandbox, &surroundings) {
                Err(error) if error.kind() == io::ErrorKind::NotFound && preload.is_empty() => {}
                spawned => self.zygote = Some(spawned.context("cannot start Python")?),
            }
        }
        if let Some(zygote) = &self.zygote {
            self.status = zygote.warm(&preload)?;
        }
        self.preload.extend(preload);
        Ok(())
    }

    /// Returns whether this process is the copy.
    fn layer(&mut self, orders: OwnedFd) -> Result<bool> {
        let zygote = self.zygote.as_ref().context("the image has no Python")?.layer()?;
        let is_copy = clone(0)?.is_none();
        if is_copy {
            (self.orders, self.zygote) = (orders.into(), Some(zygote));
        }
        Ok(is_copy)
    }
}

fn orders() -> BorrowedFd<'static> {
    // SAFETY: it is open from the launcher's start, and each process closes it after its last call.
    unsafe { BorrowedFd::borrow_raw(ORDERS) }
}

/// Like `fork`, into new namespaces. The parent gets the child's pid and pidfd.
fn clone(namespaces: libc::c_int) -> io::Result<Option<(Pid, OwnedFd)>> {
    let mut pidfd: libc::c_int = -1;
    let flags = (namespaces | libc::CLONE_PIDFD | libc::SIGCHLD) as libc::c_long;
    let none = ptr::null::<u8>();
    // SAFETY: the process has one thread, so the child's copy of its memory is consistent. The
    // kernel writes one integer to `pidfd`.
    match unsafe { libc::syscall(libc::SYS_clone, flags, none, &raw mut pidfd, none, none) } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid as i32).map(|pid| {
            // SAFETY: in the parent, the kernel has stored a new descriptor in `pidfd`.
            (pid, unsafe { OwnedFd::from_raw_fd(pidfd) })
        })),
    }
}

fn set_child_signal(disposition: libc::sighandler_t) {
    // SAFETY: neither disposition that is passed installs any code.
    unsafe { libc::signal(libc::SIGCHLD, disposition) };
}

/// Makes one uid and one gid in the user namespace of `process` stand for those `outside` it.
fn map_ids(process: &str, inside: (u32, u32), outside: (u32, u32)) -> io::Result<()> {
    fs::write(format!("/proc/{process}/setgroups"), "deny")?;
    fs::write(format!("/proc/{process}/uid_map"), format!("{} {} 1", inside.0, outside.0))?;
    fs::write(format!("/proc/{process}/gid_map"), format!("{} {} 1", inside.1, outside.1))
}

/// Makes the working directory the root, and lets go of the old one.
fn enter_root() -> Result<()> {
    rustix::process::pivot_root(".", ".")
        .and_then(|()| rustix::mount::unmount(".", rustix::mount::UnmountFlags::DETACH))
        .and_then(|()| rustix::process::chdir("/"))
        .context("entering the new root")
}

/// Unlike a remount, this need not repeat the flags that a user namespace locks.
fn make_read_only(target: &std::ffi::CStr, flags: libc::c_int) -> Result<()> {
    let attr_set = libc::MOUNT_ATTR_RDONLY | libc::MOUNT_ATTR_NOSUID;
    let change = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (path, size) = (target.as_ptr(), size_of_val(&change));
    // SAFETY: the path and the change outlive the call, which only reads them.
    match unsafe {
        libc::syscall(libc::SYS_mount_setattr, libc::AT_FDCWD, path, flags, &change, size)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()).context(format!("making {target:?} read-only")),
    }
}
