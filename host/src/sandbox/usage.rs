//! What a sandbox takes of the host. The host's kernel is asked, and never the guest.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Sandbox;
use crate::{Error, blocking};

/// The unit of the times in `/proc`.
const TICK: Duration = Duration::from_millis(10);

/// What a running sandbox takes of the host.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Usage {
    /// Since its fork, or its last resume or rollback. A microVM's monitor is included.
    pub cpu_time: Duration,
    /// Beside the files that it shares. Pages that only some processes share count in part.
    pub memory_bytes: u64,
    /// The rest of what it has in memory, which others have too or could.
    pub shared_bytes: u64,
}

impl Sandbox {
    /// Fails unless it is running. It neither wakes the sandbox nor keeps it from being idle.
    pub async fn usage(&self) -> Result<Usage, Error> {
        let enclosure = self.live()?.guest.enclosure.clone();
        let own = enclosure.pid().map(|pid| PathBuf::from(format!("/proc/{pid}")));
        let usage = blocking(move || {
            let processes: Vec<_> = match enclosure.vm() {
                Some(_) => own.into_iter().collect(),
                None => own.iter().flat_map(|agent| processes_beside(agent)).collect(),
            };
            let memory: Vec<_> = processes.iter().filter_map(|it| memory_bytes(it)).collect();
            Usage {
                cpu_time: processes.iter().filter_map(|it| cpu_time(it)).sum(),
                memory_bytes: memory.iter().map(|(own, _)| own).sum(),
                shared_bytes: memory.iter().map(|(own, all)| all.saturating_sub(*own)).sum(),
            }
        });
        let usage = usage.await;
        // Had it ended meanwhile, its pid could have been another's.
        self.live().map(|_| usage)
    }
}

/// Those of the agent's pid namespace, itself included.
fn processes_beside(agent: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(agent.join("root/proc")).into_iter().flatten().flatten();
    let is_process =
        |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit();
    entries.filter(is_process).map(|entry| entry.path())
}

/// With that of the children that it has waited for.
fn cpu_time(process: &Path) -> Option<Duration> {
    let stat = fs::read(process.join("stat")).ok()?;
    // Its name, which it chooses, ends at the last bracket.
    let fields = str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let times = fields.split_whitespace().skip(11).take(4);
    times.map(|ticks| Some(TICK * ticks.parse().ok()?)).sum()
}

/// Its own, and all that it has in memory.
fn memory_bytes(process: &Path) -> Option<(u64, u64)> {
    let read = |file: &str, names: [&str; 2]| {
        let text = String::from_utf8_lossy(&fs::read(process.join(file)).ok()?).into_owned();
        let [own, all] = names.map(|name| {
            let line = text.lines().find_map(|line| line.strip_prefix(name))?;
            line.split_whitespace().next()?.parse::<u64>().ok().map(|kib| kib << 10)
        });
        own.zip(all)
    };
    // A plain user may not read the first, for a process that cannot be traced.
    read("smaps_rollup", ["Pss_Anon:", "Rss:"]).or_else(|| read("status", ["RssAnon:", "VmRSS:"]))
}
