use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Snapshot;

/// The other fields override the recipe.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct StartBuild {
    /// The text of a `warmfork.toml`.
    pub recipe: Option<String>,
    /// The server's folder at which the recipe's relative paths start.
    pub folder: Option<String>,
    pub tag: Option<String>,
    /// A registry's reference, or `oci:`, `oci-archive:` or `docker-archive:` and a server's path.
    pub image: Option<String>,
    /// `microvm`, `container` or `forkserver`.
    pub rung: Option<String>,
    /// `firecracker` or `builtin`.
    pub engine: Option<String>,
    /// Runs every step again.
    #[serde(default)]
    pub no_cache: bool,
    /// Whether it takes the tag from another snapshot. By default a recipe takes it from another
    /// build's.
    pub replace: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BuildStatus {
    Running,
    Succeeded,
    Failed,
    Cancelled,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct BuildInfo {
    pub id: String,
    pub tag: String,
    pub status: BuildStatus,
    pub created_at_unix: u64,
    /// How long its log is so far.
    pub log_bytes: usize,
    /// Once it has succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Snapshot>,
    /// Why it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The stable name for that kind of error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ReadLog {
    /// The first byte to send.
    #[serde(default)]
    pub offset: usize,
    /// Sends each line as it comes, until the build ends.
    #[serde(default)]
    pub follow: bool,
}
