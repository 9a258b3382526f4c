//! Random writes, branches, forks, rollbacks, deletes and collections, against plain bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Arc;

use fastrand::Rng;
use warmfork_layers::MAX_LAYERS;
use warmfork_snapshots::{Base, Dependents, Error, Naming, Snapshot, Store};

use crate::{BLOCK, blob_count, bytes, change, publish, store};

/// Memory, and the disk.
type Bytes = [Vec<u8>; 2];

struct Guest {
    base: Arc<Snapshot>,
    bytes: Bytes,
    dirty: [BTreeSet<usize>; 2],
}

fn read(snapshot: &Snapshot) -> Bytes {
    [&snapshot.contents.memory, &snapshot.contents.disk].map(bytes)
}

impl Guest {
    fn of(snapshot: Snapshot) -> Self {
        Self { bytes: read(&snapshot), base: snapshot.into(), dirty: Default::default() }
    }

    /// The snapshot `root`, of blank memory and a disk of ones.
    fn boot(store: &Store, folder: &std::path::Path, blocks: usize) -> Self {
        fs::write(folder.join("image"), vec![1; blocks * BLOCK]).unwrap();
        let base = Base::Image(store.import_image(&folder.join("image")).unwrap());
        let blank = [(); 2].map(|()| change(store, &vec![0; blocks * BLOCK], []));
        Self::of(publish(store, &Naming::durable("root"), base, blank).unwrap())
    }

    fn write(&mut self, side: usize, block: usize, fill: u8) {
        self.bytes[side][block * BLOCK..][..BLOCK].fill(fill);
        self.dirty[side].insert(block);
    }

    fn branch(&mut self, store: &Store, naming: &Naming) {
        let dirty = std::mem::take(&mut self.dirty);
        let changes = [0, 1].map(|side| change(store, &self.bytes[side], dirty[side].clone()));
        self.base =
            publish(store, naming, Base::Snapshot(self.base.clone()), changes).unwrap().into();
    }
}

#[test]
fn random_steps_agree_with_plain_bytes() {
    let is_full = std::env::var("WARMFORK_TEST_SIZE").is_ok_and(|size| size == "full");
    for seed in 0..if is_full { 24 } else { 4 } {
        let ((first, folder), mut random) = (store(), Rng::with_seed(seed));
        // The second has its own locks and threads, as another process would.
        let stores = [first, Store::open(folder.path()).unwrap()];
        let mut guests = vec![(Guest::boot(&stores[0], folder.path(), 24), 0)];
        // Each tag's bytes, and the tag that it is linked to.
        let mut tags = BTreeMap::from([("root".to_owned(), (guests[0].0.bytes.clone(), None))]);
        for step in 0..250 {
            let (side, which) = (random.usize(..2), random.usize(..guests.len()));
            let (store, (guest, home)) = (&stores[side], &mut guests[which]);
            let (tag, new_tag) = (random.choice(tags.keys()).cloned(), format!("t{step}"));
            match (random.u8(..12), tag) {
                (0..=3, _) => {
                    (0..3).for_each(|_| guest.write(side, random.usize(..24), random.u8(..4)))
                }
                (4 | 5, _) => {
                    let (parents, is_linked) = (vec![guest.base.summary.id.clone()], random.bool());
                    let link = Some(guest.base.tag.clone())
                        .filter(|tag| is_linked && tags.contains_key(tag));
                    let is_durable = random.u8(..4) == 0;
                    let naming = Naming {
                        tag: new_tag.clone(),
                        parents,
                        is_linked,
                        is_durable,
                        replaces: None,
                    };
                    guest.branch(&stores[*home], &naming);
                    tags.insert(new_tag, (guest.bytes.clone(), link));
                }
                (6, Some(tag)) => {
                    guests.truncate(4);
                    guests.push((Guest::of(store.snapshot(&tag).unwrap()), side));
                }
                (7, Some(tag)) => {
                    (*guest, *home) = (Guest::of(store.snapshot(&tag).unwrap()), side);
                    assert!(guest.bytes == tags[&tag].0, "seed {seed}, step {step}");
                }
                (8 | 9, Some(tag)) => {
                    let how =
                        random.choice([Dependents::Refuse, Dependents::Delete, Dependents::Unlink]);
                    delete(store, &mut tags, &tag, how.unwrap());
                }
                (10, Some(tag)) => {
                    store.compact(&tag, &new_tag, random.bool()).unwrap();
                    tags.insert(new_tag, (tags[&tag].0.clone(), None));
                }
                _ => store.collect().unwrap(),
            }
            assert!(store.tags().unwrap().iter().eq(tags.keys()), "seed {seed}, step {step}");
            for (tag, (expected, _)) in tags.iter().filter(|_| step % 10 == 9) {
                assert!(
                    read(&store.snapshot(tag).unwrap()) == *expected,
                    "seed {seed}, step {step}, {tag}"
                );
            }
        }
        drop(guests);
        tags.keys().for_each(|tag| drop(stores[0].delete(tag, Dependents::Unlink).unwrap()));
        stores[1].settle();
        assert_eq!(blob_count(&stores[0]), 0, "seed {seed}");
    }
}

fn delete(
    store: &Store,
    tags: &mut BTreeMap<String, (Bytes, Option<String>)>,
    tag: &str,
    how: Dependents,
) {
    let linked_to = |parent: &str| -> Vec<String> {
        tags.iter()
            .filter(|(_, (_, link))| link.as_deref() == Some(parent))
            .map(|it| it.0.clone())
            .collect()
    };
    let (dependents, deleted) = (linked_to(tag), store.delete(tag, how));
    if how == Dependents::Refuse && !dependents.is_empty() {
        return assert!(
            matches!(deleted, Err(Error::HasDependents { dependents: named, .. }) if named == dependents)
        );
    }
    let (mut doomed, mut next) = (vec![tag.to_owned()], 0);
    while how == Dependents::Delete && next < doomed.len() {
        doomed.extend(linked_to(&doomed[next]));
        next += 1;
    }
    assert_eq!(BTreeSet::from_iter(deleted.unwrap()), doomed.iter().cloned().collect());
    tags.retain(|tag, _| !doomed.contains(tag));
    tags.values_mut().for_each(|(_, link)| drop(link.take_if(|parent| doomed.contains(parent))));
}

/// Branches `depth` times, with `write` before each, tells of `forks` of the leaf, and checks it.
fn chain(
    blocks: usize,
    depth: usize,
    forks: u64,
    mut write: impl FnMut(&mut Guest, usize),
) -> Snapshot {
    let (store, folder) = store();
    let mut guest = Guest::boot(&store, folder.path(), blocks);
    for level in 0..depth {
        write(&mut guest, level);
        guest.branch(&store, &Naming { tag: level.to_string(), ..Naming::default() });
    }
    if forks > 0 {
        store.note_forks(&guest.base.summary.id, forks);
    }
    store.settle();
    let leaf = store.snapshot(&guest.base.tag).unwrap();
    assert!(read(&leaf) == guest.bytes);
    leaf
}

#[test]
fn a_chain_of_any_depth_stays_within_the_layer_limit() {
    let leaf = chain(600, 300, 0, |guest, level| guest.write(0, 2 * level, 1));
    assert!(leaf.contents.memory.layers.len() < MAX_LAYERS);
}

#[test]
fn a_fragmented_chain_is_compacted_in_the_background() {
    // Each step rewrites a large part, and leaves crumbs that no later one covers.
    let leaf = chain(2000, 40, 0, |guest, level| {
        (1000..2000)
            .chain((level..1000).step_by(40))
            .for_each(|block| guest.write(0, block, level as u8));
    });
    assert!(leaf.contents.memory.map.strokes().len() < 600);
    assert!(leaf.contents.memory.layers.len() < 30);
}

#[test]
fn a_snapshot_earns_a_cheaper_map_by_being_forked() {
    let scatter = |guest: &mut Guest, _| (0..1000).for_each(|n| guest.write(0, 2 * n, 1));
    let strokes = |forks| chain(2000, 1, forks, scatter).contents.memory.map.strokes().len();
    assert_eq!([strokes(2), strokes(8)], [1000, 1]);
}

#[test]
fn a_forked_snapshot_takes_a_saving_of_less_than_half() {
    // Only the first 300 pieces lie close enough to be joined within the budget.
    let blocks = (0..300).map(|n| 2 * n).chain((0..500).map(|n| 1000 + 10 * n));
    let scatter = |guest: &mut Guest, _| blocks.clone().for_each(|block| guest.write(0, block, 1));
    let strokes = |forks| chain(6000, 1, forks, scatter).contents.memory.map.strokes().len();
    assert_eq!([strokes(0), strokes(2)], [800, 501]);
}
