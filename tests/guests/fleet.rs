//! MicroVMs on two workers, whose store is a folder. `tests/fleet` has all that needs no guest.

use std::mem::ManuallyDrop;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;
use warmfork_tests::{Api, Daemon, assert_fields, eventually, is_alive, scaled, scratch, variable};

use crate::building::{test_image, text};
use crate::world::World;

const LEASE_SECS: u64 = 2;

struct Fleet {
    etcd: Child,
    address: String,
    folder: TempDir,
}

impl Fleet {
    fn new() -> Self {
        let ports = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [address, peer] = ports.map(|port| port.local_addr().unwrap().to_string());
        let words = format!(
            "--listen-client-urls http://{address} --advertise-client-urls http://{address} --listen-peer-urls http://{peer}"
        );
        let (folder, mut etcd) = (scratch(), Command::new(variable("WARMFORK_TEST_ETCD")));
        etcd.env_clear().args(words.split(' ')).current_dir(folder.path()).stderr(Stdio::null());
        std::fs::create_dir(folder.path().join("store")).unwrap();
        let probe = Api { address: address.clone(), headers: Vec::new() };
        let fleet = Self { etcd: etcd.spawn().unwrap(), address, folder };
        eventually("etcd answers", || {
            probe.try_send("POST", "/v3/kv/range", &json!({"key": "AA=="})).contains("revision")
        });
        fleet
    }

    fn worker(&self, name: &str, etcd: &str) -> Daemon {
        let mut serve = Daemon::command(&self.folder.path().join(name));
        serve.args(["--cluster", &format!("etcd://{etcd}"), "--worker-name", name]);
        serve.args(["--object-store", &format!("file://{}/store", text(self.folder.path()))]);
        Daemon::start(serve.arg(format!("--lease-secs={}", scaled(LEASE_SECS).max(5))))
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        let _ = self.etcd.kill().and_then(|()| self.etcd.wait());
    }
}

/// A way to etcd that can be cut.
struct Link {
    address: String,
    /// `None` while it is cut.
    open: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Link {
    fn to(etcd: &str) -> Self {
        let (listener, etcd) = (TcpListener::bind("127.0.0.1:0").unwrap(), etcd.to_owned());
        let link = Self {
            address: listener.local_addr().unwrap().to_string(),
            open: Arc::new(Some(Vec::new()).into()),
        };
        let open = link.open.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let (Some(open), Ok(far)) = (&mut *open.lock().unwrap(), TcpStream::connect(&etcd))
                else {
                    continue;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let [mut from, mut to] = [from, to].map(|it| it.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    std::thread::spawn(move || {
                        (std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))
                    });
                }
                open.push(near);
            }
        });
        link
    }

    fn set_cut(&self, is_cut: bool) {
        let before = std::mem::replace(&mut *self.open.lock().unwrap(), (!is_cut).then(Vec::new));
        before.iter().flatten().for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
    }
}

/// Shows workers' logs if the test fails.
struct Witness<'a>([&'a Daemon; 2]);

impl Drop for Witness<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.iter().for_each(|worker| eprintln!("{}", worker.log()));
        }
    }
}

fn build_base(worker: &Daemon, world: &World) {
    let base = json!({"tag": "base", "image": test_image("busybox"), "engine": world.engine, "memory_mib": 128, "vcpus": 1});
    worker.post("/v1/snapshots", base).json(201);
}

pub fn a_branch_is_forked_on_another_worker_and_outlives_its_own(world: &World) {
    let fleet = Fleet::new();
    let [a, b] = ["a", "b"].map(|name| fleet.worker(name, &fleet.address));
    build_base(&a, world);
    let source =
        b.fork_with(json!({"snapshot_tag": "base", "limits": {"processes": 50}})).remove(0);
    assert_fields!(source.info, {"worker": "a", "engine": world.engine});
    source.sh("echo disk > /on-disk; echo memory > /dev/shm/in-memory");
    source.branch_with(json!({"tag": "step", "mode": "diff", "parent_tag": "base"}));
    source.post("branch", json!({"tag": "base"})).refuses(409, "snapshot_exists", "base");
    b.delete("/v1/snapshots/base").refuses(409, "snapshot_has_dependents", "step");

    let child = a.with("Warmfork-Worker: b").fork("step");
    assert_fields!(child.info, {"worker": "b", "limits": source.info["limits"]});
    assert_eq!(child.sh("cat /on-disk /dev/shm/in-memory; echo later >> /on-disk"), "disk\nmemory");
    let branch = json!({"tag": "next", "mode": "diff", "parent_tag": "step", "durable": true});
    assert_fields!(child.post("branch", branch).json(201), {"durable": true, "parent_tag": "step"});
    assert_fields!(a.get("/v1/snapshots/next/info").json(200), {"ancestors": ["base", "step"]});
    let orphan = child.path();
    std::mem::forget(child);

    // Its last layers can now come only from the store.
    drop(b);
    let source = a.sandbox(ManuallyDrop::new(source).id());
    source.rollback("next");
    assert_eq!(source.sh("cat /on-disk /dev/shm/in-memory"), "disk\nlater\nmemory");
    a.post(&format!("{orphan}/ping"), json!({})).refuses(500, "sandbox_lost", "left the fleet");
    a.delete("/v1/snapshots/base?cascade=true").json(204);
    assert_eq!(a.get("/v1/snapshots").json(200), json!([]));
}

pub fn a_sandbox_is_restored_once_and_drained_whole(world: &World) {
    let fleet = Fleet::new();
    let links = [(); 2].map(|()| Link::to(&fleet.address));
    let (a, b) = (fleet.worker("a", &links[0].address), fleet.worker("b", &links[1].address));
    let _witness = Witness([&a, &b]);
    build_base(&a, world);
    let request = json!({"snapshot_tag": "base", "checkpoint_secs": scaled(1), "labels": {"agent": "1"}, "ports": [80]});
    let own = ManuallyDrop::new(a.fork_with(request).remove(0));
    let sandbox = b.sandbox(own.id());
    sandbox.sh("echo disk > /on-disk; echo memory > /dev/shm/in-memory; sleep 6000 >/dev/null 2>&1 & echo $! > /pid");
    let read = "cat /on-disk /dev/shm/in-memory; kill -0 $(cat /pid); hostname";
    let state = sandbox.sh(read);
    let checkpoint = format!("/v1/snapshots/checkpoint-{}/info", own.id());
    eventually("a checkpoint is durable", || b.get(&checkpoint).text.contains(r#""durable":true"#));
    let first = b.get(&checkpoint).json(200)["digest"].clone();
    eventually("the next is", || {
        let now = b.get(&checkpoint).json(200);
        now["durable"] == true && now["digest"] != first
    });

    // With etcd away for all, it runs on.
    links.iter().for_each(|link| link.set_cut(true));
    std::thread::sleep(Duration::from_secs(scaled(LEASE_SECS).max(5)));
    assert_eq!((sandbox.sh(read), is_alive(own.pid())), (state.clone(), true));
    sandbox.sh("echo undone >> /on-disk");

    links[1].set_cut(false);
    let on_b = b.with("Warmfork-Worker: b");
    eventually("it is restored, unasked", || on_b.get("/v1/sandboxes").text.contains("running"));
    assert!(!is_alive(own.pid()));
    a.post(&format!("{}/resume", own.path()), json!({})).refuses(503, "unavailable", "cut off");
    let restored = sandbox.get("").json(200);
    assert_fields!(restored, {"worker": "b", "labels": {"agent": "1"}, "machine_id": own.info["machine_id"]});
    assert_fields!(restored["restored"], {"lost_worker": "a", "count": 1});
    assert_eq!((sandbox.sh(read), &restored["ports"][0]["port"]), (state.clone(), &json!(80)));

    links[0].set_cut(false);
    let on_a = a.with("Warmfork-Worker: a");
    eventually("the old copy is ended", || on_a.get("/v1/sandboxes").json(200) == json!([]));
    eventually("both are workers", || {
        b.get("/v1/workers").json(200).as_array().unwrap().len() == 2
    });
    let paused = on_b.fork("base");
    paused.sh("echo kept > /mark");
    paused.post("pause", json!({})).json(200);
    let secretive = on_b
        .fork_with(json!({"snapshot_tag": "base", "env": {"KEY": {"value": "v", "secret": true}}}));
    sandbox.sh("echo latest >> /dev/shm/in-memory");

    let drained = a.post("/v1/workers/b/drain", json!({})).json(200);
    assert_fields!(drained, {"moved": [own.id(), paused.id()], "uploads": 0});
    assert!(drained["left"][secretive[0].id()].as_str().unwrap().contains("secrets"));
    assert_fields!(sandbox.get("").json(200), {"worker": "a", "status": "running", "restored": restored["restored"]});
    assert_eq!(sandbox.sh(read), state.replace("memory", "memory\nlatest"));
    assert_fields!(paused.get("").json(200), {"worker": "a", "status": "paused"});
    paused.post("resume", json!({})).json(200);
    assert_eq!(paused.sh("cat /mark"), "kept");
    drop(sandbox);
    eventually("no checkpoint is left", || !a.get("/v1/snapshots").text.contains("checkpoint"));
}
