//! What a new jail's process does to itself before it becomes a monitor.
//!
//! Both engines get the same jail: pid, mount, network, IPC, UTS and cgroup namespaces, a root that
//! holds only their own files, a uid of their own, no capabilities and no way to gain any.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::{io, ptr};

use anyhow::{Context, Result};
use rustix::process::{Gid, Resource, Rlimit, Signal, Uid, setrlimit};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};
use warmfork_control::launcher::{
    DISK_FILE, Launch, MEMORY_FILE, Memory, Program, STATE_FILE, Walls,
};

use crate::root::Root;
use crate::{BUILTIN_ARGUMENT, servers};

/// A jail's uid is this plus its pid, so no two live jails on a host share one. The range lies
/// above those that systemd gives to users and containers.
const FIRST_UID: u32 = 0x7000_0000;
/// Firecracker sizes its descriptor table by this limit, at start.
const MAX_DESCRIPTORS: u64 = 512;
const USERFAULTFD: &str = "/dev/userfaultfd";

pub type Owner = (Uid, Gid);

/// Confines this process and runs the launch's program in it.
pub fn enter(
    launch: &Launch,
    parent_directory: &Path,
    caller: Owner,
    monitor: &File,
    files: Vec<OwnedFd>,
) -> Result<Infallible> {
    let mut files = files.into_iter();
    let mut next_file = || files.next().context("a descriptor is missing");
    dup2_stdout(next_file()?)?;
    dup2_stderr(next_file()?)?;
    let owner = match launch.walls {
        Walls::OwnUid => own_uid()?,
        Walls::UserNamespace => map_user(caller).context("entering a user namespace")?,
        Walls::SeccompOnly => caller,
    };
    let root = Root::begin(launch.walls, parent_directory, &launch.name, owner)?;

    match &launch.program {
        Program::Builtin => {
            dup2_stdin(next_file()?)?;
            confine(root, launch.walls, owner)?;
            execute(monitor, "warmfork-monitor", &[BUILTIN_ARGUMENT.into(), launch.name.clone()])
        }
        Program::Firecracker { executable, libraries, memory, arguments } => {
            dup2_stdin(File::open("/dev/null")?)?;
            let program = File::open(executable).context("opening Firecracker")?;
            root.add_work_dir()?;
            root.add_spill_dir()?;
            root.add_device("/dev/kvm".as_ref())?;
            libraries.iter().try_for_each(|library| root.add_library(library.as_ref()))?;
            if let Some(memory) = memory {
                root.add_copy(STATE_FILE, &next_file()?.into())?;
                match memory {
                    Memory::File(source) => {
                        root.add_file(MEMORY_FILE, source.as_ref())?;
                        // It maps anonymous memory over what a guest has freed, where the first
                        // page to be used again would otherwise cost 2 MiB.
                        let _ = thread::disable_transparent_huge_pages(true);
                    }
                    // Without the device, Firecracker makes the system call.
                    Memory::Paged if File::open(USERFAULTFD).is_err() => {}
                    Memory::Paged => root.add_device(USERFAULTFD.as_ref())?,
                }
            }
            let disk: Vec<OwnedFd> = files.collect();
            let fuse = (!disk.is_empty()).then(|| root.add_fuse_file(DISK_FILE)).transpose()?;
            confine(root, launch.walls, owner)?;
            if let Some(fuse) = fuse {
                servers::disk::spawn(fuse, disk, owner).context("starting the disk server")?;
                if launch.walls == Walls::UserNamespace {
                    // Until it is first asked, the file is root's, who is not mapped here, and
                    // then nobody may open it for writing.
                    fs::metadata(DISK_FILE).context("asking the disk server")?;
                }
            }
            execute(&program, "firecracker", arguments)
        }
        Program::MemoryServer => {
            confine(root, launch.walls, owner)?;
            servers::memory::run(files.collect(), caller)
        }
        Program::PageServer { regions } => {
            confine(root, launch.walls, owner)?;
            servers::pages::run(files.collect(), regions)
        }
        Program::Probe { fuse } => {
            let _mounted = fuse.then(|| root.add_fuse_file(DISK_FILE)).transpose()?;
            confine(root, launch.walls, owner)?;
            // SAFETY: `_exit` runs none of the launcher's clean-up, whose copy this process is.
            unsafe { libc::_exit(0) }
        }
    }
}

fn own_uid() -> Result<Owner> {
    // `getpid` would answer 1. The host's /proc still counts in the host's namespace.
    let pid: u32 = fs::read_link("/proc/self")?.to_string_lossy().parse()?;
    Ok((Uid::from_raw(FIRST_UID + pid), Gid::from_raw(FIRST_UID + pid)))
}

pub fn map_user(caller: Owner) -> io::Result<Owner> {
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{0} {0} 1", caller.0.as_raw()))?;
    fs::write("/proc/self/gid_map", format!("{0} {0} 1", caller.1.as_raw()))?;
    Ok(caller)
}

fn confine(root: Root, walls: Walls, (uid, gid): Owner) -> Result<()> {
    root.seal()?;
    if walls != Walls::SeccompOnly {
        let namespaces = UnshareFlags::NEWNET
            | UnshareFlags::NEWIPC
            | UnshareFlags::NEWUTS
            | UnshareFlags::NEWCGROUP;
        // SAFETY: the descriptor table is not among what is unshared.
        unsafe { thread::unshare_unsafe(namespaces) }.context("making namespaces")?;
    }
    let limit = |count| Rlimit { current: Some(count), maximum: Some(count) };
    // A core file would hold the guest's memory.
    setrlimit(Resource::Core, limit(0))?;
    setrlimit(Resource::Nofile, limit(MAX_DESCRIPTORS))?;
    thread::set_no_new_privs(true)?;
    if walls == Walls::OwnUid {
        thread::set_thread_groups(&[])
            .and_then(|()| thread::set_thread_res_gid(gid, gid, gid))
            .and_then(|()| thread::set_thread_res_uid(uid, uid, uid))
            .with_context(|| format!("becoming uid {}", uid.as_raw()))?;
    }
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    // Last, because a change of uid clears it.
    Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

fn execute(program: &File, name: &str, arguments: &[String]) -> Result<Infallible> {
    let words = [name].into_iter().chain(arguments.iter().map(String::as_str));
    let words = words.map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let argv: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
    // One arena: each further one costs every child page tables.
    let environment = [c"MALLOC_ARENA_MAX=1".as_ptr(), ptr::null()];
    // SAFETY: marking descriptors close-on-exec frees none that is still owned.
    unsafe { libc::close_range(3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC as _) };
    // SAFETY: both arrays are NULL-terminated, and point to strings that outlive the call.
    unsafe { libc::fexecve(program.as_raw_fd(), argv.as_ptr(), environment.as_ptr()) };
    Err(io::Error::last_os_error()).with_context(|| format!("running {name} in its jail"))
}
