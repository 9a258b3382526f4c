use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use warmfork::WorkspaceStatus;

use super::unix_seconds;

#[derive(Deserialize, ToSchema)]
pub struct CreateWorkspace {
    pub name: String,
    pub snapshot_tag: String,
    /// As for a fork. It holds after a resume too.
    pub memory_limit_mib: Option<u64>,
    /// As for a fork, until the first suspension.
    #[serde(default)]
    pub per_child_netns: bool,
}

#[derive(Deserialize, ToSchema)]
pub struct SuspendWorkspace {
    /// Has the state snapshot report the `diff_*` fields. Only changes are stored either way.
    #[serde(default)]
    pub diff: bool,
}

#[derive(Serialize, ToSchema)]
pub struct Workspace {
    id: String,
    name: String,
    source_snapshot_tag: String,
    /// `running`, `suspended`, or `stale` if its sandbox ended without a suspension.
    status: String,
    created_at_unix: u64,
    last_active_unix: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    current_state_tag: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    live_sandbox_id: Option<String>,
}

impl From<warmfork::Workspace> for Workspace {
    fn from(workspace: warmfork::Workspace) -> Self {
        let (status, live_sandbox_id) = match workspace.status {
            WorkspaceStatus::Running(id) => ("running", Some(id)),
            WorkspaceStatus::Suspended => ("suspended", None),
            _ => ("stale", None),
        };
        Self {
            id: workspace.id,
            name: workspace.name,
            source_snapshot_tag: workspace.source_snapshot_tag,
            status: status.into(),
            created_at_unix: unix_seconds(workspace.created_at),
            last_active_unix: unix_seconds(workspace.last_active),
            current_state_tag: workspace.state_tag,
            live_sandbox_id,
        }
    }
}
