//! Maps, lists of pages and compressed layers. An input's first byte says which it is.

use std::ops::Range;
use std::sync::Arc;

use warmfork_layers::{BLOCK_BYTES, Kind, MAX_LAYERS, Map, Runs, Stack, compressed, sparse};

use crate::Target;
use crate::script::file_of;

pub const TARGET: Target = Target { name: "layers", seeds, check, max_heap_bytes: 4 << 20 };

const MAP_MAGIC: &[u8] = b"WFMAP\r\n\0\x01\0\0\0";
const RUNS_MAGIC: &[u8] = b"WFRUNS\r\n\x01\0\0\0";
const COMPRESSED_MAGIC: &[u8] = b"WFLZ4\r\n\0\x01\0\0\0";
const CHUNK_BYTES: u64 = 32 << 10;

fn check(input: &[u8]) -> bool {
    let Some((kind, body)) = input.split_first() else { return false };
    match kind % 3 {
        0 => Map::decode(&[MAP_MAGIC, body].concat()).inspect(check_map).is_ok(),
        1 => Runs::decode(&[RUNS_MAGIC, body].concat()).inspect(check_runs).is_ok(),
        _ => check_compressed(body).is_some(),
    }
}

fn check_map(map: &Map) {
    assert_eq!(&Map::decode(&map.encode()).unwrap(), map);
    assert!((1..=MAX_LAYERS).contains(&map.kinds().len()));
    assert_eq!(map.shown_bytes().iter().sum::<u64>(), map.size());

    // The monitor maps the strokes, and every other reader goes by the pieces.
    let (strokes, mut end) = (map.strokes(), 0);
    for piece in map.pieces(0..map.size()) {
        assert_eq!(std::mem::replace(&mut end, piece.range.end), piece.range.start);
        for byte in [piece.range.start, end - 1] {
            let top = strokes.iter().rfind(|stroke| stroke.range.contains(&byte));
            assert_eq!(top.map_or(0, |stroke| stroke.layer), piece.layer, "at {byte}");
        }
    }
    assert_eq!(end, map.size());

    // What a branch of it stores must load again.
    let room = map.must_copy(8).unwrap_or_default();
    let (next, _) = map.with_layer(&room.union(&Runs::of_blocks([1, 3])));
    assert_eq!(Map::decode(&next.encode()).unwrap(), next);
}

fn check_runs(runs: &Runs) {
    assert_eq!(&Runs::decode(&runs.encode()).unwrap(), runs);
    assert!(runs.iter().all(|run| !run.is_empty()));
    assert!(runs.is_sorted_by(|one, next| one.end < next.start));

    let window = 3 * BLOCK_BYTES..1 << 40;
    let (inside, outside) = (runs.within(window.clone()).collect(), runs.without(&window.into()));
    assert_eq!(&outside.union(&inside), runs);
    assert_eq!(outside.bytes() + inside.bytes(), runs.bytes());
    for page in runs.chunks(BLOCK_BYTES).take(64) {
        assert!(page.start < page.end && page.end - page.start <= BLOCK_BYTES, "{page:?}");
    }
}

/// `body` is a map's size, and then the layer. A hole pads that to the length of its index, which
/// costs a pack nothing.
fn check_compressed(body: &[u8]) -> Option<()> {
    let (size, layer) = body.split_first_chunk::<8>()?;
    let map = Map::decode(&[MAP_MAGIC, size, &[1, Kind::Compressed as u8]].concat()).ok()?;
    let index_end = 12 + 12 * map.size().div_ceil(CHUNK_BYTES);
    let file = file_of(&[COMPRESSED_MAGIC, layer].concat(), index_end);
    let stack = Stack::in_memory(map, vec![file.into()]).unwrap();

    let (data, whole) = (stack.data().ok()?, Runs::from(0..stack.size()));
    assert!(data.without(&whole).is_empty());
    for hole in whole.without(&data).chunks(CHUNK_BYTES).take(2) {
        assert!(sparse::is_zero(&read(&stack, hole).unwrap()), "a copy would lose bytes");
    }
    // A failed read must not spoil the next, and a warm reader must agree with a new one.
    let (mut reader, mut is_sound) = (stack.clone().into_reader(), true);
    for range in data.chunks(CHUNK_BYTES - 100).take(4) {
        let mut bytes = vec![1; (range.end - range.start) as usize];
        let warm = reader.read_at(&mut bytes, range.start).ok().map(|()| bytes);
        assert!(warm == read(&stack, range));
        is_sound &= warm.is_some();
    }
    if is_sound && stack.size() <= 3 * CHUNK_BYTES {
        let everything = 0..stack.size();
        assert!(read(&compress(&stack), everything.clone()) == read(&stack, everything));
    }
    is_sound.then_some(())
}

fn read(stack: &Stack, range: Range<u64>) -> Option<Vec<u8>> {
    let mut bytes = vec![0xee; (range.end - range.start) as usize];
    stack.clone().into_reader().read_at(&mut bytes, range.start).ok().map(|()| bytes)
}

fn compress(stack: &Stack) -> Stack {
    let file = Arc::new(file_of(&[], 0));
    compressed::write(stack, &file).unwrap();
    Stack::in_memory(Map::flat(stack.size(), Kind::Compressed), vec![file]).unwrap()
}

/// A compressed layer of `size`, with some data at its start.
pub fn compressed_sample(size: u64) -> Vec<u8> {
    let plain = Stack::flat(file_of(&b"layer".repeat(7000), size).into()).unwrap();
    sparse::read_whole(compress(&plain).layer(0), 1 << 20).unwrap()
}

fn seeds() -> Vec<Vec<u8>> {
    let layered = |size, layers: u64| {
        let add = |map: Map, layer| map.with_layer(&Runs::of_blocks([layer, 2 * layer + 200])).0;
        (1..layers).fold(Map::flat(size, Kind::Compressed), add).encode()
    };
    let size = 3 * CHUNK_BYTES - 512;
    vec![
        [&[0], &layered((1 << 20) + 512, 4)[MAP_MAGIC.len()..]].concat(),
        [&[0], &layered(1 << 43, MAX_LAYERS as u64)[MAP_MAGIC.len()..]].concat(),
        [&[1], &Runs::of_blocks([1, 2, 5, 1 << 30]).encode()[RUNS_MAGIC.len()..]].concat(),
        [&[2], &size.to_le_bytes()[..], &compressed_sample(size)[COMPRESSED_MAGIC.len()..]]
            .concat(),
    ]
}
