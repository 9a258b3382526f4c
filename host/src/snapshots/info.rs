//! What is told of a snapshot.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use warmfork_snapshots::{Blob, Contents, Lineage, Node, Snapshot, Summary};

use crate::labels::Marks;
use crate::{BranchMode, Engine, Rung};

/// A snapshot, as it is listed.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SnapshotInfo {
    /// Its name.
    pub tag: String,
    /// Whether it can be forked.
    pub status: SnapshotStatus,
    /// Whether it would survive a power loss, and in a fleet the loss of its worker. One that is
    /// ready already survives its controller.
    pub is_durable: bool,
    /// In a fleet, why its last upload failed. That is tried again.
    pub upload_fault: Option<String>,
    /// The folder that holds its files.
    pub directory: PathBuf,
    /// When it was taken.
    pub created_at: SystemTime,
    /// The rung that its forks run on. `None` if its manifest is damaged.
    pub rung: Option<Rung>,
    /// The engine that they run on, if they are microVMs.
    pub engine: Option<Engine>,
    /// Its guest's CPUs.
    pub vcpus: u32,
    /// Its guest's memory.
    pub memory_mib: u64,
    /// The sandbox that it is a branch of, or `compact:` and the tag that it is a copy of.
    pub branched_from: Option<String>,
    /// How that branch was taken.
    pub mode: Option<BranchMode>,
    /// How long that sandbox stood still.
    pub pause: Option<Duration>,
    /// How long its changes took to capture, unless it is a full branch that was not measured.
    pub diff_time: Option<Duration>,
    /// How much of memory changed since the snapshot before it.
    pub memory_changed_bytes: u64,
    /// How much of the disk did.
    pub disk_changed_bytes: u64,
    /// Its nearest ancestor that still has a tag.
    pub based_on: Option<String>,
    /// Whether it is a dependent of that ancestor: see [`crate::Branch::parent_tag`].
    pub is_linked: bool,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// When it is deleted.
    pub expires_at: Option<SystemTime>,
}

/// Whether a snapshot can be forked.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum SnapshotStatus {
    /// Not yet.
    Writing,
    /// It can.
    Ready,
    /// It is damaged, or its branch failed, for this reason.
    Failed(String),
}

/// A whole snapshot, with its chain and what it needs of a host.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SnapshotDetail {
    /// What a listing shows.
    pub info: SnapshotInfo,
    /// Tells it from any other snapshot that has borne its tag.
    pub digest: String,
    /// That of the snapshot that it is linked to.
    pub parent_digest: Option<String>,
    /// The chain of links above it, root first.
    pub ancestors: Vec<String>,
    /// The snapshots that are linked to it.
    pub dependents: Vec<String>,
    /// The version of the engine that took it.
    pub engine_version: String,
    /// The kernel of the host that took it.
    pub host_kernel: String,
    /// The maker of the CPUs that can run it.
    pub cpu_vendor: String,
    /// The modules imported beside numpy.
    pub preload: Vec<String>,
    /// Whether some of its memory is compressed, so that children fetch it page by page.
    pub is_compressed: bool,
    /// Its files, with layers oldest first. Their paths change when it becomes durable.
    pub files: Vec<SnapshotFile>,
}

/// One file of a snapshot.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SnapshotFile {
    /// `state`, `memory_map`, `memory`, `disk_map`, `image`, `disk`, `edits` or `working_set`.
    pub role: &'static str,
    /// Where it is.
    pub path: PathBuf,
    /// Its length.
    pub bytes: u64,
    /// The space that it takes.
    pub stored_bytes: u64,
}

impl SnapshotInfo {
    pub(crate) fn new(
        tag: &str,
        summary: Option<&Summary>,
        node: Option<&Node>,
        directory: &Path,
    ) -> Self {
        let origin = summary.map(|summary| summary.origin.clone()).unwrap_or_default();
        let machine = summary.map(|summary| &summary.machine);
        Self {
            tag: tag.into(),
            status: SnapshotStatus::Ready,
            is_durable: summary.is_some_and(Summary::is_durable),
            upload_fault: None,
            directory: directory.into(),
            created_at: UNIX_EPOCH + Duration::from_secs(origin.created_at_unix),
            rung: machine.map(Rung::of),
            engine: machine.and_then(|machine| machine.engine.parse().ok()),
            vcpus: machine.map_or(0, |machine| machine.vcpus.into()),
            memory_mib: machine.map_or(0, |machine| machine.memory_mib.into()),
            branched_from: origin.branched_from,
            mode: origin.mode.and_then(|mode| mode.parse().ok()),
            pause: origin.pause_micros.map(Duration::from_micros),
            diff_time: origin.diff_micros.map(Duration::from_micros),
            memory_changed_bytes: summary.map_or(0, |summary| summary.memory_changed_bytes),
            disk_changed_bytes: summary.map_or(0, |summary| summary.disk_changed_bytes),
            based_on: node.and_then(|node| node.parent.clone()),
            is_linked: node.is_some_and(|node| node.is_linked),
            labels: BTreeMap::new(),
            expires_at: None,
        }
    }

    pub(super) fn marked(self, Marks { labels, expires_at }: Marks) -> Self {
        Self { labels, expires_at, ..self }
    }
}

/// Each with its [role](SnapshotFile::role).
pub(crate) fn files_of(contents: &Contents) -> Vec<(&'static str, &Arc<Blob>)> {
    let Contents { state, memory, disk, working_set, edits } = contents;
    let mut files = vec![("state", state), ("memory_map", &memory.map_blob)];
    files.extend(memory.layers.iter().map(|layer| ("memory", layer)));
    files.extend([("disk_map", &disk.map_blob), ("image", &disk.layers[0])]);
    files.extend(disk.layers[1..].iter().map(|layer| ("disk", layer)));
    files.extend(edits.iter().map(|edits| ("edits", edits)));
    files.extend(working_set.iter().map(|pages| ("working_set", pages)));
    files
}

impl SnapshotDetail {
    pub(super) fn of(snapshot: &Snapshot, lineage: &Lineage, directory: &Path) -> Self {
        let Snapshot { tag, summary, contents } = snapshot;
        let file = |(role, blob): (_, &Arc<Blob>)| SnapshotFile {
            role,
            path: blob.path().into(),
            bytes: blob.bytes(),
            stored_bytes: blob.stored_bytes(),
        };
        let files = files_of(contents).into_iter().map(file).collect();
        let info = SnapshotInfo::new(tag, Some(summary), lineage.0.get(tag), directory);
        Self::new(info, summary, lineage, (files, !contents.memory.map.is_plain()))
    }

    pub(crate) fn new(
        info: SnapshotInfo,
        summary: &Summary,
        lineage: &Lineage,
        (files, is_compressed): (Vec<SnapshotFile>, bool),
    ) -> Self {
        let ancestors = lineage.ancestors(&info.tag);
        Self {
            digest: summary.id.clone(),
            parent_digest: ancestors.last().map(|parent| lineage.0[parent].id.clone()),
            ancestors,
            dependents: lineage.dependents(&info.tag),
            engine_version: summary.machine.engine_version.clone(),
            host_kernel: summary.machine.host_kernel.clone(),
            cpu_vendor: summary.machine.cpu.vendor.clone(),
            preload: summary.machine.preload.clone(),
            is_compressed,
            files,
            info,
        }
    }
}
