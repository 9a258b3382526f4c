use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};
use utoipa::{IntoParams, ToSchema};
use warmfork::{PoolInfo, Resources, Update};

/// What is left out stays as it is.
#[derive(Deserialize, ToSchema)]
pub struct UpdateSnapshot {
    /// Replaces all its labels.
    labels: Option<BTreeMap<String, String>>,
    /// Has it deleted this long from now, or with null never.
    #[serde(default, deserialize_with = "given")]
    ttl_secs: Option<Option<u64>>,
}

#[derive(Deserialize, ToSchema)]
pub struct UpdateSandbox {
    #[serde(flatten)]
    marks: UpdateSnapshot,
    /// Has it paused when it has been idle this long, or with null never.
    #[serde(default, deserialize_with = "given")]
    idle_pause_secs: Option<Option<u64>>,
}

/// Tells null from absent.
fn given<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Option<u64>>, D::Error> {
    Option::deserialize(field).map(Some)
}

impl From<UpdateSnapshot> for Update {
    fn from(UpdateSnapshot { labels, ttl_secs }: UpdateSnapshot) -> Self {
        let update = labels.into_iter().fold(Self::default(), Self::labels);
        ttl_secs.map(|it| it.map(Duration::from_secs)).into_iter().fold(update, Self::ttl)
    }
}

impl From<UpdateSandbox> for Update {
    fn from(UpdateSandbox { marks, idle_pause_secs }: UpdateSandbox) -> Self {
        let limit = idle_pause_secs.map(|it| it.map(Duration::from_secs));
        limit.into_iter().fold(marks.into(), Self::idle_pause)
    }
}

#[derive(IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ByLabel {
    /// `KEY=VALUE`, or `KEY` for any value. It may be repeated, and all must match.
    #[expect(dead_code, reason = "it only describes a parameter")]
    label: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Deleted {
    pub deleted: Vec<String>,
}

/// Without a VM only `processes` can be limited.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct ResourceLimits {
    /// CPU time, in thousandths of a core, from 10.
    cpu_millicores: Option<u32>,
    /// From 65,536.
    disk_bytes_per_sec: Option<u64>,
    /// From 10.
    disk_ops_per_sec: Option<u64>,
    /// How much more it may write to its disk.
    disk_mib: Option<u64>,
    /// Processes and threads, from 8.
    processes: Option<u64>,
}

impl From<ResourceLimits> for Resources {
    fn from(limits: ResourceLimits) -> Self {
        let mut resources = Self::default();
        resources.cpu_millicores = limits.cpu_millicores;
        resources.disk_bytes_per_second = limits.disk_bytes_per_sec;
        resources.disk_operations_per_second = limits.disk_ops_per_sec;
        (resources.disk_mib, resources.processes) = (limits.disk_mib, limits.processes);
        resources
    }
}

impl From<Resources> for ResourceLimits {
    fn from(resources: Resources) -> Self {
        Self {
            cpu_millicores: resources.cpu_millicores,
            disk_bytes_per_sec: resources.disk_bytes_per_second,
            disk_ops_per_sec: resources.disk_operations_per_second,
            disk_mib: resources.disk_mib,
            processes: resources.processes,
        }
    }
}

#[derive(Deserialize, ToSchema)]
pub struct SetPool {
    /// Its size with no demand, up to 1,000.
    pub min: usize,
    /// The size that demand may grow it to. The default is `min`.
    pub max: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct Pool {
    snapshot_tag: String,
    min: usize,
    max: usize,
    /// The size that it is making for.
    target: usize,
    ready: usize,
    /// How many sandboxes it has given.
    hits: u64,
    /// How many it was asked for and did not have.
    misses: u64,
    /// Why it is not being filled.
    warning: Option<String>,
}

impl From<PoolInfo> for Pool {
    fn from(info: PoolInfo) -> Self {
        let PoolInfo { tag, min, max, target, ready, hits, misses, warning, .. } = info;
        Self { snapshot_tag: tag, min, max, target, ready, hits, misses, warning }
    }
}
