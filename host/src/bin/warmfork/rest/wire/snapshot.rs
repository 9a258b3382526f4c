use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use warmfork::{SnapshotInfo, SnapshotStatus};

use super::unix_seconds;

#[derive(Deserialize, ToSchema)]
pub struct CreateSnapshot {
    pub tag: String,
    /// The server's path to an ELF vmlinux or a bzImage, in place of the default kernel. Only a
    /// microVM boots one.
    pub kernel: Option<String>,
    /// The server's path to an ext4 file, a folder or an archive, in place of the default image.
    /// It is never changed.
    pub rootfs: Option<String>,
    /// An OCI image, in place of the default one. `/v1/builds` takes whole recipes.
    pub image: Option<String>,
    /// Debian packages to add to the default image.
    #[serde(default)]
    pub packages: Vec<String>,
    /// `microvm`, `container` or `forkserver`. The default is `microvm` where that can run.
    pub rung: Option<String>,
    /// Not used: every guest's disk is writable, and private.
    #[serde(default, rename = "rw")]
    _rw: bool,
    /// Not used, and warned of.
    pub tap: Option<String>,
    /// At most 60, and not used: the snapshot is taken when the guest is warm.
    #[serde(default)]
    pub boot_wait_secs: u64,
    /// `firecracker` or `builtin`. The default is the daemon's.
    pub engine: Option<String>,
    /// The default is 512.
    pub memory_mib: Option<u64>,
    /// The default is 2.
    pub vcpus: Option<u32>,
    /// `x86-64-v2`, `-v3` or `-v4`: all that the guest sees of the CPU, so that older hosts can run it.
    pub cpu_baseline: Option<String>,
    /// Python modules to import before the snapshot is taken.
    #[serde(default)]
    pub preload: Vec<String>,
}

/// Without either, a snapshot that others are linked to is not deleted.
#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct DeleteSnapshot {
    /// Deletes those too, at any depth.
    #[serde(default)]
    pub cascade: bool,
    /// Unlinks them. They stay whole.
    #[serde(default)]
    pub force: bool,
}

#[derive(Deserialize, ToSchema)]
pub struct CompactSnapshot {
    /// The copy's tag.
    pub to: String,
    /// Stores its memory compressed. Children then fetch their pages, and share none.
    #[serde(default)]
    pub compress: bool,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Snapshot {
    pub tag: String,
    /// The server's folder that holds its files.
    pub dir: String,
    pub created_at_unix: u64,
    /// `writing`, `ready`, or `failed` with a `warning`.
    pub status: String,
    pub bootable: bool,
    /// Whether it would survive a power loss, and in a fleet the loss of its worker. One that is
    /// ready already survives the daemon.
    pub durable: bool,
    /// The rung that its forks run on.
    pub rung: Option<String>,
    /// Their engine, if they are microVMs.
    pub engine: Option<String>,
    pub memory_mib: u64,
    pub vcpus: u32,
    /// How much of memory changed since the snapshot before it.
    pub memory_changed_bytes: u64,
    /// How much of the disk did.
    pub disk_changed_bytes: u64,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// When it is deleted.
    pub expires_at_unix: Option<u64>,
    /// Its nearest ancestor that still has a tag.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub based_on: Option<String>,
    /// That ancestor, if it is linked to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_tag: Option<String>,
    /// The sandbox that it is a branch of, or `compact:` and the tag that it is a copy of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branched_from: Option<String>,
    /// How that branch was taken: `full`, `diff` or `live`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mode: Option<String>,
    /// From the first of that sandbox's vCPUs stopped to the last resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_ms: Option<u64>,
    /// The same, in microseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_us: Option<u64>,
    /// How long its changes took to capture.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff_ms: Option<u64>,
    /// The memory that changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff_physical_bytes: Option<u64>,
    /// All of the guest's memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diff_logical_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

impl From<SnapshotInfo> for Snapshot {
    fn from(info: SnapshotInfo) -> Self {
        let (status, warning) = match info.status {
            SnapshotStatus::Ready => {
                ("ready", info.upload_fault.map(|it| format!("it is not durable yet: {it}")))
            }
            SnapshotStatus::Failed(reason) => ("failed", Some(reason)),
            _ => ("writing", None),
        };
        Self {
            tag: info.tag,
            dir: info.directory.display().to_string(),
            created_at_unix: unix_seconds(info.created_at),
            status: status.into(),
            labels: info.labels,
            expires_at_unix: info.expires_at.map(unix_seconds),
            bootable: status == "ready",
            durable: info.is_durable,
            rung: info.rung.map(|rung| rung.to_string()),
            engine: info.engine.map(|engine| engine.to_string()),
            memory_mib: info.memory_mib,
            vcpus: info.vcpus,
            memory_changed_bytes: info.memory_changed_bytes,
            disk_changed_bytes: info.disk_changed_bytes,
            parent_tag: info.based_on.clone().filter(|_| info.is_linked),
            based_on: info.based_on,
            branched_from: info.branched_from,
            mode: info.mode.map(|mode| mode.to_string()),
            pause_ms: info.pause.map(|pause| pause.as_millis() as u64),
            pause_us: info.pause.map(|pause| pause.as_micros() as u64),
            diff_ms: info.diff_time.map(|time| time.as_millis() as u64),
            diff_physical_bytes: info.diff_time.map(|_| info.memory_changed_bytes),
            diff_logical_bytes: info.diff_time.map(|_| info.memory_mib << 20),
            warning,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct SnapshotDetail {
    #[serde(flatten)]
    snapshot: Snapshot,
    memory_logical_bytes: u64,
    /// The space that its newest layer of memory takes.
    memory_physical_bytes: u64,
    vmstate_bytes: u64,
    /// How many links lie above it.
    chain_depth: usize,
    /// The snapshots that those lead to, root first.
    ancestors: Vec<String>,
    /// The snapshots that are linked to it.
    dependents: Vec<String>,
    /// Tells it from any other snapshot that has borne its tag.
    digest: String,
    /// The `digest` of its `parent_tag`.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent_content_hash: Option<String>,
    engine_version: String,
    host_kernel: String,
    cpu_vendor: String,
    preload: Vec<String>,
    /// Whether some of its memory is compressed.
    compressed: bool,
    /// With layers oldest first. Their paths change when it becomes durable.
    files: Vec<SnapshotFile>,
}

#[derive(Serialize, ToSchema)]
pub struct SnapshotFile {
    /// `state`, `memory_map`, `memory`, `disk_map`, `image`, `disk` or `working_set`.
    role: String,
    /// On the server.
    path: String,
    bytes: u64,
    stored_bytes: u64,
}

impl From<warmfork::SnapshotDetail> for SnapshotDetail {
    fn from(detail: warmfork::SnapshotDetail) -> Self {
        let newest = |role| detail.files.iter().rfind(|file| file.role == role);
        let describe = |file: &warmfork::SnapshotFile| SnapshotFile {
            role: file.role.into(),
            path: file.path.display().to_string(),
            bytes: file.bytes,
            stored_bytes: file.stored_bytes,
        };
        Self {
            memory_logical_bytes: detail.info.memory_mib << 20,
            memory_physical_bytes: newest("memory").map_or(0, |file| file.stored_bytes),
            vmstate_bytes: newest("state").map_or(0, |file| file.bytes),
            files: detail.files.iter().map(describe).collect(),
            snapshot: detail.info.into(),
            chain_depth: detail.ancestors.len(),
            ancestors: detail.ancestors,
            dependents: detail.dependents,
            digest: detail.digest,
            parent_content_hash: detail.parent_digest,
            engine_version: detail.engine_version,
            host_kernel: detail.host_kernel,
            cpu_vendor: detail.cpu_vendor,
            preload: detail.preload,
            compressed: detail.is_compressed,
        }
    }
}
