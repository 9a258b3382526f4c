//! A sandbox of a test's own.

use serde_json::{Value, json};

use crate::{Api, Reply, assert_fields, eventually, scaled};

/// Deleted when dropped.
pub struct Sandbox {
    api: Api,
    /// What its create call returned.
    pub info: Value,
}

impl Api {
    #[track_caller]
    pub fn fork_with(&self, request: Value) -> Vec<Sandbox> {
        let created = self.post("/v1/sandboxes", request).json(201);
        let adopt = |info: &Value| Sandbox { api: self.clone(), info: info.clone() };
        created.as_array().unwrap().iter().map(adopt).collect()
    }

    #[track_caller]
    pub fn fork_many(&self, tag: &str, count: usize) -> Vec<Sandbox> {
        let sandboxes = self.fork_with(json!({"snapshot_tag": tag, "n": count}));
        assert_eq!(sandboxes.len(), count);
        sandboxes
    }

    /// A sandbox that this daemon already has.
    #[track_caller]
    pub fn sandbox(&self, id: &str) -> Sandbox {
        Sandbox { api: self.clone(), info: self.get(&format!("/v1/sandboxes/{id}")).json(200) }
    }

    #[track_caller]
    pub fn fork(&self, tag: &str) -> Sandbox {
        self.fork_many(tag, 1).remove(0)
    }
}

impl Sandbox {
    pub fn id(&self) -> &str {
        self.info["id"].as_str().unwrap()
    }

    /// Its monitor's process on the host.
    pub fn pid(&self) -> u32 {
        self.info["pid"].as_u64().unwrap() as u32
    }

    pub fn path(&self) -> String {
        format!("/v1/sandboxes/{}", self.id())
    }

    pub fn api(&self) -> &Api {
        &self.api
    }

    pub fn get(&self, route: &str) -> Reply {
        self.api.get(format!("{}/{route}", self.path()).trim_end_matches('/'))
    }

    /// Posts to one of its routes, with a timeout that suits this host unless `body` has one.
    pub fn post(&self, verb: &str, mut body: Value) -> Reply {
        if ["exec", "eval", "cells"].contains(&verb) {
            body.as_object_mut().unwrap().entry("timeout_secs").or_insert(scaled(60).into());
        }
        self.api.post(&format!("{}/{verb}", self.path()), body)
    }

    #[track_caller]
    pub fn exec(&self, argv: &[&str]) -> Value {
        self.post("exec", json!({"args": argv})).json(200)
    }

    #[track_caller]
    pub fn eval(&self, code: &str) -> Value {
        self.post("eval", json!({"code": code})).json(200)
    }

    /// What a shell script printed, trimmed. It must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let reply = self.exec(&["sh", "-ec", script]);
        assert_fields!(reply, {"exit_code": 0});
        reply["stdout"].as_str().unwrap().trim().into()
    }

    /// The `repr` of Python code's last expression, or nothing. It must succeed.
    #[track_caller]
    pub fn python(&self, code: &str) -> String {
        let reply = self.eval(code);
        assert_fields!(reply, {"error": null});
        reply["result"].as_str().unwrap_or_default().into()
    }

    /// Takes its snapshot, and returns the tag.
    #[track_caller]
    pub fn branch(&self) -> String {
        self.branch_with(json!({}))
    }

    #[track_caller]
    pub fn branch_with(&self, request: Value) -> String {
        self.post("branch", request).json(201)["tag"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn rollback(&self, tag: &str) -> Value {
        self.post("rollback", json!({"tag": tag})).json(200)
    }

    /// The reply to a command that never ends by itself, and which `disturb` cuts short.
    pub fn during_a_long_command(&self, disturb: impl FnOnce()) -> Reply {
        std::thread::scope(|scope| {
            let endless = json!({"args": ["sh", "-c", "touch /tmp/begun; sleep 6000"]});
            let call = scope.spawn(|| self.post("exec", endless));
            eventually("the command runs", || self.exec(&["rm", "/tmp/begun"])["exit_code"] == 0);
            disturb();
            call.join().unwrap()
        })
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if std::net::TcpStream::connect(&self.api.address).is_ok() {
            self.api.delete(&self.path());
        }
    }
}
