//! A test's fleet.

use std::cell::Cell;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use warmfork_tests::{Api, Daemon, Sandbox, eventually, scratch, variable, warmfork};

use crate::network::{Host, ROUTER};
use crate::services::{Etcd, Store, make_certificates};

pub const ADMIN: &str = "an-admins-token-0123456789";
pub const TENANT: &str = "a-tenants-token-0123456789";
pub const RUNNER: &str = "a-runners-token-0123456789";
/// For tests that wait for a lease to end, or for the collector.
pub const SHORT_LEASE: &str = "--lease-secs=5";

pub struct World {
    pub etcd: Etcd,
    pub store: Store,
    hosts: Cell<usize>,
    folder: TempDir,
}

/// A daemon on a host of its own. As an [`Api`], it is called with an admin's token.
pub struct Worker {
    pub name: String,
    pub data_dir: PathBuf,
    pub command: Command,
    daemon: Option<Daemon>,
    api: Api,
    pub host: Host,
}

impl World {
    pub fn new() -> Self {
        let folder = scratch();
        make_certificates(folder.path());
        let access = format!(
            "tokens.admin = {{token = '{ADMIN}', role = 'admin'}}\n\
             tokens.runner = {{token = '{RUNNER}', role = 'run'}}\n\
             tokens.lab = {{token = '{TENANT}', role = 'build', tenant = 'lab'}}\n\
             tenants.lab = {{sandboxes = 5, storage_mib = 1000}}\n"
        );
        std::fs::write(folder.path().join("access.toml"), access).unwrap();
        Self {
            store: Store::new(folder.path()),
            etcd: Etcd::new(folder.path()),
            hosts: 0.into(),
            folder,
        }
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn three(&self, flags: &[&str]) -> [Worker; 3] {
        ["a", "b", "c"].map(|name| self.worker(name, flags))
    }

    pub fn worker(&self, name: &str, flags: &[&str]) -> Worker {
        let mut worker = self.unstarted("main", name, flags);
        worker.start();
        worker
    }

    pub fn unstarted(&self, fleet: &str, name: &str, flags: &[&str]) -> Worker {
        self.hosts.set(self.hosts.get() + 1);
        let (host, data_dir) = (
            Host::new(self.hosts.get()),
            self.folder().join(format!("worker-{}", self.hosts.get())),
        );
        let address = format!("{}:8889", host.address);
        let mut serve = self.command(
            &data_dir,
            &["serve", "--bind", &address, "--access-file=access.toml", "--keep-secs=60"],
        );
        serve.args(flags).envs(Store::variables()).envs([
            ("WARMFORK_CLUSTER", &*format!("etcd://{ROUTER}:2379/{fleet}")),
            ("WARMFORK_OBJECT_STORE", &self.store.url(fleet)),
            ("WARMFORK_WORKER_NAME", name),
            ("WARMFORK_CLUSTER_CA", "ca.pem"),
            ("WARMFORK_CLUSTER_CERT", "worker.pem"),
            ("WARMFORK_CLUSTER_KEY", "worker.key"),
        ]);
        let mut command = host.running(&serve);
        command.current_dir(self.folder());
        let api = Api { address, headers: Vec::new() }.bearing(ADMIN);
        Worker { name: name.into(), data_dir, command, daemon: None, api, host }
    }

    /// It shares no cache with any other data folder.
    pub fn command(&self, data_dir: &Path, arguments: &[&str]) -> Command {
        let mut command = warmfork(data_dir, arguments);
        command
            .env("WARMFORK_MIN_ISOLATION", "process")
            .env("WARMFORK_CACHE_DIR", data_dir.with_extension("cache"));
        for name in ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"] {
            command.env_remove(name);
        }
        command
    }
}

impl Deref for Worker {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Worker {
    pub fn start(&mut self) {
        self.daemon = Some(Daemon::start(&mut self.command));
    }

    pub fn stop(&mut self, how: Signal) {
        self.daemon.take().unwrap().stop(how);
    }

    /// For one that ends by itself.
    pub fn wait(&mut self) {
        eventually("it has ended", || self.state() == 'Z');
        self.daemon.take().unwrap().wait();
    }

    /// As `ps` shows it.
    pub fn state(&self) -> char {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid())).unwrap();
        stat.rsplit_once(") ").unwrap().1.chars().next().unwrap()
    }

    pub fn pid(&self) -> u32 {
        self.daemon.as_ref().unwrap().pid()
    }

    pub fn log(&self) -> String {
        self.daemon.as_ref().map(Daemon::log).unwrap_or_default()
    }

    /// Its API, with every request kept on this worker.
    pub fn pinned(&self) -> Api {
        self.with(&format!("Warmfork-Worker: {}", self.name))
    }

    pub fn bearing_only(&self, token: &str) -> Api {
        Api { address: self.address.clone(), headers: Vec::new() }.bearing(token)
    }

    /// What `/v1/workers` says of it.
    pub fn status(&self) -> Value {
        listed(self, "/v1/workers").into_iter().find(|it| it["name"] == *self.name).unwrap()
    }

    /// From peers, and from the store.
    pub fn downloaded(&self) -> [u64; 2] {
        let status = self.status();
        ["bytes_from_peers", "bytes_from_store"].map(|name| status[name].as_u64().unwrap())
    }

    pub fn sees(&self, count: usize) {
        eventually("it knows the workers", || listed(self, "/v1/workers").len() == count);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if std::thread::panicking() {
            // One that a test has stopped could not end.
            self.daemon.iter().for_each(|daemon| {
                _ = Command::new("kill").args(["-CONT", &daemon.pid().to_string()]).status()
            });
            eprintln!("== {}\n{}", self.name, self.log());
        }
    }
}

pub fn listed(api: &Api, path: &str) -> Vec<Value> {
    serde_json::from_value(api.get(path).json(200)).unwrap()
}

pub fn field(objects: &[Value], name: &str) -> Vec<String> {
    objects.iter().map(|it| it[name].as_str().unwrap().into()).collect()
}

pub fn busybox() -> String {
    format!("oci:{}:busybox", variable("WARMFORK_TEST_IMAGES"))
}

/// Builds a recipe, and gives the build as it ended.
pub fn try_build(api: &Api, tag: &str, recipe: &str) -> Value {
    let request = json!({"tag": tag, "rung": "forkserver", "recipe": recipe, "replace": true});
    let route =
        format!("/v1/builds/{}", api.post("/v1/builds", request).json(202)["id"].as_str().unwrap());
    api.get(&format!("{route}/log?follow=true"));
    api.get(&route).json(200)
}

#[track_caller]
pub fn build(api: &Api, tag: &str, recipe: &str) -> Value {
    let build = try_build(api, tag, recipe);
    assert_eq!(build["status"], "succeeded", "{build}");
    build["snapshot"].clone()
}

/// Of busybox, with 128 MiB.
#[track_caller]
pub fn build_base(api: &Api, tag: &str) -> Value {
    build(api, tag, &format!("image = '{}'\nlanguage = 'none'\nmemory_mib = 128", busybox()))
}

/// Adds that many random MiB to `base`, in a file that is named as the tag.
#[track_caller]
pub fn build_layer(api: &Api, (base, tag): (&str, &str), mib: u32) -> Value {
    let step = format!(
        "head -c {} /dev/urandom > /{tag}; md5sum /{tag} > /{tag}.md5 # {}",
        mib << 20,
        fastrand::u64(..)
    );
    build(api, tag, &format!("base = '{base}'\n[[step]]\nrun = '{step}'"))
}

#[track_caller]
pub fn check_layer(sandbox: &Sandbox, tag: &str) {
    assert_eq!(sandbox.sh(&format!("md5sum -c /{tag}.md5")), format!("/{tag}: OK"));
}

#[track_caller]
pub fn sync(api: &Api, tag: &str) {
    assert_eq!(
        api.post(&format!("/v1/snapshots/{tag}/sync"), json!({})).json(200)["durable"],
        true
    );
}
