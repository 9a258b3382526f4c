//! Keeps a guest from doing, in each child, work that nobody asked for. Every page that such work
//! touches is a fault for the host, and every page that it writes is memory that is not shared.

use std::fs;
use std::path::Path;

use rustix::process::Pid;
use rustix::thread::{CpuSet, MembarrierCommand, membarrier, sched_getaffinity, sched_setaffinity};

use crate::process::set_real_time;

const PERIODIC_WORK: [(&str, &str); 2] =
    [("vm/compaction_proactiveness", "0"), ("vm/stat_interval", "120")];
/// Freeing a cgroup or a process takes several RCU grace periods in a row.
const SETTLING_GRACE_PERIODS: usize = 8;
/// RCU's thread has a lower pid than this.
const EARLY_THREADS: i32 = 32;
/// The driver of the ACPI events by which a monitor announces a new VMGenID.
const EVENT_DRIVER: &str = "/sys/bus/platform/drivers/acpi-ged";
/// On the kernel's command line, this keeps those events.
const KEEP_EVENTS: &str = "warmfork.vmgenid";

pub fn configure() {
    for (setting, value) in PERIODIC_WORK {
        let _ = fs::write(Path::new("/proc/sys").join(setting), value);
    }
    // Or each short call would wake a second vCPU, for its grace period.
    for pid in (1..EARLY_THREADS).filter_map(Pid::from_raw) {
        let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        if ["rcu_preempt\n", "rcu_sched\n"].contains(&name.as_str()) {
            let _ = sched_setaffinity(Some(pid), &first_cpu());
        }
    }
    // Renewal reseeds the kernel before any user code runs, so the event would add only its cost.
    let arguments = fs::read_to_string("/proc/cmdline").unwrap_or_default();
    if !arguments.split_whitespace().any(|argument| argument == KEEP_EVENTS) {
        let _ = fs::write(Path::new(EVENT_DRIVER).join("unbind"), "ACPI0013:00");
    }
}

/// Finishes the kernel's deferred work, which each child would otherwise repeat.
pub fn settle() {
    rustix::fs::sync();
    crate::free_pages::await_reports();
    for _ in 0..SETTLING_GRACE_PERIODS {
        let _ = membarrier(MembarrierCommand::Global);
    }
}

/// Keeps the agent where the devices interrupt. From another CPU it would spin on their drivers'
/// locks, for a whole time slice if the host has preempted the holder.
pub fn stay_on_first_cpu() {
    let _ = sched_setaffinity(None, &first_cpu());
}

/// For each job that the agent starts.
pub fn use_every_cpu() {
    let mut all = CpuSet::new();
    (0..u8::MAX.into()).for_each(|cpu| all.set(cpu));
    let _ = sched_setaffinity(None, &all);
}

fn first_cpu() -> CpuSet {
    let mut first = CpuSet::new();
    first.set(0);
    first
}

pub fn threads_of(processes: impl IntoIterator<Item = Pid>) -> Vec<Pid> {
    let folders = processes.into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")));
    let thread = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
    folders.flatten().flatten().filter_map(thread).collect()
}

/// Holds threads on the first CPU, so that a child's renewal wakes no other. Dropping it lets go.
/// Until then none of them can preempt the agent, so code that it has sent never starts held.
pub struct Gathered(Vec<(Pid, CpuSet)>);

impl Gathered {
    pub fn new(threads: &[Pid]) -> Self {
        let _ = set_real_time(true);
        let gather = |&thread: &Pid| {
            let allowed = sched_getaffinity(Some(thread)).ok()?;
            sched_setaffinity(Some(thread), &first_cpu()).ok().map(|()| (thread, allowed))
        };
        Self(threads.iter().filter_map(gather).collect())
    }
}

impl Drop for Gathered {
    fn drop(&mut self) {
        for (thread, allowed) in &self.0 {
            let _ = sched_setaffinity(Some(*thread), allowed);
        }
        let _ = set_real_time(false);
    }
}
