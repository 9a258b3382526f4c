//! One jail's control group.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result};
use warmfork_control::launcher::Launch;

/// Room for 32 vCPUs, their monitor and KVM's own workers.
const MAX_TASKS: &str = "64";

/// Removed when dropped.
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn create(path: PathBuf, launch: &Launch) -> Result<Self> {
        fs::create_dir(&path).with_context(|| format!("making the cgroup {}", path.display()))?;
        let cgroup = Self(path);
        cgroup.set_if_present("pids.max", MAX_TASKS)?;
        // A VM must not run on after its disk server was killed.
        cgroup.set_if_present("memory.oom.group", "1")?;
        if let Some(bytes) = launch.memory_limit_bytes {
            cgroup.set_if_present("memory.max", &bytes.to_string())?;
        }
        Ok(cgroup)
    }

    pub fn open(&self) -> Result<File> {
        Ok(File::open(&self.0)?)
    }

    /// Whether its own limit, and not a shortage on the host, got it killed.
    pub fn hit_memory_limit(&self) -> bool {
        ["oom", "oom_kill"].iter().all(|name| self.counter("memory.events", name) > 0)
    }

    pub fn cpu_micros(&self) -> u64 {
        self.counter("cpu.stat", "usage_usec")
    }

    /// The controller knows which controllers the host lacks, and reports that.
    fn set_if_present(&self, name: &str, value: &str) -> Result<()> {
        let written = File::options()
            .write(true)
            .open(self.0.join(name))
            .and_then(|mut file| std::io::Write::write_all(&mut file, value.as_bytes()));
        match written {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            other => other.with_context(|| format!("setting the cgroup's {name} to {value}")),
        }
    }

    fn counter(&self, file: &str, name: &str) -> u64 {
        let text = fs::read_to_string(self.0.join(file)).unwrap_or_default();
        let mut words = text.split_whitespace().skip_while(|word| *word != name);
        words.nth(1).and_then(|value| value.parse().ok()).unwrap_or(0)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
