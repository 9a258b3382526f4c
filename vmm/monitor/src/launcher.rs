//! Starts jails on request, reaps them, and clears away what they leave.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::PathBuf;
use std::{io, mem};

use anyhow::{Context, Result};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, pidfd_send_signal, waitpid};
use warmfork_control::Channel;
use warmfork_control::launcher::{Event, Launch, Order, Program, Setup, Walls};

use crate::cgroup::Cgroup;
use crate::jail;
use crate::shared_mount::SharedMount;

const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// In the epoll set, a jail's key is its pid, which is never this.
const REQUESTS: u64 = 0;
/// Added to a jail's key, for the end of its channel.
const ABANDONED: u64 = 1 << 32;

struct Launcher {
    directory: PathBuf,
    cgroup: Option<PathBuf>,
    executable: File,
    epoll: OwnedFd,
    jails: HashMap<Pid, Jail>,
}

struct Jail {
    pidfd: OwnedFd,
    events: Channel,
    directory: PathBuf,
    cgroup: Option<Cgroup>,
    mount: Option<SharedMount>,
}

pub fn serve(requests: &Channel) -> Result<()> {
    // Out of the terminal's reach, so that it outlives a Ctrl-C long enough to clean up.
    rustix::process::setsid()?;
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let Some((setup, _claim)) = requests.receive::<Setup>()? else { return Ok(()) };
    let mut launcher = Launcher {
        directory: setup.directory.into(),
        cgroup: setup.cgroup.map(Into::into),
        executable: File::open("/proc/self/exe")?,
        epoll: epoll::create(CreateFlags::CLOEXEC)?,
        jails: HashMap::new(),
    };
    let result = launcher.run(requests);
    launcher.clear_away();
    result
}

impl Launcher {
    fn run(&mut self, requests: &Channel) -> Result<()> {
        epoll::add(&self.epoll, requests, EventData::new_u64(REQUESTS), EventFlags::IN)?;
        let mut ready = [epoll::Event { flags: EventFlags::empty(), data: EventData::new_u64(0) }];
        let mut has_controller = true;
        while has_controller || !self.jails.is_empty() {
            retry_on_intr(|| epoll::wait(&self.epoll, &mut ready[..], None))?;
            let key = ready[0].data.u64();
            if let Some(pid) = Pid::from_raw(key as i32) {
                if key & ABANDONED == 0 {
                    self.reap(pid)
                } else {
                    self.kill(pid)
                }
                continue;
            }
            match requests.receive() {
                Ok(None) => {
                    has_controller = false;
                    epoll::delete(&self.epoll, requests)?;
                    // Whoever reads the controller's log would wait for its end.
                    rustix::stdio::dup2_stderr(rustix::stdio::stdout())?;
                }
                Ok(Some((Order::End, _))) => break,
                Ok(Some((Order::Launch(launch), files))) => self.launch(&launch, files),
                // The request's channel is closed with it, which fails that launch alone.
                Err(error) => eprintln!("warmfork-monitor: {error}"),
            }
        }
        Ok(())
    }

    fn launch(&mut self, launch: &Launch, mut files: Vec<OwnedFd>) {
        let events = Channel::from(files.remove(0));
        let directory = self.directory.join(&launch.name);
        match self.start(launch, &events, files) {
            Ok((pid, pidfd, cgroup, mount)) => {
                let started = Event::Started { pid: pid.as_raw_nonzero().get() as u32 };
                let key = |extra| EventData::new_u64(pid.as_raw_nonzero().get() as u64 + extra);
                let watched = epoll::add(&self.epoll, &pidfd, key(0), EventFlags::IN).is_ok()
                    && epoll::add(&self.epoll, &events, key(ABANDONED), EventFlags::HUP).is_ok()
                    && events.send(&started, &[pidfd.as_fd()]).is_ok();
                self.jails.insert(pid, Jail { pidfd, events, directory, cgroup, mount });
                if !watched {
                    self.reap(pid);
                }
            }
            Err(error) => {
                let _ = fs::remove_dir_all(directory);
                let _ = events.send(&Event::Failed(format!("{error:#}")), &[]);
            }
        }
    }

    fn start(
        &self,
        launch: &Launch,
        events: &Channel,
        mut files: Vec<OwnedFd>,
    ) -> Result<(Pid, OwnedFd, Option<Cgroup>, Option<SharedMount>)> {
        let create = |parent: &PathBuf| Cgroup::create(parent.join(&launch.name), launch);
        let cgroup = self.cgroup.as_ref().map(create).transpose()?;
        let cgroup_directory = cgroup.as_ref().map(Cgroup::open).transpose()?;
        let owner = (rustix::process::geteuid(), rustix::process::getegid());
        let mount = matches!(launch.program, Program::MemoryServer)
            .then(|| SharedMount::create(&self.directory.join(&launch.name), launch.walls, owner));
        let (mount, fuse) = mount.transpose()?.unzip();
        files.extend(fuse);
        let Some((pid, pidfd)) = clone_jail(launch.walls, cgroup_directory.as_ref())
            .context("starting a process in new namespaces and its cgroup")?
        else {
            let Err(error) = jail::enter(launch, &self.directory, owner, &self.executable, files);
            let _ = events.send(&Event::Failed(format!("{error:#}")), &[]);
            // SAFETY: `_exit` runs none of the launcher's clean-up, whose copy this process is.
            unsafe { libc::_exit(1) }
        };
        Ok((pid, pidfd, cgroup, mount))
    }

    fn kill(&self, pid: Pid) {
        let Some(jail) = self.jails.get(&pid) else { return };
        let _ = epoll::delete(&self.epoll, &jail.events);
        let _ = pidfd_send_signal(&jail.pidfd, Signal::KILL);
    }

    fn reap(&mut self, pid: Pid) {
        self.kill(pid);
        let Some(jail) = self.jails.remove(&pid) else { return };
        // A jail that is still starting shares our descriptors, so closing would not unwatch it.
        let _ = epoll::delete(&self.epoll, &jail.pidfd);
        let status = retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty())).ok().flatten();
        let exited = Event::Exited {
            wait_status: status.map_or(libc::SIGKILL, |(_, status)| status.as_raw()),
            hit_memory_limit: jail.cgroup.as_ref().is_some_and(Cgroup::hit_memory_limit),
            cpu_micros: jail.cgroup.as_ref().map_or(0, Cgroup::cpu_micros),
        };
        drop((jail.cgroup, jail.mount));
        let _ = fs::remove_dir_all(jail.directory);
        let _ = jail.events.send(&exited, &[]);
    }

    fn clear_away(mut self) {
        self.jails.keys().for_each(|pid| self.kill(*pid));
        for pid in self.jails.keys().copied().collect::<Vec<_>>() {
            self.reap(pid);
        }
        // The folder goes last, since it tells a successor of the cgroup.
        let _ = self.cgroup.as_ref().map(fs::remove_dir);
        let _ = fs::remove_dir_all(&self.directory);
    }
}

/// Like `fork`. The child is born in its cgroup, since moving it there would wait for RCU. It makes
/// the costly namespaces itself, side by side with other jails.
fn clone_jail(walls: Walls, cgroup: Option<&File>) -> io::Result<Option<(Pid, OwnedFd)>> {
    let namespaces = match walls {
        Walls::OwnUid => libc::CLONE_NEWPID,
        Walls::UserNamespace => libc::CLONE_NEWPID | libc::CLONE_NEWUSER,
        Walls::SeccompOnly => 0,
    };
    let mut pidfd: libc::c_int = -1;
    // SAFETY: `clone_args` is plain data, for which zeros mean "not used".
    let mut arguments: libc::clone_args = unsafe { mem::zeroed() };
    arguments.flags = (namespaces | libc::CLONE_PIDFD) as u64;
    arguments.pidfd = (&raw mut pidfd) as u64;
    arguments.exit_signal = libc::SIGCHLD as u64;
    if let Some(cgroup) = cgroup {
        arguments.flags |= CLONE_INTO_CGROUP;
        arguments.cgroup = cgroup.as_raw_fd() as u64;
    }
    // SAFETY: the launcher has one thread, so the child's copy of its memory is consistent.
    match unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments)) } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid as i32).map(|pid| {
            // SAFETY: in the parent, the kernel has stored a new descriptor in `pidfd`.
            (pid, unsafe { OwnedFd::from_raw_fd(pidfd) })
        })),
    }
}
