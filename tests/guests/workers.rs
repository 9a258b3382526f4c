//! A fleet for tests of microVMs: a real etcd, and a folder as its store.

use std::fs;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;
use warmfork_snapshots::{Dependents, Naming, Origin, Store};
use warmfork_tests::{Api, Daemon, eventually, scaled, scratch, tool, variable};

use crate::building::{test_image, text};
use crate::world::World;

pub fn lease() -> Duration {
    Duration::from_secs(scaled(2).max(5))
}

/// The tag of a snapshot of busybox, with 128 MiB.
pub fn busybox(world: &World) -> String {
    let build = || {
        let tag = world.tag("fleets");
        let request = json!({"tag": tag, "image": test_image("busybox"), "engine": world.engine, "memory_mib": 128, "vcpus": 1});
        world.daemon().post("/v1/snapshots", request).json(201);
        tag
    };
    world.snapshot("fleets", build).0
}

/// A figure of `/v1/workers`.
pub fn figure(api: &Api, worker: &str, name: &str) -> u64 {
    let workers = api.get("/v1/workers").json(200);
    workers.as_array().unwrap().iter().find(|it| it["name"] == worker).unwrap()[name]
        .as_u64()
        .unwrap()
}

pub struct Fleet {
    etcd: Child,
    pub address: String,
    folder: TempDir,
}

impl Fleet {
    pub fn new() -> Self {
        let ports = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [address, peer] = ports.map(|port| port.local_addr().unwrap().to_string());
        let words = format!(
            "--listen-client-urls http://{address} --advertise-client-urls http://{address} --listen-peer-urls http://{peer}"
        );
        let (folder, mut etcd) = (scratch(), Command::new(variable("WARMFORK_TEST_ETCD")));
        etcd.env_clear().args(words.split(' ')).current_dir(folder.path()).stderr(Stdio::null());
        fs::create_dir(folder.path().join("store")).unwrap();
        let probe = Api { address: address.clone(), headers: Vec::new() };
        let fleet = Self { etcd: etcd.spawn().unwrap(), address, folder };
        eventually("etcd answers", || {
            probe.try_send("POST", "/v3/kv/range", &json!({"key": "AA=="})).contains("revision")
        });
        fleet
    }

    pub fn worker(&self, name: &str, etcd: &str) -> Daemon {
        Daemon::start(&mut self.command(name, etcd))
    }

    pub fn command(&self, name: &str, etcd: &str) -> Command {
        let mut serve = Daemon::command(&self.folder.path().join(name));
        serve.args(["--cluster", &format!("etcd://{etcd}"), "--worker-name", name]);
        serve.args(["--object-store", &format!("file://{}/store", text(self.folder.path()))]);
        serve.arg(format!("--lease-secs={}", lease().as_secs()));
        serve
    }

    pub fn data_dir(&self, worker: &str) -> PathBuf {
        self.folder.path().join(worker)
    }

    /// Gives a worker that has yet to start a copy of `tag`, as `base`.
    pub fn seed(&self, worker: &str, world: &World, tag: &str) {
        world.copy_snapshot(tag, &self.data_dir(worker));
        let store = Store::open(&self.data_dir(worker)).unwrap();
        let (snapshot, others) = (store.snapshot(tag).unwrap(), store.tags().unwrap());
        others.iter().for_each(|tag| drop(store.delete(tag, Dependents::Unlink).unwrap()));
        let described = (Origin::default(), snapshot.summary.machine.clone());
        store.derive(&Naming::durable("base"), &snapshot, described, None).unwrap();
    }

    /// The files in the store whose paths hold `part`.
    pub fn objects(&self, part: &str) -> usize {
        let found = tool(
            "find",
            &[text(&self.folder.path().join("store")), "-type", "f", "-ignore_readdir_race"],
        );
        found.lines().filter(|path| path.contains(part)).count()
    }

    /// While a file stands in its place, nothing can be read or written.
    pub fn set_store_away(&self, is_away: bool) {
        let [store, aside] = ["store", "aside"].map(|name| self.folder.path().join(name));
        if is_away {
            fs::rename(&store, aside).and_then(|()| fs::write(store, "")).unwrap();
        } else {
            fs::remove_file(&store).and_then(|()| fs::rename(aside, store)).unwrap();
        }
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        let _ = self.etcd.kill().and_then(|()| self.etcd.wait());
    }
}

/// A way to etcd that can be cut.
pub struct Link {
    pub address: String,
    /// `None` while it is cut.
    open: Arc<Mutex<Option<Vec<TcpStream>>>>,
}

impl Link {
    pub fn to(etcd: &str) -> Self {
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

    pub fn set_cut(&self, is_cut: bool) {
        let before = std::mem::replace(&mut *self.open.lock().unwrap(), (!is_cut).then(Vec::new));
        before.iter().flatten().for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
    }
}

/// Shows workers' logs if the test fails.
pub struct Witness<'a>(pub [&'a Daemon; 2]);

impl Drop for Witness<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.iter().for_each(|worker| eprintln!("{}", worker.log()));
        }
    }
}
