//! Takes a parent from the host's namespaces into its own, and ends it at its time.

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{env, mem, ptr};

use anyhow::{Context, Result, bail, ensure};
use rustix::io::retry_on_intr;
use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change};
use rustix::process::{Gid, Signal, Uid, WaitOptions, getegid, geteuid, waitpid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use warmfork_protocol::Channel;
use warmfork_protocol::parent::{Setup, UNPRIVILEGED_ID};

use super::{ORDERS, clone, container, enter_root, make_read_only, map_ids, orders};
use crate::boot::{link_descriptors, mount_at};

/// In the parent's own mount namespace, where the image and the runtime's bundle are put.
pub const STAGE: &str = "/tmp";
pub const IMAGE: &str = "rootfs";
const DEVICES: [&str; 6] = ["full", "null", "random", "tty", "urandom", "zero"];
const NAMESPACES: libc::c_int = libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;

pub fn launch() -> Result<Infallible> {
    // SAFETY: nothing in this process owns a descriptor above the standard three.
    unsafe { libc::close_range(3, u32::MAX, 0) };
    // SAFETY: the call above left that number free.
    unsafe { libc::dup2(0, ORDERS) };
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    // It would bear the number of the descriptor that it was run from.
    rustix::thread::set_name(c"warmfork-agent")?;
    // Out of the terminal's reach, both ways.
    rustix::process::setsid()?;
    let orders = Channel::from(orders().try_clone_to_owned()?);
    let Some((setup, _)) = orders.receive::<Setup>()? else { bail!("the host is gone") };
    drop(orders);
    setup.expires_at.map(die_at).transpose().context("setting the parent's timer")?;
    // Both are opened now, as the parent's user may have no way to them.
    let runtime = setup.runtime.map(File::open).transpose().context("opening the runtime")?;
    env::set_current_dir(setup.tree.as_deref().unwrap_or("/".as_ref()))
        .context("opening the image")?;

    let (uid, gid) = match geteuid().is_root() {
        true => set_thread_groups(&[]).map(|()| (UNPRIVILEGED_ID, UNPRIVILEGED_ID))?,
        false => (geteuid().as_raw(), getegid().as_raw()),
    };
    let (mut lifeline, far_end) = UnixStream::pair()?;
    let Some((pid, _)) = clone(NAMESPACES).context("making a user namespace")? else {
        drop(lifeline);
        become_root(far_end)?;
        stage_image(setup.tree.is_some())?;
        return runtime.map_or_else(enter_image, container::start);
    };
    map_ids(&pid.to_string(), (0, 0), (uid, gid)).context("mapping the user into its namespace")?;
    lifeline.write_all(b"\0")?;
    // SAFETY: nothing in this process uses it again. Held open, it would hide the forker's end.
    unsafe { libc::close(ORDERS) };
    retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()))?;
    std::process::exit(0)
}

/// The kernel's own timer, which fires even if the process is stopped or stuck.
fn die_at(deadline: Duration) -> io::Result<()> {
    // SAFETY: all three are plain data, for which zeros are valid.
    let (mut event, mut timer, mut when): (libc::sigevent, libc::timer_t, libc::itimerspec) =
        unsafe { mem::zeroed() };
    (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGKILL);
    // Zero would disarm it.
    when.it_value.tv_nsec = deadline.subsec_nanos().max(1).into();
    when.it_value.tv_sec = deadline.as_secs() as _;
    // SAFETY: both pointers are to locals that outlive the call.
    if unsafe { libc::timer_create(libc::CLOCK_BOOTTIME, &mut event, &mut timer) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the timer was just made, and `when` outlives the call.
    match unsafe { libc::timer_settime(timer, libc::TIMER_ABSTIME, &when, ptr::null_mut()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn become_root(mut lifeline: UnixStream) -> Result<()> {
    lifeline.read_exact(&mut [0]).context("the launcher is gone")?;
    set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)
        .and_then(|()| set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT))
        .context("becoming root in a user namespace")?;
    // A change of uid clears both.
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable)?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    lifeline.set_nonblocking(true)?;
    ensure!(lifeline.read(&mut [0]).is_err(), "the launcher is gone");
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    Ok(())
}

/// Mounts the working directory, or an empty image, as [`IMAGE`] in [`STAGE`], and goes there.
fn stage_image(has_tree: bool) -> Result<()> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .context("mounting in a user namespace")?;
    mount_at(STAGE, "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    let image = format!("{STAGE}/{IMAGE}");
    for folder in ["dev", "etc", "proc", "tmp"] {
        fs::create_dir_all(format!("{image}/{folder}"))?;
    }
    mount_bind(if has_tree { "." } else { &image }, &image).context("mounting the image")?;
    env::set_current_dir(STAGE)?;
    make_read_only(&std::ffi::CString::new(IMAGE)?, 0)
}

fn enter_image() -> Result<Infallible> {
    env::set_current_dir(IMAGE)?;
    mount_at("proc", "proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, c"")?;
    mount_at("dev", "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    for name in DEVICES {
        File::create(format!("dev/{name}"))?;
        mount_bind(format!("/dev/{name}"), format!("dev/{name}"))
            .with_context(|| format!("mounting /dev/{name}"))?;
    }
    enter_root()?;
    link_descriptors()?;
    symlink("pts/ptmx", "/dev/ptmx")?;
    rustix::system::sethostname(b"parent")?;
    super::serve()
}
