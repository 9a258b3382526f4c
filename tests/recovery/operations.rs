//! Requests that may be cut short, and what must hold after each whether or not it was answered.

use serde_json::{Value, json};
use warmfork_snapshots::{Dependents, Store};
use warmfork_tests::{Api, Sandbox, assert_fields};

use super::{Site, delete_sandboxes, listed};

const MADE: &str = "made";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    Create,
    Branch,
    Pause,
    Resume,
    Rollback,
    Build,
    Delete,
    Collect,
}

use Operation::*;

impl Operation {
    /// Those that are also cut short on a full disk, and by a power cut.
    #[allow(dead_code, reason = "only the lab can do either")]
    pub const BASIC: [Self; 5] = [Branch, Build, Create, Delete, Collect];

    pub fn all(site: &Site) -> &'static [Self] {
        match site.is_microvm {
            true => &[Create, Branch, Pause, Resume, Rollback, Build, Delete, Collect],
            false => &[Create, Build, Delete, Collect],
        }
    }

    /// Returns the id of a sandbox with changes to its memory and its disk.
    pub fn prepare(self, site: &Site, api: &Api) -> String {
        let source = std::mem::ManuallyDrop::new(api.fork(site.tag));
        mark(&source, "first");
        match self {
            Resume => drop(source.post("pause", json!({})).json(200)),
            Collect if site.is_microvm => {
                // Not of the source, which would keep its files from being collected.
                let other = api.fork(site.tag);
                mark(&other, "first");
                other.branch_with(json!({"tag": MADE, "durable": true}));
            }
            Collect => assert!(Build.send(site, api, "")),
            _ => {}
        }
        source.id().into()
    }

    /// Returns whether it was acknowledged.
    pub fn send(self, site: &Site, api: &Api, source: &str) -> bool {
        let path = format!("/v1/sandboxes/{source}");
        // No earlier build has this step.
        let recipe = format!(
            "base = '{}'\n[[step]]\nrun = 'echo built > /built # {}'",
            site.tag,
            fastrand::u64(..)
        );
        let (method, route, body) = match self {
            Create => (
                "POST",
                "/v1/sandboxes".into(),
                json!({"snapshot_tag": site.tag, "n": 2, "per_child_netns": true}),
            ),
            Branch => ("POST", format!("{path}/branch"), json!({"tag": MADE, "durable": true})),
            Pause => ("POST", format!("{path}/pause"), json!({})),
            Resume => ("POST", format!("{path}/resume"), json!({})),
            Rollback => ("POST", format!("{path}/rollback"), json!({"tag": site.tag})),
            Build => ("POST", "/v1/builds".into(), json!({"tag": MADE, "recipe": recipe})),
            Delete => ("DELETE", path, Value::Null),
            Collect => ("DELETE", format!("/v1/snapshots/{MADE}"), Value::Null),
        };
        let reply = api.try_send(method, &route, &body);
        if self != Build {
            return reply.starts_with("HTTP/1.1 2");
        }
        let body = reply.split_once("\r\n\r\n").and_then(|it| serde_json::from_str(it.1).ok());
        let build: Value = body.unwrap_or_default();
        let route = format!("/v1/builds/{}", build["id"].as_str().unwrap_or("none"));
        api.try_send("GET", &format!("{route}/log?follow=true"), &Value::Null);
        api.try_send("GET", &route, &Value::Null).contains(r#""status":"succeeded""#)
    }

    pub fn check(self, site: &Site, api: &Api, source: &str, was_answered: bool) {
        let mut others = listed(api, "/v1/sandboxes");
        let own = others.extract_if(.., |info| info["id"] == source).next().unwrap_or_default();
        let counts: &[usize] = match (self, was_answered) {
            (Create, true) => &[2],
            (Create, false) => &[0, 2],
            _ => &[0],
        };
        assert!(counts.contains(&others.len()), "{others:?}");
        for info in others {
            assert_eq!(api.sandbox(info["id"].as_str().unwrap()).python("6 * 7"), "42");
        }
        let statuses: &[&str] = match (self, was_answered) {
            (Delete, true) => &["gone"],
            (Delete, false) => &["gone", "lost", "running"],
            (Pause, true) => &["paused"],
            (Pause | Resume, false) => &["paused", "running"],
            _ => &["running"],
        };
        assert!(statuses.contains(&own["status"].as_str().unwrap_or("gone")), "{own}");
        self.check_snapshot(api, was_answered);
        if self != Delete {
            self.check_source(site, &api.sandbox(source), was_answered);
        }
    }

    pub fn check_snapshot(self, api: &Api, was_answered: bool) {
        let made = listed(api, "/v1/snapshots").into_iter().find(|it| it["tag"] == MADE);
        if was_answered {
            assert_eq!(made.is_some(), matches!(self, Branch | Build), "{made:?}");
        }
        let Some(made) = made else { return };
        assert_fields!(made, {"bootable": true});
        let child = api.fork(MADE);
        match made["branched_from"].is_null() {
            true => assert_eq!(child.sh("cat /built"), "built"),
            false => assert_eq!(marks(&child), ["first"]),
        }
    }

    fn check_source(self, site: &Site, source: &Sandbox, was_answered: bool) {
        if source.info["status"] == "paused" {
            source.post("resume", json!({})).json(200);
        }
        let mut expected = marks(source);
        match (self, was_answered) {
            (Rollback, true) => assert!(expected.is_empty()),
            (Rollback, false) if expected.is_empty() => {}
            _ => assert_eq!(expected, ["first"]),
        }
        if site.is_microvm && matches!(self, Branch | Pause | Resume | Rollback | Collect) {
            // The next branch lacks nothing that the one cut short had taken.
            mark(source, "second");
            expected.push("second".into());
            source.branch_with(json!({"tag": "next"}));
            assert_eq!(marks(&source.api().fork("next")), expected);
        }
    }
}

pub fn clear(site: &Site, api: &Api) {
    delete_sandboxes(api);
    for tag in ["next", MADE] {
        let deleted = api.delete(&format!("/v1/snapshots/{tag}"));
        assert!([204, 404].contains(&deleted.status), "{}", deleted.text);
    }
    // The steps that a killed build had finished are kept for the next.
    let store = Store::open(site.data_dir).unwrap();
    let own_stages = store.summary(site.tag).unwrap().origin.stages;
    for tag in store.tags().unwrap().iter().filter(|tag| tag.starts_with(".stage-")) {
        if store.summary(tag).unwrap().origin.stages.iter().any(|key| !own_stages.contains(key)) {
            store.delete(tag, Dependents::Unlink).unwrap();
        }
    }
}

/// Writes to pages and to blocks that nothing touches again.
fn mark(sandbox: &Sandbox, name: &str) {
    sandbox.python(&format!(
        "import os\nglobals().setdefault('marks', {{}})['{name}'] = data = os.urandom(1 << 20)\n\
         with open('/srv/{name}', 'wb') as file: file.write(data); os.fsync(file)"
    ));
}

/// Those whose bytes in memory are the same as on the disk.
pub fn marks(sandbox: &Sandbox) -> Vec<String> {
    let found = sandbox.python(
        "import os\ndef stored(name):\n  with open('/srv/' + name, 'rb') as file:\n    \
         os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED); return file.read()\n\
         ' '.join(name if stored(name) == data else 'damaged' for name, data in globals().get('marks', {}).items())",
    );
    found.trim_matches('\'').split_whitespace().map(String::from).collect()
}
