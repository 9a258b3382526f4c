//! One JSON line for each request.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use axum::extract::Request;
use axum::http::header::USER_AGENT;
use axum::http::{HeaderName, HeaderValue};
use axum::response::Response;
use serde_json::json;

use crate::rest::roles::Caller;

/// As in nginx: the client left before the reply.
const CLIENT_LEFT: u16 = 499;
const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_FIELD_CHARACTERS: usize = 1024;

pub struct AuditLog {
    path: PathBuf,
    file: Mutex<File>,
}

impl AuditLog {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let file = open_to_append(path).with_context(|| {
            format!("cannot open the audit log {} (see --audit-log)", path.display())
        })?;
        Ok(Self { path: path.into(), file: file.into() }.into())
    }

    /// Starts a new file if a rotation has taken the old one's name.
    fn append(&self, line: &str) -> io::Result<()> {
        let mut file = crate::lock(&self.file);
        let inode = |file: io::Result<fs::Metadata>| file.ok().map(|it| (it.dev(), it.ino()));
        if inode(fs::metadata(&self.path)) != inode(file.metadata())
            && let Ok(new) = open_to_append(&self.path)
        {
            *file = new;
        }
        file.write_all(line.as_bytes())
    }
}

fn open_to_append(path: &Path) -> io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    File::options().append(true).create(true).mode(0o600).open(path)
}

/// Written when dropped, so that hanging up does not keep a request out of the log.
pub(super) struct Entry {
    log: Option<Arc<AuditLog>>,
    started: Instant,
    request_id: String,
    method: String,
    path: String,
    user_agent: String,
    pub caller: Option<Caller>,
    status: u16,
}

impl Entry {
    /// It gives the request its id, which then follows it to another worker.
    pub fn of(log: Option<Arc<AuditLog>>, request: &mut Request) -> Self {
        let bounded = |bytes: &[u8]| -> String {
            String::from_utf8_lossy(bytes).chars().take(MAX_FIELD_CHARACTERS).collect()
        };
        let header = |name| request.headers().get(name).map_or(&[][..], HeaderValue::as_bytes);
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
        let request_id = match header(REQUEST_ID) {
            own if (1..=64).contains(&own.len()) && own.iter().all(is_plain) => bounded(own),
            _ => format!("{:016x}", RandomState::new().hash_one(())),
        };
        let entry = Self {
            log,
            started: Instant::now(),
            request_id,
            method: bounded(request.method().as_str().as_bytes()),
            path: bounded(request.uri().path().as_bytes()),
            user_agent: bounded(header(USER_AGENT)),
            caller: None,
            status: CLIENT_LEFT,
        };
        request
            .headers_mut()
            .extend(entry.request_id.parse().ok().map(|id| (Some(REQUEST_ID), id)));
        entry
    }

    pub fn request_id(&self) -> &str {
        &self.request_id
    }

    pub fn close(mut self, mut response: Response) -> Response {
        self.status = response.status().as_u16();
        response.headers_mut().extend(self.request_id.parse().ok().map(|id| (REQUEST_ID, id)));
        response
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Some(log) = &self.log else { return };
        let entry = json!({
            "ts": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            "method": self.method,
            "path": self.path,
            "status": self.status,
            "latency_us": self.started.elapsed().as_micros() as u64,
            "ua": self.user_agent,
            "request_id": self.request_id,
            "token": self.caller.as_ref().and_then(|caller| caller.token_name.as_ref()),
            "tenant": self.caller.as_ref().and_then(|caller| caller.tenant.as_ref()),
        });
        if let Err(error) = log.append(&format!("{entry}\n")) {
            tracing::error!("cannot write to the audit log: {error}");
        }
    }
}
