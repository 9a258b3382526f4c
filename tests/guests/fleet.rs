//! MicroVMs on two workers, whose store is a folder. `tests/fleet` has all that needs no guest.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};

use serde_json::json;
use warmfork_tests::{Api, Daemon, assert_fields, eventually, scaled, scratch, variable};

use crate::building::{test_image, text};
use crate::world::World;

struct Etcd(Child);

impl Drop for Etcd {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn a_branch_is_forked_on_another_worker_and_outlives_its_own(world: &World) {
    let (folder, store) = (scratch(), scratch());
    let ports = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [address, peer] = ports.map(|port| port.local_addr().unwrap().to_string());
    let words = format!(
        "--listen-client-urls http://{address} --advertise-client-urls http://{address} --listen-peer-urls http://{peer}"
    );
    let mut etcd = Command::new(variable("WARMFORK_TEST_ETCD"));
    etcd.env_clear().args(words.split(' ')).current_dir(folder.path()).stderr(Stdio::null());
    let (_etcd, probe) =
        (Etcd(etcd.spawn().unwrap()), Api { address: address.clone(), headers: Vec::new() });
    eventually("etcd answers", || {
        probe.try_send("POST", "/v3/kv/range", &json!({"key": "AA=="})).contains("revision")
    });
    let worker = |name: &str| {
        let mut serve = Daemon::command(&folder.path().join(name));
        serve.args(["--cluster", &format!("etcd://{address}"), "--worker-name", name]);
        serve.args(["--object-store", &format!("file://{}", text(store.path()))]);
        Daemon::start(serve.arg(format!("--lease-secs={}", scaled(3))))
    };

    let (a, b) = (worker("a"), worker("b"));
    let base = json!({"tag": "base", "image": test_image("busybox"), "engine": world.engine, "memory_mib": 128, "vcpus": 1});
    a.post("/v1/snapshots", base).json(201);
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
    let source = a.sandbox(std::mem::ManuallyDrop::new(source).id());
    source.rollback("next");
    assert_eq!(source.sh("cat /on-disk /dev/shm/in-memory"), "disk\nlater\nmemory");
    a.post(&format!("{orphan}/ping"), json!({})).refuses(500, "sandbox_lost", "left the fleet");
    a.delete("/v1/snapshots/base?cascade=true").json(204);
    assert_eq!(a.get("/v1/snapshots").json(200), json!([]));
}
