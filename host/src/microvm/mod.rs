//! The machinery of the `microvm` rung: the host's engines, a running guest and its agent.

mod agent;
mod capture;
mod guest;
mod host;

pub(crate) use agent::CallError;
pub(crate) use capture::Capture;
pub(crate) use guest::{Guest, Identity, Waking, random_bytes};
pub(crate) use host::{MicroVmHost, find_firecracker, no_policy_warning};

pub(crate) const RUNG: &str = "microvm";
pub(crate) const AGENT: &[u8] = include_bytes!(env!("WARMFORK_AGENT_PATH"));
const MONITOR: &[u8] = include_bytes!(env!("WARMFORK_MONITOR_PATH"));
