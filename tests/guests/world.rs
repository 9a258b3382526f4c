//! What tests share: one data folder, one daemon, and snapshots that are each warmed once.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::time::Instant;

use serde_json::{Value, json};
use tempfile::TempDir;
use warmfork_rootfs::Cache;
use warmfork_snapshots::{Dependents, Store};
use warmfork_tests::{
    Daemon, Finish, Footprint, Sandbox, eventually, scratch, size, tool, warmfork,
};

use crate::building::Workshop;
pub use crate::building::text;
use crate::recovery::Site;

pub struct World {
    pub engine: &'static str,
    host: Rc<Host>,
    snapshots: RefCell<HashMap<&'static str, (String, Instant)>>,
    is_on_xfs: bool,
    on_xfs: OnceCell<Box<World>>,
    site: OnceCell<TempDir>,
}

struct Host {
    daemon: OnceCell<Daemon>,
    data_dir: PathBuf,
    _folder: TempDir,
}

/// Unwinds a test that cannot run here, with the reason.
pub struct Skip(pub &'static str);

pub fn skip_unless(possible: bool, reason: &'static str) {
    if !possible {
        std::panic::resume_unwind(Box::new(Skip(reason)));
    }
}

pub fn needs_root() {
    skip_unless(rustix::process::geteuid().is_root(), "it needs root");
}

pub fn is_in_lab() -> bool {
    std::env::var_os("WARMFORK_IN_LAB").is_some()
}

pub fn needs_the_lab() {
    skip_unless(is_in_lab(), "it needs the lab's known settings, and changes them");
}

impl World {
    pub fn for_engines<const N: usize>(engines: [&'static str; N]) -> [Self; N] {
        let folder = scratch();
        // Longer than the path of a Unix socket may be.
        let data_dir = folder.path().join("a data folder with a long name".repeat(4));
        let host = Rc::new(Host { daemon: OnceCell::new(), data_dir, _folder: folder });
        engines.map(|engine| Self::new(engine, host.clone()))
    }

    fn new(engine: &'static str, host: Rc<Host>) -> Self {
        Self {
            engine,
            host,
            snapshots: RefCell::default(),
            is_on_xfs: false,
            on_xfs: OnceCell::new(),
            site: OnceCell::new(),
        }
    }

    /// Another data folder and daemon, on a filesystem with reflinks, with the default snapshot.
    pub fn on_xfs(&self) -> &Self {
        let xfs = std::env::var("WARMFORK_TEST_XFS_DIR");
        skip_unless(xfs.is_ok(), "WARMFORK_TEST_XFS_DIR names no folder with reflinks");
        self.on_xfs.get_or_init(|| {
            let folder = tempfile::tempdir_in(xfs.unwrap()).unwrap();
            let data_dir = folder.path().to_owned();
            self.copy_snapshot(&self.python(), &data_dir);
            let host = Host { daemon: OnceCell::new(), data_dir, _folder: folder };
            let world = Self { is_on_xfs: true, ..Self::new(self.engine, host.into()) };
            world.snapshot("python", || self.python());
            world.into()
        })
    }

    /// Why this engine cannot be tested, if it cannot.
    pub fn absence(&self) -> Option<&'static str> {
        (self.engine == "firecracker" && firecracker().is_none())
            .then_some("Firecracker is neither on PATH nor in WARMFORK_FIRECRACKER")
    }

    pub fn data_dir(&self) -> &Path {
        &self.host.data_dir
    }

    pub fn daemon(&self) -> &Daemon {
        self.host.daemon.get_or_init(|| {
            let (name, secret) = crate::conformance::SECRET_VARIABLE;
            // Some tests fill the disk, to see work fail midway.
            let mut command = Daemon::command(self.data_dir());
            Daemon::start(command.env(name, secret).env("WARMFORK_MIN_FREE_DISK_MIB", "0"))
        })
    }

    /// The command line, on this engine.
    pub fn warmfork(&self, arguments: &[&str]) -> Command {
        let mut command = warmfork(self.data_dir(), arguments);
        command.env("WARMFORK_ENGINE", self.engine);
        command
    }

    /// The tag of the snapshot that `make` gives, and when it did. It is called once for `name`.
    pub fn snapshot(&self, name: &'static str, make: impl FnOnce() -> String) -> (String, Instant) {
        if !self.snapshots.borrow().contains_key(name) {
            let made = (make(), Instant::now());
            self.snapshots.borrow_mut().insert(name, made);
        }
        self.snapshots.borrow()[name].clone()
    }

    /// The default snapshot, as a first `run` warms it.
    pub fn python(&self) -> String {
        let warm = || {
            assert_eq!(self.warmfork(&["run", "-c", "print(6 * 7)"]).finish().ok(), "42\n");
            format!("default-{}", self.engine)
        };
        self.snapshot("python", warm).0
    }

    /// 256 MiB and one vCPU, with packages and modules more, and VMGenID in use.
    pub fn small(&self) -> String {
        let build = || {
            let tag = format!("small-{}", self.engine);
            let mut command =
                self.warmfork(&["build", "--tag", &tag, "--memory", "256", "--vcpus", "1"]);
            // `cargo xtask test` has cached an image with these, since the lab has no network.
            command.args(["--package", "crun", "--package", "jq"]);
            command.args(["--preload", "ssl", "--preload", "xml.dom"]);
            command.args(["--kernel-arg", "warmfork.vmgenid"]);
            command.finish().ok().trim().into()
        };
        self.snapshot("small", build).0
    }

    pub fn in_workshop(&self, test: fn(&Workshop)) {
        let (api, data_dir, engine) = (self.daemon(), self.data_dir(), Some(self.engine));
        test(&Workshop { api, data_dir, rung: "microvm", engine, python: &|| self.python() });
    }

    /// In another data folder, which has the default snapshot and no daemon.
    pub fn at_site(&self, test: impl FnOnce(&Site)) {
        let tag = &self.python();
        let folder = self.site.get_or_init(|| {
            let folder = scratch();
            self.copy_snapshot(tag, folder.path());
            let store = Store::open(folder.path()).unwrap();
            for other in store.tags().unwrap().into_iter().filter(|other| other != tag) {
                store.delete(&other, Dependents::Unlink).unwrap();
            }
            folder
        });
        test(&Site { data_dir: folder.path(), tag, is_microvm: true });
    }

    /// A child of the default snapshot.
    #[track_caller]
    pub fn sandbox(&self) -> Sandbox {
        self.daemon().fork(&self.python())
    }

    /// Its details, once it is durable and its files have their names.
    #[track_caller]
    pub fn info(&self, tag: &str) -> Value {
        self.daemon().post(&format!("/v1/snapshots/{tag}/sync"), json!({})).json(200);
        self.daemon().get(&format!("/v1/snapshots/{tag}/info")).json(200)
    }

    /// Its files that have this role, oldest first.
    pub fn files(&self, tag: &str, role: &str) -> Vec<PathBuf> {
        let files = self.info(tag)["files"].as_array().unwrap().clone();
        let chosen = files.iter().filter(|file| file["role"] == role);
        chosen.map(|file| file["path"].as_str().unwrap().into()).collect()
    }

    /// What the list of snapshots says of it, if anything.
    pub fn listed(&self, tag: &str) -> Option<Value> {
        let all = self.daemon().get("/v1/snapshots").json(200);
        all.as_array().unwrap().iter().find(|snapshot| snapshot["tag"] == tag).cloned()
    }

    #[track_caller]
    pub fn delete_snapshots(&self, tags: &[&str]) {
        for tag in tags {
            self.daemon().delete(&format!("/v1/snapshots/{tag}")).json(204);
        }
    }

    /// Like [`size`], but the second filesystem gets a quarter of the full size.
    pub fn count(&self, small: u32, full: u32) -> u32 {
        size(small, if self.is_on_xfs { small.max(full / 4) } else { full })
    }

    /// A tag that is this engine's alone.
    pub fn tag(&self, name: &str) -> String {
        format!("{name}-{}", self.engine)
    }

    pub fn footprint(&self) -> Footprint {
        self.daemon();
        Footprint::of(self.data_dir())
    }

    #[track_caller]
    pub fn assert_nothing_since(&self, earlier: &Footprint) {
        assert_eq!(self.footprint().since(earlier), [""; 0]);
    }

    /// For what is cleared away in the background.
    #[track_caller]
    pub fn await_nothing_since(&self, earlier: &Footprint) {
        eventually("all is gone", || self.footprint().since(earlier).is_empty());
    }

    /// Makes `target` a data folder of its own that holds the snapshot `tag`.
    pub fn copy_snapshot(&self, tag: &str, target: &Path) {
        let blobs = target.join("blobs");
        std::fs::create_dir_all(&blobs).unwrap();
        for file in self.info(tag)["files"].as_array().unwrap() {
            tool("cp", &["--sparse=always", file["path"].as_str().unwrap(), text(&blobs)]);
        }
        for name in ["catalog.db", "catalog.db-wal"] {
            std::fs::copy(self.data_dir().join(name), target.join(name)).unwrap();
        }
    }
}

pub fn firecracker() -> Option<PathBuf> {
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    let mut on_path = std::env::split_paths(&search_path).map(|folder| folder.join("firecracker"));
    std::env::var_os("WARMFORK_FIRECRACKER")
        .map(Into::into)
        .or_else(|| on_path.find(|path| path.is_file()))
}

pub fn default_kernel() -> PathBuf {
    Cache::at(Cache::default_dir().unwrap()).default_kernel(&|_| {}).unwrap().elf
}

/// An ext4 file in `folder` that holds only `programs` of the host's, and their libraries.
pub fn bare_rootfs(folder: &Path, programs: &[&str]) -> PathBuf {
    let (root, image) = (folder.join("root"), folder.join("bare.ext4"));
    std::fs::create_dir(&root).unwrap();
    for program in programs {
        let libraries = tool("ldd", &[program]);
        for file in
            libraries.split_whitespace().filter(|word| word.starts_with('/')).chain([*program])
        {
            tool("cp", &["--parents", "--dereference", file, text(&root)]);
        }
    }
    tool("mke2fs", &["-q", "-t", "ext4", "-d", text(&root), text(&image), "16M"]);
    image
}

#[track_caller]
pub fn assert_all_differ<T: Ord + Debug>(values: impl IntoIterator<Item = T>) {
    let values: Vec<T> = values.into_iter().collect();
    assert!(values.len() > 1, "{values:?}");
    assert_eq!(values.iter().collect::<BTreeSet<_>>().len(), values.len(), "{values:?}");
}
