use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct ReadEvents {
    /// Only those with a greater `sequence`.
    #[serde(default)]
    pub after: u64,
    /// Goes on to send each as it happens.
    #[serde(default)]
    pub follow: bool,
}

/// Its `event` is `sandbox_` and `created`, `paused`, `resumed`, `rolled_back`, `adopted`, `stopped`,
/// `lost` or `deleted`; or `snapshot_` and `created` or `deleted`.
#[derive(Serialize, ToSchema)]
pub struct Event {
    /// One more than the last, unless some were missed or the daemon has restarted.
    sequence: u64,
    /// In RFC 3339.
    at: String,
    /// The sandbox's id, or the snapshot's tag.
    subject: String,
    /// Why it stopped or was lost.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
    /// The last lines of its console then.
    #[serde(skip_serializing_if = "Option::is_none")]
    console: Option<String>,
}

impl From<warmfork::Event> for Event {
    fn from(
        warmfork::Event { sequence, at, subject, reason, console, .. }: warmfork::Event,
    ) -> Self {
        let at = humantime::format_rfc3339_millis(at).to_string();
        Self { sequence, at, subject, reason, console }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Usage {
    /// Since its fork, or its last resume or rollback. A microVM's monitor is included.
    cpu_ms: u64,
    /// Beside the files that it shares, such as its snapshot.
    memory_bytes: u64,
    /// The rest of what it has in memory, which others have too or could.
    shared_bytes: u64,
}

impl From<warmfork::Usage> for Usage {
    fn from(usage: warmfork::Usage) -> Self {
        let warmfork::Usage { cpu_time, memory_bytes, shared_bytes, .. } = usage;
        Self { cpu_ms: cpu_time.as_millis() as u64, memory_bytes, shared_bytes }
    }
}
