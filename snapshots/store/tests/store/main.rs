//! The store, with guests played by plain bytes.

mod files;
mod fixtures;
mod model;

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use tempfile::{TempDir, tempdir};
use warmfork_layers::Runs;
use warmfork_snapshots::{
    Base, Captured, Change, Cpu, Error, Layered, Machine, Naming, Origin, Snapshot, Store,
};

const BLOCK: usize = 4096;

fn store() -> (Store, TempDir) {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("image"), [b'i'; 8 * BLOCK]).unwrap();
    (Store::open(folder.path()).unwrap(), folder)
}

/// The blocks `dirty` of `bytes`.
fn change(store: &Store, bytes: &[u8], dirty: impl IntoIterator<Item = usize>) -> Change {
    let draft = store.draft(bytes.len() as u64).unwrap();
    let runs = Runs::of_blocks(dirty.into_iter().map(|block| block as u64));
    for run in runs.iter() {
        draft.file().write_all_at(&bytes[run.start as usize..run.end as usize], run.start).unwrap();
    }
    Change { draft, runs }
}

fn publish(
    store: &Store,
    naming: &Naming,
    base: Base,
    [memory, disk]: [Change; 2],
) -> Result<Snapshot, Error> {
    let machine = Machine {
        engine: "builtin".into(),
        engine_version: "1".into(),
        agent_protocol: 1,
        host_kernel: "6.12".into(),
        cpu: Cpu { vendor: "AuthenticAMD".into(), features: vec![1], tsc_khz: 1 },
        vcpus: 1,
        memory_mib: 128,
        preload: vec![],
        launch: Default::default(),
    };
    let state = store.draft(0)?;
    state.file().write_all_at(b"state", 0).unwrap();
    store
        .publish(naming, Captured { origin: Origin::default(), machine, base, state, memory, disk })
}

/// A snapshot of the image in `root`, whose eight pages of memory are zero but for `fill` in one.
fn build(store: &Store, root: &Path, tag: &str, fill: u8) -> Result<Snapshot, Error> {
    let mut memory = vec![0; 8 * BLOCK];
    memory[BLOCK..2 * BLOCK].fill(fill);
    let base = Base::Image(store.import_image(&root.join("image"))?);
    publish(
        store,
        &Naming::durable(tag),
        base,
        [change(store, &memory, 0..8), change(store, &memory, [])],
    )
}

/// A branch of `base` in which `block` of memory and of the disk is filled with `fill`.
fn branch(store: &Store, naming: &Naming, base: &Snapshot, block: usize, fill: u8) -> Snapshot {
    let changes = [&base.contents.memory, &base.contents.disk]
        .map(|layered| change(store, &vec![fill; layered.map.size() as usize], [block]));
    publish(store, naming, Base::Snapshot(Arc::new(base.clone())), changes).unwrap()
}

fn bytes(layered: &Layered) -> Vec<u8> {
    let mut bytes = vec![0; layered.map.size() as usize];
    layered.stack().into_reader().read_at(&mut bytes, 0).unwrap();
    bytes
}

fn blob_count(store: &Store) -> usize {
    store.settle();
    fs::read_dir(store.blob_directory()).unwrap().count()
}
