use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::unix_seconds;

#[derive(Deserialize, ToSchema)]
pub struct CreateVolume {
    pub name: String,
    /// From 16 to 1,048,576. The default is 10,240. Only what is used takes space.
    pub size_mib: Option<u64>,
    /// The default is `sync`.
    pub mode: Option<VolumeMode>,
    /// For `async`, from 1 to 3,600. The default is 5.
    pub max_loss_secs: Option<u64>,
}

/// With `sync` an fsync is durable. With `async` it is not waited for, and at most
/// `max_loss_secs` of synced writes are lost with a worker.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum VolumeMode {
    Sync,
    Async,
}

#[derive(Deserialize, ToSchema)]
pub struct ForkVolume {
    /// The new one's.
    pub name: String,
}

#[derive(Serialize, ToSchema)]
pub struct Volume {
    name: String,
    size_mib: u64,
    mode: VolumeMode,
    max_loss_secs: u64,
    created_at_unix: u64,
    /// When its last writes became durable.
    committed_at_unix: Option<u64>,
    forked_from: Option<String>,
    /// The one that has it, or that had it and was lost.
    sandbox: Option<String>,
}

impl From<warmfork::fleet::Volume> for Volume {
    fn from(volume: warmfork::fleet::Volume) -> Self {
        Self {
            name: volume.name,
            size_mib: volume.size_mib,
            mode: volume.max_loss.map_or(VolumeMode::Sync, |_| VolumeMode::Async),
            max_loss_secs: volume.max_loss.unwrap_or_default().as_secs(),
            created_at_unix: unix_seconds(volume.created_at),
            committed_at_unix: volume.committed_at.map(unix_seconds),
            forked_from: volume.forked_from,
            sandbox: volume.sandbox,
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Mount {
    /// The volume's.
    pub name: String,
    /// The folder that shows it, which is made if need be.
    pub path: String,
}

impl From<warmfork::Mount> for Mount {
    fn from(warmfork::Mount { name, path, .. }: warmfork::Mount) -> Self {
        Self { name, path }
    }
}
