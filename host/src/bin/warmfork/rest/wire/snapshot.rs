use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use warmfork::SnapshotInfo;

use super::unix_seconds;

/// forkd's `rw` is accepted: every guest's disk is writable, and private.
#[derive(Deserialize, ToSchema)]
pub struct CreateSnapshot {
    pub tag: String,
    /// The server's path to an ELF vmlinux or a bzImage.
    pub kernel: String,
    /// The server's path to an ext4 file, which is copied and never changed.
    pub rootfs: String,
    /// Not used, and warned of.
    pub tap: Option<String>,
    /// At most 60, and not used: the snapshot is taken when the guest is warm.
    #[serde(default)]
    pub boot_wait_secs: u64,
    /// `firecracker` or `builtin`. The default is the daemon's.
    pub engine: Option<String>,
    /// The default is 512.
    pub memory_mib: Option<u32>,
    /// The default is 2.
    pub vcpus: Option<u8>,
    /// Python modules to import before the snapshot is taken.
    #[serde(default)]
    pub preload: Vec<String>,
}

/// No snapshot depends on another, so neither changes what is deleted.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct DeleteSnapshot {
    #[serde(default)]
    pub cascade: bool,
    #[serde(default)]
    pub force: bool,
}

#[derive(Deserialize, ToSchema)]
pub struct BranchRequest {
    /// One is made up if it is left out.
    pub tag: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Snapshot {
    pub tag: String,
    /// The server's folder that holds its files.
    pub dir: String,
    pub created_at_unix: u64,
    /// `ready`, or `failed` if it is damaged.
    pub status: String,
    pub bootable: bool,
    /// The engine that its forks run on.
    pub engine: Option<String>,
    pub memory_mib: u32,
    pub vcpus: u8,
    /// The sandbox that it is a branch of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branched_from: Option<String>,
    /// How long that sandbox stood still.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

impl From<SnapshotInfo> for Snapshot {
    fn from(info: SnapshotInfo) -> Self {
        Self {
            tag: info.tag,
            dir: info.directory.display().to_string(),
            created_at_unix: unix_seconds(info.created_at),
            status: if info.damage.is_some() { "failed" } else { "ready" }.into(),
            bootable: info.damage.is_none(),
            engine: info.engine.map(|engine| engine.to_string()),
            memory_mib: info.memory_mib,
            vcpus: info.vcpus,
            branched_from: info.branched_from,
            pause_ms: info.pause.map(|pause| pause.as_millis() as u64),
            warning: info.damage,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct SnapshotDetail {
    #[serde(flatten)]
    snapshot: Snapshot,
    memory_logical_bytes: u64,
    memory_physical_bytes: u64,
    vmstate_bytes: u64,
    chain_depth: usize,
    ancestors: Vec<String>,
    dependents: Vec<String>,
    /// Tells it from any other snapshot that has borne its tag.
    digest: String,
    engine_version: String,
    host_kernel: String,
    cpu_vendor: String,
    preload: Vec<String>,
    /// The server's paths to its `state`, `memory`, `image` and `disk`.
    files: BTreeMap<String, String>,
}

impl From<warmfork::SnapshotDetail> for SnapshotDetail {
    fn from(detail: warmfork::SnapshotDetail) -> Self {
        let file = |role| detail.files.iter().find(|file| file.role == role);
        Self {
            memory_logical_bytes: file("memory").map_or(0, |file| file.bytes),
            memory_physical_bytes: file("memory").map_or(0, |file| file.stored_bytes),
            vmstate_bytes: file("state").map_or(0, |file| file.bytes),
            files: detail
                .files
                .iter()
                .map(|file| (file.role.into(), file.path.display().to_string()))
                .collect(),
            snapshot: detail.info.into(),
            chain_depth: 0,
            ancestors: Vec::new(),
            dependents: Vec::new(),
            digest: detail.digest,
            engine_version: detail.engine_version,
            host_kernel: detail.host_kernel,
            cpu_vendor: detail.cpu_vendor,
            preload: detail.preload,
        }
    }
}
