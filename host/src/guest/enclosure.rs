//! What a guest runs in.

use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixStream;
use warmfork_protocol::VSOCK_PORT;
use warmfork_vmm::Vm;
use warmfork_vmm::jail::{Cause, Stop};

use crate::{Rung, namespaces};

#[derive(Clone)]
pub(crate) enum Enclosure {
    Vm(Arc<dyn Vm>),
    Namespaces(Arc<namespaces::Child>),
}

impl Enclosure {
    pub fn rung(&self) -> Rung {
        match self {
            Self::Vm(_) => Rung::MicroVm,
            Self::Namespaces(child) => child.rung(),
        }
    }

    pub fn vm(&self) -> Option<&dyn Vm> {
        if let Self::Vm(vm) = self { Some(&**vm) } else { None }
    }

    /// The monitor's, or the agent's own.
    pub fn pid(&self) -> Option<u32> {
        match self {
            Self::Vm(vm) => Some(vm.jail().pid()),
            Self::Namespaces(child) => child.pid(),
        }
    }

    pub async fn connect(&self) -> Option<UnixStream> {
        match self {
            Self::Vm(vm) => vm.connect(VSOCK_PORT).await.ok(),
            Self::Namespaces(child) => child.connect().await.ok(),
        }
    }

    pub fn kill(&self) {
        match self {
            Self::Vm(vm) => vm.jail().kill(),
            Self::Namespaces(child) => child.kill(Cause::Killed),
        }
    }

    /// Ends a guest that has broken down without stopping.
    pub fn kill_as_crashed(&self) {
        match self {
            Self::Vm(vm) => vm.jail().kill_as_crashed(),
            Self::Namespaces(child) => child.kill(Cause::GuestCrashed),
        }
    }

    pub fn stop(&self) -> Option<Stop> {
        match self {
            Self::Vm(vm) => vm.jail().stop(),
            Self::Namespaces(child) => child.stop(),
        }
    }

    /// Waits until nothing of it is left.
    pub async fn stopped(&self) -> Stop {
        match self {
            Self::Vm(vm) => vm.jail().stopped().await,
            Self::Namespaces(child) => child.stopped().await,
        }
    }

    /// All that it has used, where the host can tell without asking the agent.
    pub fn cpu_time(&self) -> Duration {
        self.vm().map_or(Duration::ZERO, |vm| vm.jail().cpu_time())
    }
}
