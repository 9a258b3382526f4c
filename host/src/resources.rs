//! Limits on a sandbox's CPU, disk and processes.

use serde::{Deserialize, Serialize};
use warmfork_protocol::Request;
use warmfork_vmm::Throttle;

use crate::error::check_range;
use crate::guest::{CallError, Guest, Waking};
use crate::{Error, Rung};

/// Limits for each sandbox of a fork. The children of a branch inherit each that they are not given.
/// Without a VM only `processes` can be limited.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Resources {
    /// CPU time, in thousandths of a core, from 10.
    pub cpu_millicores: Option<u32>,
    /// Reads and writes of its disk together, from 65,536.
    pub disk_bytes_per_second: Option<u64>,
    /// Requests to its disk, from 10.
    pub disk_operations_per_second: Option<u64>,
    /// How much more it may write to its disk. Root in the guest can lift this, up to the disk's size.
    pub disk_mib: Option<u64>,
    /// Processes and threads, from 8. Root in a VM can lift this.
    pub processes: Option<u64>,
}

impl Resources {
    pub(crate) fn or(self, inherited: Self) -> Self {
        Self {
            cpu_millicores: self.cpu_millicores.or(inherited.cpu_millicores),
            disk_bytes_per_second: self.disk_bytes_per_second.or(inherited.disk_bytes_per_second),
            disk_operations_per_second: self
                .disk_operations_per_second
                .or(inherited.disk_operations_per_second),
            disk_mib: self.disk_mib.or(inherited.disk_mib),
            processes: self.processes.or(inherited.processes),
        }
    }

    pub(crate) fn check(&self, rung: Rung) -> Result<(), Error> {
        let most_processes = if rung == Rung::MicroVm { 1 << 22 } else { 256 };
        let limits = [
            ("cpu_millicores", self.cpu_millicores.map(u64::from), 10..=1_000_000),
            ("disk_bytes_per_sec", self.disk_bytes_per_second, 1 << 16..=1 << 40),
            ("disk_ops_per_sec", self.disk_operations_per_second, 10..=1 << 30),
            ("disk_mib", self.disk_mib, 1..=1 << 30),
            ("processes", self.processes, 8..=most_processes),
        ];
        for (name, limit, range) in limits {
            let Some(limit) = limit else { continue };
            check_range(name, limit, range)?;
            if rung != Rung::MicroVm && name != "processes" {
                let message = format!("the limit {name} needs a microVM, not the {rung} rung");
                return Err(Error::needing(Rung::MicroVm.as_str(), message));
            }
        }
        Ok(())
    }

    /// A guest that only resumes still has the limits that its own kernel holds.
    pub(crate) async fn impose(&self, guest: &Guest, waking: Waking) -> Result<(), CallError> {
        let (disk_bytes, processes) = (self.disk_mib.map(|mib| mib << 20), self.processes);
        if waking == Waking::Renewed && disk_bytes.or(processes).is_some() {
            guest.command(Request::Restrict { disk_bytes, processes }, 6 * guest.patience).await?;
        }
        let Self { cpu_millicores, disk_bytes_per_second, disk_operations_per_second, .. } = *self;
        let throttle =
            Throttle { cpu_millicores, disk_bytes_per_second, disk_operations_per_second };
        match guest.enclosure.vm() {
            Some(vm) if throttle != Throttle::default() => {
                vm.throttle(throttle).await.map_err(|error| CallError::Host(Error::of_vmm(error)))
            }
            _ => Ok(()),
        }
    }
}
