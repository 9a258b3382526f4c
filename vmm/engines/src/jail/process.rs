//! One jailed process.

use std::fs::File;
use std::num::NonZeroU32;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::sync::watch;

use super::cgroups;
use super::stop::{Cause, Stop};
use super::transcript::Transcript;
use super::watcher::Watcher;
use crate::engine::blocking;
use crate::error::Error;

pub(super) const CONSOLE_LINES: usize = 25;
/// How long a monitor's exit may trail the broken socket that it leaves.
const EXIT_LAG: Duration = Duration::from_secs(2);

/// A running monitor. Dropping it kills the process.
#[derive(Debug)]
pub struct Jail {
    pub(super) pid: u32,
    pub(super) killer: Arc<Killer>,
    pub(super) cgroup: Option<PathBuf>,
    pub(super) memory_limit_bytes: Option<u64>,
    pub(super) console: Transcript,
    pub(crate) log: Transcript,
    pub(super) stop: watch::Receiver<Option<Stop>>,
    pub(super) watcher: Weak<Watcher>,
}

#[derive(Debug)]
pub(super) struct Killer {
    pub pidfd: OwnedFd,
    pub cause: OnceLock<Cause>,
}

impl Killer {
    pub fn kill(&self, cause: Cause) {
        let _ = self.cause.set(cause);
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
    }
}

impl Jail {
    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn kill(&self) {
        self.killer.kill(Cause::Killed);
    }

    /// Ends the VM when a process that serves it closes `lifeline`, or writes a reason to it.
    /// Our end is shut only after the kill, which a server can wait for.
    /// The guest would otherwise see I/O errors, and its code would be blamed for them.
    pub(crate) fn depend_on(&self, server: &'static str, lifeline: Arc<UnixStream>) {
        let (killer, pid) = (self.killer.clone(), self.pid);
        tokio::spawn(async move {
            let mut line = Vec::with_capacity(256);
            while line.len() < line.capacity() && !line.contains(&b'\n') {
                let read = || Ok(rustix::io::read(&*lifeline, spare_capacity(&mut line))?);
                let Ok(1..) = lifeline.async_io(Interest::READABLE, read).await else { break };
            }
            let reason = String::from_utf8_lossy(&line);
            // A server also ends with its monitor, whose own cause then stands.
            if !is_exiting(pid) {
                killer.kill(Cause::Lost(format!("the {server} stopped{}", reason.trim_end())));
            }
            // Closing it would not do, while there are copies.
            let _ = rustix::net::shutdown(&*lifeline, rustix::net::Shutdown::Both);
        });
    }

    /// Ends the VM if `server`, a jail of its own, stops first.
    pub(crate) fn depend_on_jail(&self, name: &'static str, server: &Self) {
        let (killer, ours, theirs) = (self.killer.clone(), self.stop.clone(), server.stop.clone());
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = await_stop(ours) => {}
                stop = await_stop(theirs) => {
                    let reason = stop.to_string().replace("the monitor", "it");
                    killer.kill(Cause::Lost(format!("the {name} stopped: {reason}")));
                }
            }
        });
    }

    /// Ends `server` when this jail stops, and counts that as part of its stopping.
    pub(crate) fn outlive(&mut self, server: &Self) {
        let (announce, stop) = watch::channel(None);
        let ours = std::mem::replace(&mut self.stop, stop);
        let (killer, theirs) = (server.killer.clone(), server.stop.clone());
        tokio::spawn(async move {
            let stop = await_stop(ours).await;
            killer.kill(Cause::Killed);
            await_stop(theirs).await;
            announce.send_replace(Some(stop));
        });
    }

    /// Ends a VM whose monitor has broken down without stopping.
    pub fn kill_as_lost(&self, reason: &str) {
        self.killer.kill(Cause::Lost(reason.into()));
    }

    /// Ends a VM whose guest has broken down without stopping.
    pub fn kill_as_crashed(&self) {
        self.killer.kill(Cause::GuestCrashed);
    }

    /// Waits until the process is gone, with its cgroup and its folder.
    pub fn stopped(&self) -> impl Future<Output = Stop> + Send + use<> {
        await_stop(self.stop.clone())
    }

    pub fn stop(&self) -> Option<Stop> {
        self.stop.borrow().clone()
    }

    /// Waits until the guest prints `line`, which may be never.
    pub async fn console_shows(&self, line: &str) {
        self.console.wait_for(&[line]).await;
    }

    pub fn console_tail(&self) -> String {
        self.console.last_lines(CONSOLE_LINES)
    }

    pub fn limit_memory(&mut self, bytes: u64) -> std::io::Result<()> {
        self.memory_limit_bytes = Some(bytes);
        self.scale_memory_limit(1)
    }

    /// Unlike a limit on memory, this one has nothing in the guest to fall back on.
    pub(crate) async fn limit_cpu(&self, millicores: Option<NonZeroU32>) -> Result<(), Error> {
        let limited = match self.cgroup.clone() {
            Some(cgroup) => blocking(move || cgroups::limit_cpu(&cgroup, millicores)).await,
            None if millicores.is_none() => Ok(()),
            None => Err(std::io::Error::other("the VM has no cgroup")),
        };
        limited.map_err(|cause| match is_exiting(self.pid) {
            // Its cgroup goes with it.
            true => Error::Io { action: "limiting the CPU", cause },
            false => Error::Unavailable(format!(
                "a CPU limit needs the cpu controller of cgroup v2 ({cause}). Fix: on a host that \
                 has it, run warmfork as root or as a service with `Delegate=yes`"
            )),
        })
    }

    /// A capture may hold a second copy of each private page for a moment, at the jail's cost.
    pub(crate) fn make_room_for_capture(&self, is_under_way: bool) {
        // Without a cgroup there is no limit either.
        let _ = self.scale_memory_limit(if is_under_way { 2 } else { 1 });
    }

    fn scale_memory_limit(&self, factor: u64) -> std::io::Result<()> {
        let Some(bytes) = self.memory_limit_bytes else { return Ok(()) };
        let cgroup = self.cgroup.as_ref().ok_or(std::io::ErrorKind::NotFound)?;
        std::fs::write(cgroup.join("memory.max"), (factor * bytes).to_string())
    }

    /// Opens a folder in the process's own working directory, which may be a mount of its own.
    pub(crate) fn open_folder(&self, name: &str) -> std::io::Result<File> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder =
            rustix::fs::open(format!("/proc/{}/cwd/{name}", self.pid), flags, Mode::empty())?;
        // Its pid was still its own if it has not ended since.
        let mut ended = [PollFd::new(&self.killer.pidfd, PollFlags::IN)];
        match poll(&mut ended, Some(&Timespec::default()))? {
            0 => Ok(folder.into()),
            _ => Err(std::io::ErrorKind::NotFound.into()),
        }
    }

    /// The CPU time that the VM has used, or zero where it has no cgroup.
    pub fn cpu_time(&self) -> Duration {
        if let Some(stop) = self.stop() {
            return stop.cpu_time;
        }
        let read = |cgroup: &PathBuf| std::fs::read_to_string(cgroup.join("cpu.stat")).ok();
        let text = self.cgroup.as_ref().and_then(read).unwrap_or_default();
        let micros = text.split_whitespace().nth(1).and_then(|usage| usage.parse().ok());
        Duration::from_micros(micros.unwrap_or(0))
    }

    /// Runs `work`, but names the process's end if that is what cuts it short.
    pub async fn unless_stopped<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let result = tokio::select! {
            biased;
            result = work => result,
            stop = self.stopped() => return Err(Error::Stopped(stop)),
        };
        match result {
            Err(error @ Error::Io { .. }) if !error.is_storage_full() => {
                Err(tokio::time::timeout(EXIT_LAG, self.stopped())
                    .await
                    .map_or(error, Error::Stopped))
            }
            other => other,
        }
    }

    /// Runs the rest of a VM's start, and leaves nothing behind if it fails.
    pub(crate) async fn start<T>(
        &self,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let result = self.unless_stopped(work).await;
        if result.is_err() {
            self.kill();
            self.stopped().await;
        }
        result
    }
}

impl Drop for Jail {
    fn drop(&mut self) {
        self.kill();
    }
}

async fn await_stop(mut stop: watch::Receiver<Option<Stop>>) -> Stop {
    let stop = stop.wait_for(Option::is_some).await.ok().and_then(|stop| stop.clone());
    stop.unwrap_or(Cause::Killed.into())
}

fn is_exiting(pid: u32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let flags =
        stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(6)?.parse().ok());
    flags.is_none_or(|flags: i32| flags & libc::PF_EXITING != 0)
}
