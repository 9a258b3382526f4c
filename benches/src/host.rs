//! The host's own counters, and waiting for it to go idle.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

const MEMORY_LINES: [&str; 8] = [
    "AnonPages:",
    "Shmem:",
    "Slab:",
    "KernelStack:",
    "PageTables:",
    "SecPageTables:",
    "VmallocUsed:",
    "Percpu:",
];

/// The host has settled when one window passes with little work done and its memory steady.
const WINDOW: Duration = Duration::from_millis(500);
const MAX_WINDOWS: usize = 10;
const QUIET_TICKS: u64 = 2;
const STEADY_KIB: u64 = 512;

static IS_STOPPED: AtomicBool = AtomicBool::new(false);

/// Has every later step fail, so that what has been made is cleared away.
pub fn stop() {
    IS_STOPPED.store(true, Ordering::Relaxed);
}

pub fn check_goes_on() -> Result<()> {
    ensure!(!IS_STOPPED.load(Ordering::Relaxed), "it was interrupted");
    Ok(())
}

pub fn time_limit(seconds: u32) -> Duration {
    let scale = env::var("WARMFORK_TIME_SCALE").ok().and_then(|scale| scale.parse().ok());
    Duration::from_secs(seconds.into()).mul_f64(scale.unwrap_or(1.0))
}

pub fn memory_kib() -> Result<u64> {
    sum_of_lines(&fs::read_to_string("/proc/meminfo")?, &MEMORY_LINES).context("/proc/meminfo")
}

pub fn page_faults() -> Result<u64> {
    sum_of_lines(&fs::read_to_string("/proc/vmstat")?, &["pgfault"]).context("/proc/vmstat")
}

/// How long all CPUs have run anything, where the kernel keeps the scheduler's statistics.
pub fn cpu_ms() -> Option<f64> {
    let statistics = fs::read_to_string("/proc/schedstat").ok()?;
    let cpus = statistics.lines().filter(|line| line.starts_with("cpu"));
    cpus.map(|line| Some(line.split(' ').nth(7)?.parse::<f64>().ok()? / 1e6)).sum()
}

/// KVM adds up the VMs that are alive, so read this before deleting the one that matters.
pub fn vm_exits() -> Option<u64> {
    fs::read_to_string("/sys/kernel/debug/kvm/exits").ok()?.trim().parse().ok()
}

/// Waits, for a bounded time, for deferred work such as a VM's teardown. Says whether it ended.
pub fn settle() -> Result<bool> {
    check_goes_on()?;
    let mut before = (busy_ticks()?, memory_kib()?);
    for _ in 0..MAX_WINDOWS {
        sleep(WINDOW);
        let now = (busy_ticks()?, memory_kib()?);
        if now.0.saturating_sub(before.0) <= QUIET_TICKS && now.1.abs_diff(before.1) <= STEADY_KIB {
            return Ok(true);
        }
        before = now;
    }
    Ok(false)
}

/// Hundredths of a second, on all CPUs: user (which includes guests), nice, system and interrupts.
fn busy_ticks() -> Result<u64> {
    let stat = fs::read_to_string("/proc/stat")?;
    let ticks: Vec<u64> = stat.split_whitespace().skip(1).map_while(|it| it.parse().ok()).collect();
    [0, 1, 2, 5, 6]
        .iter()
        .map(|&column| ticks.get(column))
        .sum::<Option<u64>>()
        .context("/proc/stat")
}

/// An older kernel lacks some lines, but never all.
fn sum_of_lines(text: &str, names: &[&str]) -> Option<u64> {
    let values = text.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|name| names.contains(name))?;
        words.next()?.parse::<u64>().ok()
    });
    values.reduce(|sum, value| sum + value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_the_named_lines_and_not_their_namesakes() {
        let meminfo = "Cached: 900 kB\nAnonPages: 1 kB\nShmem: 20 kB\nShmemHugePages: 4000 kB\n";
        assert_eq!(sum_of_lines(meminfo, &MEMORY_LINES), Some(21));
        assert_eq!(sum_of_lines("Cached: 900 kB\n", &MEMORY_LINES), None);
    }
}
