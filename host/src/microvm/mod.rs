//! The machinery of the `microvm` rung: the host's engines, and taking a guest's snapshot.

mod capture;
mod host;
mod kept;

pub(crate) use capture::Capture;
pub(crate) use host::{MicroVmHost, find_firecracker, no_policy_warning};
pub(crate) use kept::KEPT_PREFIX;

#[cfg(target_arch = "x86_64")]
const MONITOR: &[u8] = include_bytes!(env!("WARMFORK_MONITOR_PATH"));
#[cfg(not(target_arch = "x86_64"))]
const MONITOR: &[u8] = &[];
