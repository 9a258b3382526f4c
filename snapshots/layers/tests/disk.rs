use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use tempfile::tempfile;
use warmfork_layers::{BLOCK_BYTES, CowDisk, sparse};

/// Not a whole number of blocks.
const SIZE: usize = 40 * BLOCK_BYTES as usize + 512;

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }
}

fn file_with(bytes: &[u8]) -> File {
    let file = tempfile().unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file
}

fn open(image: &File, layers: &[&File]) -> CowDisk {
    let layers = layers.iter().map(|layer| layer.try_clone().unwrap()).collect();
    CowDisk::open(tempfile().unwrap(), image.try_clone().unwrap(), layers).unwrap()
}

fn contents(disk: &mut CowDisk) -> Vec<u8> {
    let mut bytes = vec![0; disk.size() as usize];
    disk.read_at(&mut bytes, 0).unwrap();
    bytes
}

#[test]
fn random_writes_over_generations_agree_with_plain_bytes() {
    for seed in 0..20 {
        let mut random = Random(seed);
        let original: Vec<u8> = (0..SIZE).map(|_| random.below(256) as u8).collect();
        let (image, mut model) = (file_with(&original), original.clone());
        let mut disk = open(&image, &[]);
        for _generation in 0..4 {
            for _ in 0..10 {
                let start = random.below(SIZE);
                let end = SIZE.min(start + random.below(3 * BLOCK_BYTES as usize));
                // Zeros must hide the image's bytes, though they are stored as holes.
                model[start..end].fill(random.below(2) as u8);
                disk.write_at(&model[start..end], start as u64).unwrap();

                let start = random.below(SIZE);
                let mut part = vec![0; random.below(SIZE - start)];
                disk.read_at(&mut part, start as u64).unwrap();
                assert!(model[start..].starts_with(&part), "seed {seed}");
            }
            let layer = tempfile().unwrap();
            disk.merge_layers_into(layer.try_clone().unwrap()).unwrap();
            disk = open(&image, &[&layer]);
            assert!(contents(&mut disk) == model, "seed {seed}");
        }
        assert!(contents(&mut open(&image, &[])) == original, "the image changed");
    }
}

#[test]
fn a_flat_copy_and_its_changes_come_back_whole() {
    let image = file_with(&[7; SIZE]);
    let (mut disk, flat) = (open(&image, &[]), tempfile().unwrap());
    disk.write_at(b"before", 5000).unwrap();
    disk.flatten_into(&flat).unwrap();
    flat.write_all_at(&[0; 9000], 20_000).unwrap();
    disk.copy_changes_from(&flat).unwrap();

    let mut model = vec![7; SIZE];
    model[5000..5006].copy_from_slice(b"before");
    model[20_000..29_000].fill(0);
    assert!(contents(&mut disk) == model);
}

#[test]
fn a_huge_disk_costs_a_few_blocks_and_writes_cross_bitmap_pages() {
    let (image, overlay) = (tempfile().unwrap(), tempfile().unwrap());
    image.set_len(1 << 40).unwrap();
    let reopen =
        || CowDisk::from_files([overlay.try_clone().unwrap(), image.try_clone().unwrap()]).unwrap();
    let boundary = BLOCK_BYTES * BLOCK_BYTES * 8;
    reopen().write_at(&[1; 8192], boundary - 4096).unwrap();
    assert!(overlay.metadata().unwrap().blocks() * 512 < 64 << 10);

    let mut bytes = [9; 8194];
    reopen().read_at(&mut bytes, boundary - 4097).unwrap();
    assert_eq!((bytes[0], &bytes[1..8193], bytes[8193]), (0, &[1; 8192][..], 0));
}

#[test]
fn bad_ranges_and_foreign_layers_are_refused() {
    let image = file_with(&[7; SIZE]);
    let mut disk = open(&image, &[]);
    assert!(disk.write_at(&[0; 2], SIZE as u64 - 1).is_err());
    assert!(disk.read_at(&mut [0; 2], u64::MAX).is_err());

    let layer = tempfile().unwrap();
    disk.merge_layers_into(layer.try_clone().unwrap()).unwrap();
    let error = CowDisk::open(tempfile().unwrap(), file_with(&[7; 512]), vec![layer]).unwrap_err();
    assert!(error.to_string().contains("512-byte disk"), "{error}");
}

#[test]
fn a_sparse_copy_leaves_out_zeros() {
    let mut bytes = vec![0; 4 << 20];
    (bytes[5], bytes[3 << 20]) = (1, 2);
    let copy = tempfile().unwrap();
    sparse::copy(&file_with(&bytes), &copy).unwrap();
    assert!(contents(&mut open(&copy, &[])) == bytes);
    assert!(copy.metadata().unwrap().blocks() * 512 < 64 << 10);
}
