//! The calls of forkd's REST API that the measures make, with their replies checked.

use std::fmt;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::host::time_limit;
use crate::http::Connection;
use crate::target::Target;

pub struct Client<'a> {
    target: &'a Target,
    connection: Connection,
}

/// The server has no such route.
#[derive(Debug)]
pub struct Unsupported;

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the server has no branch route")
    }
}

impl std::error::Error for Unsupported {}

impl<'a> Client<'a> {
    /// Makes one call, so that the server has accepted the connection before anything is timed.
    pub fn connect(target: &'a Target) -> Result<Self> {
        let mut client =
            Self { target, connection: Connection::open(target.address, time_limit(300))? };
        client.call("GET", "/healthz", None)?;
        Ok(client)
    }

    pub fn create(&mut self, tag: &str, count: usize) -> Result<Vec<String>> {
        let mut request = json!({"snapshot_tag": tag, "n": count});
        if self.target.needs_network_namespaces {
            request["per_child_netns"] = true.into();
        }
        let reply = self.call("POST", "/v1/sandboxes", Some(request))?;
        let sandboxes = reply.as_array().into_iter().flatten();
        let ids: Vec<_> = sandboxes.filter_map(|it| Some(it["id"].as_str()?.to_owned())).collect();
        ensure!(ids.len() == count, "asked for {count} sandboxes, and got {reply}");
        Ok(ids)
    }

    /// Gives the `repr` of a Python expression.
    pub fn eval(&mut self, id: &str, code: &str) -> Result<String> {
        let path = format!("/v1/sandboxes/{id}/eval");
        let reply = self.call("POST", &path, Some(json!({"code": code})))?;
        let result = reply["result"].as_str().filter(|_| reply["error"].is_null());
        Ok(result.with_context(|| format!("{code} gave {reply}"))?.to_owned())
    }

    pub fn expect(&mut self, id: &str, code: &str, expected: &str) -> Result<()> {
        let result = self.eval(id, code)?;
        ensure!(result == expected, "{code} gave {result}, not {expected}");
        Ok(())
    }

    pub fn exec(&mut self, id: &str, program: &str) -> Result<()> {
        let path = format!("/v1/sandboxes/{id}/exec");
        let reply = self.call("POST", &path, Some(json!({"args": [program]})))?;
        ensure!(reply["exit_code"] == 0, "{program} gave {reply}");
        Ok(())
    }

    pub fn delete(&mut self, id: &str) -> Result<()> {
        self.call("DELETE", &format!("/v1/sandboxes/{id}"), None).map(drop)
    }

    /// Makes a diff branch, and gives its pause in milliseconds.
    pub fn branch(&mut self, id: &str, tag: &str) -> Result<f64> {
        let path = format!("/v1/sandboxes/{id}/branch");
        let request = json!({"tag": tag, "mode": "diff"}).to_string();
        let reply = self.connection.send("POST", &path, &request)?;
        let body = String::from_utf8_lossy(&reply.body);
        if matches!(reply.status, 404 | 405 | 501) {
            // The route is missing only if the sandbox is not.
            self.call("GET", &format!("/v1/sandboxes/{id}"), None)?;
            return Err(Unsupported.into());
        }
        ensure!(reply.status == 201, "POST {path} gave {}: {body}", reply.status);
        let reply: Value = serde_json::from_str(&body)?;
        let pause =
            reply["pause_us"].as_f64().map(|micros| micros / 1000.0).or(reply["pause_ms"].as_f64());
        pause.with_context(|| format!("no pause_ms in {body}"))
    }

    /// warmfork only: the paths of a snapshot's files that have one of these roles, once it is durable.
    pub fn files(&mut self, tag: &str, roles: &[&str]) -> Result<Vec<String>> {
        self.call("POST", &format!("/v1/snapshots/{tag}/sync"), None)?;
        let info = self.call("GET", &format!("/v1/snapshots/{tag}/info"), None)?;
        let files = info["files"].as_array().into_iter().flatten();
        let chosen = files.filter(|file| roles.iter().any(|role| file["role"] == *role));
        chosen.map(|file| Ok(file["path"].as_str().context("a file has no path")?.into())).collect()
    }

    /// warmfork only: the milliseconds that all its forks so far have spent on restores, resumes and renewals.
    pub fn fork_phases(&mut self) -> Result<[f64; 3]> {
        let metrics = String::from_utf8(self.connection.send("GET", "/metrics", "")?.body)?;
        let sums = || metrics.lines().filter(|line| line.starts_with("warmfork_fork_seconds_sum"));
        Ok(["phase=\"restore\"", "phase=\"resume\"", "phase=\"renew\""].map(|label| {
            let seconds = sums()
                .filter(|line| line.contains(label))
                .filter_map(|line| line.rsplit(' ').next());
            seconds.flat_map(str::parse::<f64>).sum::<f64>() * 1000.0
        }))
    }

    pub fn delete_snapshot(&mut self, tag: &str) -> Result<()> {
        self.call("DELETE", &format!("/v1/snapshots/{tag}"), None).map(drop)
    }

    pub fn call(&mut self, method: &str, path: &str, body: Option<Value>) -> Result<Value> {
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        let reply = self
            .connection
            .send(method, path, &body)
            .with_context(|| format!("{method} {path}"))?;
        let text = String::from_utf8_lossy(&reply.body);
        ensure!(reply.status / 100 == 2, "{method} {path} gave {}: {text}", reply.status);
        if text.is_empty() { Ok(Value::Null) } else { Ok(serde_json::from_str(&text)?) }
    }
}
