//! A small file for each parent's process, by which any controller can find it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use super::Clock;
use crate::Rung;
use crate::controller::Core;
use warmfork_snapshots::boot_id;

const FORMAT: &str = "warmfork-parent-1";
const MAX_LABEL_BYTES: u64 = 4096;

pub(crate) struct Labels {
    folder: PathBuf,
    clock: Clock,
}

/// Dropping it removes the file.
pub(crate) struct Label(PathBuf);

#[derive(Serialize, Deserialize)]
struct Record {
    format: String,
    rung: String,
    /// `None` for a parent of sandboxes, which have their own lifetimes.
    max_age_secs: Option<u64>,
    /// By the controllers' clock.
    started_secs: Option<u64>,
    pid: u32,
    /// These tell the process from any other that has its pid.
    boot_id: String,
    pid_namespace: PathBuf,
    start_ticks: u64,
}

impl Core {
    pub fn labels(&self) -> Labels {
        Labels { folder: self.config.data_dir.join("parents"), clock: self.config.clock.clone() }
    }
}

impl Labels {
    /// A parent runs without one if need be, as two other reapers have it.
    pub fn add(&self, rung: Rung, pid: u32, max_age: Option<Duration>) -> Option<Label> {
        let start_ticks = start_ticks(pid)?;
        let write = || -> io::Result<Label> {
            let record = Record {
                format: FORMAT.into(),
                rung: rung.to_string(),
                max_age_secs: max_age.map(|age| age.as_secs()),
                started_secs: Some(self.clock.now().as_secs()),
                pid,
                boot_id: boot_id().into(),
                pid_namespace: pid_namespace()?,
                start_ticks,
            };
            fs::create_dir_all(&self.folder)?;
            let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
            file.write_all(&serde_json::to_vec(&record)?)?;
            let path = self.folder.join(format!("{rung}-{pid}-{start_ticks}.json"));
            file.persist(&path)?;
            Ok(Label(path))
        };
        write().inspect_err(|error| tracing::warn!("a {rung} parent has no label: {error}")).ok()
    }

    /// Kills the parents that are over their age, and removes the labels of all that are gone.
    pub fn sweep(&self) -> usize {
        let paths =
            fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let is_over = |path: &PathBuf| {
            read(path).is_some_and(|record| self.end_if_due(&record) == Some(true))
        };
        paths.filter(is_over).filter(|path| fs::remove_file(path).is_ok()).count()
    }

    /// Whether it is gone, or `None` if that cannot be told from here.
    fn end_if_due(&self, record: &Record) -> Option<bool> {
        if record.boot_id != boot_id() {
            return Some(true);
        }
        if record.pid_namespace != pid_namespace().ok()? {
            return None;
        }
        // First, so that the process checked is the process killed.
        let pidfd = pidfd_open(Pid::from_raw(record.pid.try_into().ok()?)?, PidfdFlags::empty());
        if start_ticks(record.pid) != Some(record.start_ticks) {
            return Some(true);
        }
        let age = self.clock.now().as_secs().saturating_sub(record.started_secs?);
        Some(age > record.max_age_secs? && pidfd_send_signal(pidfd.ok()?, Signal::KILL).is_ok())
    }
}

impl Drop for Label {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

fn read(path: &Path) -> Option<Record> {
    let record: Record =
        serde_json::from_reader(io::BufReader::new(File::open(path).ok()?.take(MAX_LABEL_BYTES)))
            .ok()?;
    (record.format == FORMAT).then_some(record)
}

/// `None` unless it runs.
fn start_ticks(pid: u32) -> Option<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let fields = stat.rsplit_once(") ")?.1;
    fields.split(' ').nth(19).filter(|_| !fields.starts_with(['Z', 'X']))?.parse().ok()
}

fn pid_namespace() -> io::Result<PathBuf> {
    fs::read_link("/proc/self/ns/pid")
}
