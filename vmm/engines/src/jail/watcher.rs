//! Watching a jailed process until it stops, whether this controller started it or an earlier one.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use warmfork_control::launcher::Event;

use super::process::{CONSOLE_LINES, Killer};
use super::stop::{Cause, Exit, Stop, Verdict, explain};
use super::transcript::{Recorder, Transcript};
use super::{AsyncChannel, Jail};
use crate::error::{During, Error};
use crate::{Parcel, Place};

/// What Linux prints when it stops for good on a machine that it cannot switch off.
const HALT_LINES: &[&str] = &["reboot: System halted", "reboot: Power down", "reboot: Power off"];

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct KeptJail {
    /// It is only shown and read by. Signals go by the pidfd.
    pub pid: u32,
    pidfd: Place,
    events: Place,
    console: Place,
    log: Place,
    cgroup: Option<OsString>,
    memory_limit_bytes: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Watcher {
    events: AsyncChannel,
    recorders: [Recorder; 2],
    killer: Arc<Killer>,
    console: Transcript,
    log: Transcript,
    judge: fn(&Exit) -> Verdict,
}

impl KeptJail {
    pub fn adopt(self, files: &Parcel, judge: fn(&Exit) -> Verdict) -> io::Result<Jail> {
        let events = AsyncChannel::new(files.copy(self.events)?)?;
        let pipes = [files.copy(self.console)?, files.copy(self.log)?];
        let watcher = Watcher::new(files.copy(self.pidfd)?, events, pipes, judge)?;
        Ok(watcher.start(self.pid, self.cgroup.map(Into::into), self.memory_limit_bytes, None))
    }
}

impl Jail {
    /// Waits for the launcher to start the process, and then watches it.
    pub(super) async fn await_start(
        events: AsyncChannel,
        pipes: [OwnedFd; 2],
        cgroup: Option<PathBuf>,
        memory_limit_bytes: Option<u64>,
        judge: fn(&Exit) -> Verdict,
    ) -> Result<Self, Error> {
        // A jail that fails at once may be heard before the launcher is.
        let mut failure = None;
        let (pid, pidfd) = loop {
            match events.receive().await.during("hearing from the launcher")? {
                Some((Event::Started { pid }, mut files)) if !files.is_empty() => {
                    break (pid, files.remove(0));
                }
                Some((Event::Failed(reason), _)) => failure = Some(reason),
                _ => return Err(Error::Jail(failure.unwrap_or("the launcher is gone".into()))),
            }
        };
        let watcher = Watcher::new(pidfd, events, pipes, judge).during("watching the console")?;
        Ok(watcher.start(pid, cgroup, memory_limit_bytes, failure))
    }

    /// Fails once it has stopped.
    pub(crate) fn keep(&self, files: &mut Parcel) -> io::Result<KeptJail> {
        let watcher = self.watcher.upgrade().ok_or(io::ErrorKind::NotFound)?;
        Ok(KeptJail {
            pid: self.pid,
            pidfd: files.add(&self.killer.pidfd)?,
            events: files.add(&watcher.events)?,
            console: files.add(watcher.recorders[0].pipe())?,
            log: files.add(watcher.recorders[1].pipe())?,
            cgroup: self.cgroup.clone().map(Into::into),
            memory_limit_bytes: self.memory_limit_bytes,
        })
    }
}

impl Watcher {
    fn new(
        pidfd: OwnedFd,
        events: AsyncChannel,
        [console, log]: [OwnedFd; 2],
        judge: fn(&Exit) -> Verdict,
    ) -> io::Result<Self> {
        let (console_recorder, console) = Recorder::new(console)?;
        let (log_recorder, log) = Recorder::new(log)?;
        let killer = Arc::new(Killer { pidfd, cause: OnceLock::new() });
        Ok(Self {
            events,
            recorders: [console_recorder, log_recorder],
            killer,
            console,
            log,
            judge,
        })
    }

    fn start(
        self,
        pid: u32,
        cgroup: Option<PathBuf>,
        memory_limit_bytes: Option<u64>,
        failure: Option<String>,
    ) -> Jail {
        let (killer, console, log) = (self.killer.clone(), self.console.clone(), self.log.clone());
        let ((announce, stop), this) = (watch::channel(None), Arc::new(self));
        let watcher = Arc::downgrade(&this);
        tokio::spawn(async move {
            let stop = this.watch(failure).await;
            drop(this);
            announce.send_replace(Some(stop));
        });
        Jail { pid, killer, cgroup, memory_limit_bytes, console, log, stop, watcher }
    }

    async fn watch(&self, mut failure: Option<String>) -> Stop {
        let end_on_halt = async {
            self.console.wait_for(HALT_LINES).await;
            self.killer.kill(Cause::GuestShutDown);
            std::future::pending().await
        };
        let exited = async {
            loop {
                match self.events.receive().await {
                    Ok(Some((Event::Failed(reason), _))) => failure = Some(reason),
                    Ok(Some((event, _))) => return Some(event),
                    Ok(None) | Err(_) => return None,
                }
            }
        };
        let event = tokio::select! {
            event = exited => event,
            never = self.recorders[0].record() => match never {},
            never = self.recorders[1].record() => match never {},
            never = end_on_halt => never,
        };
        let (cause, cpu_micros) = match event {
            Some(Event::Exited { wait_status, hit_memory_limit, cpu_micros }) => {
                self.recorders.iter().for_each(Recorder::finish);
                let cause = match (failure, self.killer.cause.get()) {
                    _ if hit_memory_limit => Cause::OutOfMemory,
                    (Some(reason), _) => Cause::Lost(Error::Jail(reason).to_string()),
                    (None, Some(cause)) => cause.clone(),
                    (None, None) => explain(
                        ExitStatus::from_raw(wait_status),
                        self.judge,
                        &self.console,
                        &self.log,
                    ),
                };
                (cause, cpu_micros)
            }
            _ => {
                self.killer.kill(Cause::Killed);
                (Cause::Lost("the launcher is gone, and its monitors with it".into()), 0)
            }
        };
        let console = self.console.last_lines(CONSOLE_LINES);
        Stop { cause, console, cpu_time: Duration::from_micros(cpu_micros) }
    }
}
