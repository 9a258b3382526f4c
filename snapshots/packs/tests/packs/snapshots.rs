//! Snapshots whose guests are plain bytes.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use warmfork_layers::{Runs, sparse};
use warmfork_snapshots::{Base, Blob, Captured, Change, Draft, Naming, Origin, Snapshot};

use crate::Host;

pub const BLOCK: u64 = 4096;
pub const MIB: u64 = 1 << 20;

/// The same for the same seed, and it does not compress.
pub fn noise(seed: u64, bytes: u64) -> Vec<u8> {
    let mut noise = vec![0; bytes as usize];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut noise);
    noise
}

impl Host {
    /// Memory of `size` that is zero but for `data`, and an image that ends inside a block.
    pub fn build(&self, tag: &str, size: u64, data: &[(u64, &[u8])]) -> Snapshot {
        let image = [noise(0, BLOCK), vec![0; 6 * BLOCK as usize], vec![b'i'; 512]].concat();
        fs::write(self.path("image"), &image).unwrap();
        let base = Base::Image(self.store.import_image(&self.path("image")).unwrap());
        let changes = [self.change(size, data), self.change(image.len() as u64, &[])];
        self.publish(&Naming::durable(tag), base, changes)
    }

    /// 1 MiB of memory, of which 256 KiB is noise.
    pub fn small(&self, tag: &str, seed: u64) -> Snapshot {
        self.build(tag, MIB, &[(2 * BLOCK, &noise(seed, MIB / 4))])
    }

    /// Changes one block of memory and of the disk, and is not durable at first.
    pub fn branch(&self, tag: &str, base: &Snapshot, block: u64) -> Snapshot {
        let changes = [&base.contents.memory, &base.contents.disk].map(|layered| {
            self.change(layered.map.size(), &[(block * BLOCK, &noise(100 + block, BLOCK))])
        });
        let naming = Naming { tag: tag.into(), ..Naming::default() };
        self.publish(&naming, Base::Snapshot(Arc::new(base.clone())), changes)
    }

    /// A branch of a branch, with a working set, edits, a note and stages.
    pub fn with_everything(&self, tag: &str, base: &Snapshot) -> Snapshot {
        let leaf = self.branch("leaf", &self.branch("middle", base, 1), 2);
        self.store.set_working_set(&leaf.summary.id, &Runs::of_blocks([1, 2, 5])).unwrap();
        let note = Some("private".into());
        let origin =
            Origin { created_at_unix: 7, note, stages: vec!["key".into()], ..Origin::default() };
        let (about, edits) = ((origin, leaf.summary.machine.clone()), self.draft(b"edits"));
        self.store.derive(&Naming::durable(tag), &leaf, about, Some(edits)).unwrap()
    }

    fn draft(&self, bytes: &[u8]) -> Draft {
        self.change(bytes.len() as u64, &[(0, bytes)]).draft
    }

    fn change(&self, size: u64, data: &[(u64, &[u8])]) -> Change {
        let draft = self.store.draft(size).unwrap();
        let write = |&(at, bytes): &(u64, &[u8])| -> Range<u64> {
            draft.file().write_all_at(bytes, at).unwrap();
            at..at + bytes.len() as u64
        };
        Change { runs: data.iter().map(write).collect(), draft }
    }

    fn publish(&self, naming: &Naming, base: Base, [memory, disk]: [Change; 2]) -> Snapshot {
        let machine = serde_json::from_value(serde_json::json!({
            "engine": "builtin", "engine_version": "1", "agent_protocol": 1, "host_kernel": "6.12",
            "cpu": { "vendor": "GenuineIntel", "features": [3], "tsc_khz": 2 },
            "vcpus": 1, "memory_mib": 1, "preload": ["json"], "launch": { "user": "app" },
        }));
        let (origin, state) = (Origin::default(), self.draft(b"state"));
        let captured = Captured { origin, machine: machine.unwrap(), base, state, memory, disk };
        self.store.publish(naming, captured).unwrap()
    }
}

/// Compares every file byte for byte, and what a fork is told.
pub fn assert_same(copy: &Snapshot, original: &Snapshot) {
    let files = |Snapshot { contents: it, .. }: &Snapshot| -> Vec<_> {
        let singles = [&it.state, &it.memory.map_blob, &it.disk.map_blob].into_iter();
        let others = it.memory.layers.iter().chain(&it.disk.layers).chain(&it.edits);
        singles.chain(&it.working_set).chain(others).map(|blob| data_of(blob)).collect()
    };
    assert!(files(copy) == files(original), "the files of {} differ", copy.tag);
    assert_eq!(copy.summary.machine, original.summary.machine);
    assert!(copy.summary.is_durable());
}

/// Its length, where it is not zero, and the bytes there.
fn data_of(blob: &Blob) -> (u64, Runs, Vec<u8>) {
    let (mut runs, mut bytes) = (Vec::new(), Vec::new());
    let note = |at, run: &[u8]| {
        runs.push(at..at + run.len() as u64);
        bytes.extend_from_slice(run);
        Ok(())
    };
    sparse::for_each_run(blob.file(), note).unwrap();
    (sparse::length(blob.file()).unwrap(), runs.into_iter().collect(), bytes)
}
