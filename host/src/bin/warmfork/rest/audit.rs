//! One JSON line for each request.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use axum::extract::{Request, State};
use axum::http::header::USER_AGENT;
use axum::middleware::Next;
use axum::response::Response;
use serde_json::json;

/// As in nginx: the client left before the reply.
const CLIENT_LEFT: u16 = 499;
const MAX_FIELD_CHARACTERS: usize = 1024;

pub struct AuditLog(File);

impl AuditLog {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            path.parent().map(std::fs::create_dir_all).transpose()?;
            File::options().append(true).create(true).mode(0o600).open(path)
        };
        open().map(Self).with_context(|| {
            format!("cannot open the audit log {} (see --audit-log)", path.display())
        })
    }
}

/// Written when dropped, so that hanging up does not keep a request out of the log.
struct Entry {
    log: Arc<AuditLog>,
    started: Instant,
    method: String,
    path: String,
    user_agent: String,
    status: u16,
}

impl Drop for Entry {
    fn drop(&mut self) {
        let entry = json!({
            "ts": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            "method": self.method,
            "path": self.path,
            "status": self.status,
            "latency_us": self.started.elapsed().as_micros() as u64,
            "ua": self.user_agent,
        });
        if let Err(error) = (&self.log.0).write_all(format!("{entry}\n").as_bytes()) {
            tracing::error!("cannot write to the audit log: {error}");
        }
    }
}

pub async fn record(State(log): State<Arc<AuditLog>>, request: Request, next: Next) -> Response {
    let bounded =
        |bytes: &[u8]| String::from_utf8_lossy(bytes).chars().take(MAX_FIELD_CHARACTERS).collect();
    let mut entry = Entry {
        log,
        started: Instant::now(),
        method: bounded(request.method().as_str().as_bytes()),
        path: bounded(request.uri().path().as_bytes()),
        user_agent: bounded(
            request.headers().get(USER_AGENT).map_or(&[], |value| value.as_bytes()),
        ),
        status: CLIENT_LEFT,
    };
    let response = next.run(request).await;
    entry.status = response.status().as_u16();
    response
}
