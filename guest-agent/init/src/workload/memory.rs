//! A bound on the memory of all a sandbox's processes together, which no rlimit can give.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::Pid;

const SHORTEST_WAIT: Duration = Duration::from_millis(20);
/// For a sandbox with no call in flight, whose memory does not change.
const LONGEST_WAIT: Duration = Duration::from_millis(640);

pub struct Watchdog {
    /// `None` until there has been user code.
    pub due: Option<Instant>,
    limit: u64,
    wait: Duration,
    last_total: u64,
}

impl Watchdog {
    pub fn new(limit: u64) -> Self {
        Self { due: None, limit, wait: SHORTEST_WAIT, last_total: 0 }
    }

    /// The largest processes, as many as must go for the rest to fit.
    pub fn victims(&mut self, now: Instant, is_busy: bool) -> Vec<Pid> {
        if is_busy {
            self.wait = SHORTEST_WAIT;
            self.due = Some(self.due.into_iter().fold(now + SHORTEST_WAIT, Instant::min));
        }
        if self.due.is_none_or(|due| now < due) {
            return Vec::new();
        }
        let mut usage: Vec<_> = processes().into_iter().map(Usage::resident).collect();
        let mut total = usage.iter().map(|usage| usage.bytes).sum();
        let is_steady = std::mem::replace(&mut self.last_total, total) == total;
        self.wait = if is_steady { LONGEST_WAIT.min(2 * self.wait) } else { SHORTEST_WAIT };
        if total > self.limit {
            usage.iter_mut().for_each(Usage::refine);
            total = usage.iter().map(|usage| usage.bytes).sum();
        }
        self.due = Some(Instant::now() + self.wait);
        // What the agent holds, it holds for the code, so it counts. But it is never the victim.
        usage.retain(|usage| usage.pid != Pid::INIT);
        usage.sort_by_key(|usage| usage.bytes);
        let mut victims = Vec::new();
        while let Some(largest) = usage.pop().filter(|_| total > self.limit) {
            total -= largest.bytes;
            victims.push(largest.pid);
        }
        victims
    }
}

struct Usage {
    pid: Pid,
    /// Where `/proc` describes its memory.
    folder: String,
    bytes: u64,
}

impl Usage {
    /// Quick, and never too low.
    fn resident(pid: Pid) -> Self {
        let of = |folder: String| {
            let statm = fs::read_to_string(format!("{folder}/statm")).ok()?;
            let pages: u64 = statm.split(' ').nth(1)?.parse().ok().filter(|pages| *pages > 0)?;
            // SAFETY: `sysconf` takes no pointers.
            let bytes = pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
            Some(Self { pid, folder, bytes })
        };
        // A process whose first thread has ended shows nothing, though the others run on.
        let of_a_thread = || {
            let mut threads = fs::read_dir(format!("/proc/{pid}/task")).ok()?.flatten();
            threads.find_map(|thread| of(thread.path().display().to_string()))
        };
        let nothing = Self { pid, folder: String::new(), bytes: 0 };
        of(format!("/proc/{pid}")).or_else(of_a_thread).unwrap_or(nothing)
    }

    /// Leaves out the image's files, and shares each forked page among those who have it.
    fn refine(&mut self) {
        let rollup =
            fs::read_to_string(format!("{}/smaps_rollup", self.folder)).unwrap_or_default();
        let kibibytes = |name| {
            let line = rollup.lines().find_map(|line| line.strip_prefix(name))?;
            line.split_whitespace().next()?.parse::<u64>().ok()
        };
        if let (Some(private), Some(shared)) = (kibibytes("Pss_Anon:"), kibibytes("Pss_Shmem:")) {
            self.bytes = (private + shared) << 10;
        }
    }
}

/// Every process of the sandbox.
pub fn processes() -> Vec<Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)).collect()
}
