//! Seeded layers over few names, so that entries keep meeting one another.

use fastrand::Rng;
use tar::EntryType::{Char, Fifo};
use warmfork_ext4::{Error, Options, Refusal};

use crate::judges::assert_like_umoci;
use crate::layer::*;
use crate::{MIB, convert, noise, scratch, size};

const LAYERS: usize = 4;
const TRIES: usize = 30;

fn path(rng: &mut Rng, depths: std::ops::Range<usize>) -> String {
    let names = (0..rng.usize(depths)).map(|_| ["a", "b", "c", "d"][rng.usize(..4)]);
    names.collect::<Vec<_>>().join("/")
}

fn random_entry(rng: &mut Rng, files: &mut Vec<String>) -> Entry {
    let at = path(rng, 1..5);
    let entry = match rng.u8(..20) {
        0..5 => folder(at).xattr("user.of-folder", noise(1, rng.u64(1..200))),
        5..10 => {
            files.push(at.clone());
            file(at, noise(rng.u64(..), rng.u64(..20_000)))
        }
        10..12 => symlink(at, ["", "/", "../"][rng.usize(..3)].to_owned() + &path(rng, 1..3)),
        // Under a name of their own: umoci fails on a link that replaces its own target.
        12..14 if !files.is_empty() => hard_link(at + "-link", &files[rng.usize(..files.len())]),
        14 => device(Char, &at, rng.u32(1..4096), rng.u32(..1 << 20)),
        15 => entry(Fifo, at),
        16 => file(format!("{}/.wh..wh..opq", path(rng, 1..3)), ""),
        _ => file(format!("./{}/.wh.{}", path(rng, 0..3), path(rng, 1..2)), ""),
    };
    // No setgid bit: umoci's implied folders would inherit it from the host's mkdir.
    entry
        .mode(rng.u32(..0o10000) & !0o2000)
        .owner(rng.u32(..100_000), rng.u32(..100_000))
        .pax("mtime", format!("{}.{}", rng.u32(..1_600_000_000), rng.u16(..)))
}

#[test]
fn random_layers_unpack_as_umoci_unpacks_them() {
    let dir = scratch();
    let options = Options { disk_bytes: Some(16 * MIB), ..Options::default() };
    let (seeds, mut impossible) = (size(12, 40), 0);
    for seed in 0..seeds {
        println!("seed {seed}");
        let (mut rng, mut files) = (Rng::with_seed(seed as u64), Vec::new());
        let mut layers = Vec::new();
        for top in 0..LAYERS {
            layers.push(folder("/").bytes());
            for _ in 0..TRIES {
                let before = layers[top].len();
                layers[top].extend(random_entry(&mut rng, &mut files).bytes());
                match convert(&layers, &dir.path().join("image"), &options) {
                    Err(Error::Refused {
                        why: Refusal::Impossible(_) | Refusal::LeavesRootByLink(_),
                        ..
                    }) => {
                        layers[top].truncate(before);
                        impossible += 1;
                    }
                    other => other.unwrap(),
                }
            }
        }
        assert_like_umoci(&layers);
    }
    assert!(impossible < seeds * LAYERS * TRIES / 2, "{impossible} entries were refused");
}
