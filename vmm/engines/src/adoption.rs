//! Taking over a VM that another controller started, whatever that was doing when it ended.
//!
//! These records pass from one release to the next: add only fields that have a default.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use warmfork_layers::Stack;

use crate::jail::Jailer;
use crate::memory::MemoryFile;
use crate::{Error, Parcel, Vm, builtin, firecracker};

#[derive(Debug, Serialize, Deserialize)]
pub struct KeptVm(pub(crate) Kept);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kept {
    Builtin(builtin::Kept),
    Firecracker(firecracker::Kept),
}

pub struct Adoption {
    pub(crate) jailer: Arc<Jailer>,
    pub(crate) patience: Duration,
    /// By pid. Many VMs share one, and only one watcher may hear of its end.
    pub(crate) memory_servers: Mutex<HashMap<u32, Arc<MemoryFile>>>,
}

impl Adoption {
    /// `patience` is how long a server of pages may take to answer.
    pub fn new(jailer: Arc<Jailer>, patience: Duration) -> Self {
        Self { jailer, patience, memory_servers: Mutex::default() }
    }

    /// `disk` is that of its last stored capture. It comes back running, and its limits must be set
    /// again. A failure ends it.
    pub async fn adopt(
        &self,
        kept: KeptVm,
        files: &Parcel,
        disk: Stack,
    ) -> Result<Box<dyn Vm>, Error> {
        Ok(match kept.0 {
            Kept::Builtin(kept) => Box::new(kept.adopt(files, self, &disk).await?),
            Kept::Firecracker(kept) => Box::new(kept.adopt(files, self, disk).await?),
        })
    }
}
