use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use fastrand::Rng;
use tempfile::tempfile;
use warmfork_layers::supply::{CHUNK_BYTES, HERE, Want};
use warmfork_layers::{
    BLOCK_BYTES, CowDisk, FlatDisk, Kind, MAX_LAYERS, Map, Overlay, Runs, Stack, compressed, sparse,
};

/// Not a whole number of blocks.
const SIZE: usize = 40 * BLOCK_BYTES as usize + 512;

fn file_with(bytes: &[u8]) -> Arc<File> {
    let file = tempfile().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file.into()
}

fn overlay(size: u64) -> File {
    let file = tempfile().unwrap();
    Overlay::create(&file, size).unwrap();
    file
}

fn contents(stack: &Stack) -> Vec<u8> {
    let mut bytes = vec![0; stack.size() as usize];
    stack.clone().into_reader().read_at(&mut bytes, 0).unwrap();
    bytes
}

/// `base`, under the layer that `export` writes.
fn with_layer(base: &Stack, export: impl FnOnce(&File) -> Runs) -> Stack {
    let top = Arc::new(tempfile().unwrap());
    top.set_len(base.size()).unwrap();
    let (map, kept) = base.map().with_layer(&export(&top));
    let layer = |&index| if index < base.map().kinds().len() { base.layer(index) } else { &top };
    let sent = Stack::in_memory(map, kept.iter().map(layer).cloned().collect()).unwrap();
    Stack::receive(&mut sent.descriptors().map(|file| file.try_clone_to_owned().unwrap())).unwrap()
}

/// Zeros must hide older bytes, though they are stored as holes.
fn scribble(random: &mut Rng, model: &mut [u8], mut write: impl FnMut(&[u8], u64)) {
    for _ in 0..random.usize(..6) {
        let start = random.usize(..SIZE);
        let end = SIZE.min(start + random.usize(..3 * BLOCK_BYTES as usize));
        model[start..end].fill(random.u8(..3));
        write(&model[start..end], start as u64);
    }
}

#[test]
fn a_disk_agrees_with_plain_bytes_through_captures_that_may_fail() {
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let mut model: Vec<u8> = (0..SIZE).map(|_| random.u8(..)).collect();
        let mut base = Stack::flat(file_with(&model)).unwrap();
        let mut overlays = vec![overlay(SIZE as u64)];
        let mut disk = CowDisk::open(overlays[0].try_clone().unwrap(), base.clone()).unwrap();
        for _ in 0..12 {
            scribble(&mut random, &mut model, |bytes, at| disk.write_at(bytes, at).unwrap());
            let (next, at_the_switch) = (overlay(SIZE as u64), model.clone());
            disk.switch_to(next.try_clone().unwrap()).unwrap();
            scribble(&mut random, &mut model, |bytes, at| disk.write_at(bytes, at).unwrap());
            if random.bool() {
                base = with_layer(&base, |top| {
                    let export = |file| Overlay::export(&file, SIZE as u64, top).unwrap();
                    overlays
                        .drain(..)
                        .map(export)
                        .fold(Runs::default(), |all, runs| all.union(&runs))
                });
                assert!(contents(&base) == at_the_switch, "seed {seed}");
                disk.rebase(base.clone()).unwrap();
            }
            overlays.push(next);
            let start = random.usize(..SIZE);
            let mut part = vec![0; random.usize(..=SIZE - start)];
            disk.read_at(&mut part, start as u64).unwrap();
            assert!(model[start..].starts_with(&part), "seed {seed}");
        }
    }
}

#[test]
fn a_flat_disk_gives_exactly_the_blocks_that_changed() {
    let (mut random, mut model, live) = (Rng::with_seed(1), vec![1; SIZE], tempfile().unwrap());
    let mut base = Stack::flat(file_with(&model)).unwrap();
    let mut flat =
        FlatDisk::create(live.try_clone().unwrap(), base.clone(), tempfile().unwrap()).unwrap();
    for _ in 0..10 {
        let before = model.clone();
        scribble(&mut random, &mut model, |bytes, at| live.write_all_at(bytes, at).unwrap());
        flat.hold(tempfile().unwrap()).unwrap();
        base = with_layer(&base, |top| {
            let blocks = (0..).zip(before.chunks(4096).zip(model.chunks(4096)));
            let changed =
                Runs::of_blocks(blocks.filter(|(_, (old, new))| old != new).map(|it| it.0));
            assert_eq!(flat.export(top).unwrap(), changed.within(0..SIZE as u64).collect());
            changed
        });
        assert!(contents(&base) == model);
        flat.rebase(base.clone());
    }
}

#[test]
fn a_huge_disk_costs_a_few_blocks_and_writes_cross_bitmap_pages() {
    let (image, overlay) = (tempfile().unwrap(), overlay(1 << 40));
    image.set_len(1 << 40).unwrap();
    let base = Stack::flat(image.into()).unwrap();
    let boundary = BLOCK_BYTES * BLOCK_BYTES * 8;
    let mut disk = CowDisk::open(overlay.try_clone().unwrap(), base.clone()).unwrap();
    disk.write_at(&[1; 8192], boundary - 4096).unwrap();
    assert!(overlay.metadata().unwrap().blocks() * 512 < 64 << 10);

    let mut bytes = [9; 8194];
    let stack = with_layer(&base, |top| Overlay::export(&overlay, 1 << 40, top).unwrap());
    stack.into_reader().read_at(&mut bytes, boundary - 4097).unwrap();
    assert_eq!((bytes[0], &bytes[1..8193], bytes[8193]), (0, &[1; 8192][..], 0));
}

#[test]
fn bad_ranges_and_foreign_overlays_are_refused() {
    let base = Stack::flat(file_with(&[7; SIZE])).unwrap();
    let mut disk = CowDisk::open(overlay(SIZE as u64), base).unwrap();
    assert!(disk.write_at(&[0; 2], SIZE as u64 - 1).is_err());
    assert!(disk.read_at(&mut [0; 2], u64::MAX).is_err());
    let error = disk.switch_to(overlay(512)).unwrap_err();
    assert!(error.to_string().contains(&format!("{SIZE}-byte disk")), "{error}");
}

#[test]
fn compressed_and_flattened_copies_are_equal_and_leave_out_zeros() {
    let mut bytes = vec![0; (4 << 20) + 512];
    (bytes[5], bytes[3 << 20], bytes[4 << 20]) = (1, 2, 3);
    let (packed, flat) = (Arc::new(tempfile().unwrap()), Arc::new(tempfile().unwrap()));
    compressed::write(&Stack::flat(file_with(&bytes)).unwrap(), &packed).unwrap();
    let map = Map::flat(bytes.len() as u64, Kind::Compressed);
    let stack = Stack::in_memory(map, vec![packed.clone()]).unwrap();
    stack.flatten_into(&flat).unwrap();
    assert!(contents(&stack) == bytes && contents(&Stack::flat(flat.clone()).unwrap()) == bytes);
    assert!(
        sparse::length(&packed).unwrap() < 4096
            && sparse::extents(&flat).unwrap().bytes() < 16 << 10
    );

    packed.write_all_at(&[0xff; 64], sparse::length(&packed).unwrap() - 64).unwrap();
    let error = stack.into_reader().read_at(&mut [0], 4 << 20).unwrap_err();
    assert!(error.to_string().contains("chunk 128"), "{error}");
}

#[test]
fn the_holes_in_a_compressed_layers_index_are_not_read() {
    let (size, chunk, packed) = (1 << 43, 32 << 10, file_with(&[]));
    let stack = Stack::in_memory(Map::flat(size, Kind::Compressed), vec![packed.clone()]).unwrap();
    assert!(stack.data().unwrap_err().to_string().contains("ends inside its index"));
    // Entry 340 lies across two blocks, and only its part in the second is written.
    let held = [0, 340, 70_000, size / chunk - 1];
    held.iter().for_each(|entry| packed.write_all_at(&[1], 12 + 12 * entry + 11).unwrap());

    let bytes_read = || -> u64 {
        let counts = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse().unwrap()
    };
    let before = bytes_read();
    assert_eq!(stack.data().unwrap()[..], held.map(|entry| entry * chunk..(entry + 1) * chunk));
    assert!(bytes_read() - before < 16 << 20);
}

#[test]
fn a_run_at_the_last_offset_is_cut_into_chunks() {
    let start = u64::MAX - BLOCK_BYTES - 1;
    let chunks = Vec::from_iter(Runs::from(start..u64::MAX).chunks(BLOCK_BYTES));
    assert_eq!(chunks, [start..u64::MAX - 1, u64::MAX - 1..u64::MAX]);
}

fn random_map(random: &mut Rng, blocks: u64, layers: usize, runs: usize) -> Map {
    (0..layers).fold(Map::flat(blocks * BLOCK_BYTES, Kind::Plain), |map, _| {
        let starts: Vec<_> = (0..runs).map(|_| random.u64(..blocks)).collect();
        map.with_layer(&Runs::of_blocks(
            starts.into_iter().flat_map(|start| start..start + 1 + start % 3),
        ))
        .0
    })
}

#[test]
fn strokes_paint_the_same_map_and_encoding_keeps_it() {
    for seed in 0..200 {
        let map = random_map(&mut Rng::with_seed(seed), 40, 6, 5);
        let paint = |pieces: &[warmfork_layers::Piece]| {
            let mut layers = [0; 40];
            for piece in pieces {
                layers[piece.range.start as usize / 4096..piece.range.end as usize / 4096]
                    .fill(piece.layer);
            }
            layers
        };
        assert_eq!(paint(&map.strokes()), paint(map.upper_pieces()), "seed {seed}");
        assert_eq!(Map::decode(&map.encode()).unwrap(), map);
    }
}

#[test]
fn a_malformed_map_is_refused() {
    let good = Map::flat(1 << 20, Kind::Plain).with_layer(&Runs::of_blocks([1, 5])).0.encode();
    // The version, the size, the count, a kind, a piece's start, and its layer.
    for offset in [8, 19, 20, 21, 23, 31] {
        let mut bad = good.clone();
        bad[offset] = 0x7f;
        assert!(Map::decode(&bad).is_err(), "byte {offset}");
    }
    assert!(Map::decode(&good[..good.len() - 1]).is_err());
}

#[test]
fn plans_keep_to_their_budget_and_to_the_limits() {
    let mut random = Rng::with_seed(2);
    let scattered = random_map(&mut random, 4000, 20, 100);
    assert_eq!(scattered.worth_copying(64 << 10, 50), None);
    assert_eq!(random_map(&mut random, 4000, 2, 10).worth_copying(u64::MAX, 50), None);
    let runs = scattered.worth_copying(14 << 20, 50).unwrap();
    assert!(runs.bytes() <= 14 << 20);
    assert!(2 * scattered.with_layer(&runs).0.strokes().len() < scattered.strokes().len());

    assert_eq!(scattered.must_copy(4000), None);
    assert!(scattered.with_layer(&scattered.must_copy(100).unwrap()).0.strokes().len() <= 75);
    // One page in a hundred, over a large layer: its pieces are twice its strokes.
    let large = Map::flat(1 << 30, Kind::Plain).with_layer(&(0..400 << 20).into()).0;
    let speckled = large.with_layer(&Runs::of_blocks((0..1000).map(|n| 100 * n))).0;
    assert_eq!(speckled.must_copy(1001), None);
    assert!(speckled.must_copy(1000).unwrap().bytes() < 110 << 20);
    let deep = random_map(&mut random, 1 << 20, MAX_LAYERS - 1, 2);
    assert_eq!(deep.with_layer(&deep.must_copy(4000).unwrap()).0.kinds().len(), MAX_LAYERS / 2 + 1);
}

#[test]
fn a_supplied_stack_asks_once_for_each_chunk_and_fails_without_its_supplier() {
    let (file, (near, far)) = (file_with(&[0; SIZE]), UnixStream::pair().unwrap());
    let mut reader = Stack::flat(file.clone()).unwrap().supplied_by(far.into()).into_reader();
    let supplier = std::thread::spawn(move || {
        let mut want = [0; 8];
        (&near).read_exact(&mut want).unwrap();
        file.write_all_at(b"late", CHUNK_BYTES).unwrap();
        (&near).write_all(&[HERE]).unwrap();
        Want::decode(want)
    });
    let mut bytes = [0; 4];
    reader.read_at(&mut bytes, CHUNK_BYTES).unwrap();
    assert_eq!((&bytes, supplier.join().unwrap()), (b"late", Want { layer: 0, chunk: 1 }));
    reader.read_at(&mut bytes, CHUNK_BYTES + 100).unwrap();
    assert!(reader.read_at(&mut bytes, 0).unwrap_err().to_string().contains("download"));
}

#[test]
fn whoever_is_sent_a_map_in_memory_cannot_change_it() {
    let stack = Stack::flat(file_with(&[7; SIZE])).unwrap();
    let map = File::from(stack.descriptors().next().unwrap().try_clone_to_owned().unwrap());
    let attempts = [map.write_all_at(b"x", 0), map.set_len(0), map.set_len(1 << 20)];
    assert_eq!(
        attempts.map(|it| it.unwrap_err().kind()),
        [std::io::ErrorKind::PermissionDenied; 3]
    );
}

#[test]
fn likely_differences_miss_none_and_add_only_within_a_run_that_is_mostly_new() {
    let (base, file) =
        (Stack::flat(file_with(&[1; 200 << 12])).unwrap(), file_with(&[1; 200 << 12]));
    let changed: Vec<u64> =
        (0..64).filter(|&it| it != 5).chain((64..128).step_by(3)).chain([150, 195]).collect();
    changed.iter().for_each(|block| file.write_all_at(&[2], (block << 12) + 4095).unwrap());
    let found = base.likely_differences(&file, &(0..200 << 12).into()).unwrap();
    assert_eq!(found, Runs::of_blocks(changed).union(&Runs::of_blocks([5])));
}
