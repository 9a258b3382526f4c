//! The measures of a deep chain: what its leaf costs to fork, and what it costs to store.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use warmfork_layers::{BLOCK_BYTES, Stack};

use crate::api::Client;
use crate::measures::{SINGLE_CHILDREN, Trial, timed};
use crate::report::{Figure, median};

const DEPTH: u64 = 100;
/// Each step keeps 1 MiB more in memory and 256 KiB more on disk, so no layer is ever unneeded.
const STEP: &str = "\
import os
kept = globals().get('kept', []); kept.append(numpy.arange(1 << 17) + (len(kept) << 32))
with open(f'/srv/{len(kept)}', 'wb') as file:
    file.write(kept[-1][:1 << 15].tobytes()); file.flush(); os.fsync(file.fileno())
len(kept)";
const CHECK: &str = "all(int(part[-1]) == (n << 32) + (1 << 17) - 1 and \
    open(f'/srv/{n + 1}', 'rb').read() == part[:1 << 15].tobytes() for n, part in enumerate(kept))";
const STACKS: [&[&str]; 2] = [&["memory_map", "memory"], &["disk_map", "image", "disk"]];

pub fn deep_chain(trial: &mut Trial) -> Result<()> {
    let (mut client, root) = (Client::connect(trial.target)?, &trial.target.tag);
    let image = client.files(root, &["image"])?.concat();
    let data_dir = Path::new(&image).ancestors().nth(2).context("the data folder")?;
    // On tmpfs a guest's first touch of a hole fills it, which is no part of what a branch stores.
    let roots_memory = client.files(root, &["memory"])?.concat();
    let stored_bytes = || stored_beside(data_dir, roots_memory.as_ref());
    // What earlier measures made may still be on its way out.
    trial.settle()?;
    let (stored_before, mut changed, mut leaf) = (stored_bytes()?, 0, root.clone());
    for depth in 1..=DEPTH {
        let id = trial.first_answer(&mut client, &leaf)?;
        client.expect(&id, STEP, &depth.to_string())?;
        let parent = std::mem::replace(&mut leaf, trial.branch(&mut client, &id)?.0);
        trial.delete(&mut client, &id)?;
        for roles in STACKS {
            changed +=
                differing_bytes(&client.files(&parent, roles)?, &client.files(&leaf, roles)?)?;
        }
    }

    let mut first = |trial: &mut Trial, tag: &str| {
        trial.settle()?;
        let (id, took) = timed(|| trial.first_answer(&mut client, tag))?;
        trial.delete(&mut client, &id).map(|()| took)
    };
    let (cold, mut of_root, mut of_leaf) = (first(trial, &leaf)?, Vec::new(), Vec::new());
    for _ in 0..SINGLE_CHILDREN {
        of_root.push(first(trial, root)?);
        of_leaf.push(first(trial, &leaf)?);
    }
    let id = trial.first_answer(&mut client, &leaf)?;
    client.expect(&id, CHECK, "True")?;
    // Last, so that it holds all that compaction has added.
    trial.settle()?;
    let stored = stored_bytes()? - stored_before;
    let mib = |bytes: u64| bytes as f64 / f64::from(1 << 20);
    trial.figures.extend([
        (Figure::Root, median(&of_root)),
        (Figure::Leaf, median(&of_leaf)),
        (Figure::LeafCold, cold),
        (Figure::Changed, mib(changed)),
        (Figure::Stored, mib(stored)),
    ]);
    Ok(())
}

/// Compares the blocks themselves, so one that was stored and had not changed does not count.
/// Each list is a map's path, and then its layers'.
fn differing_bytes(parent: &[String], child: &[String]) -> Result<u64> {
    let open = |paths: &[String]| {
        let files = paths.iter().map(File::open).collect::<Result<Vec<_>, _>>()?;
        Stack::receive(&mut files.into_iter())
    };
    let (old, new) = (open(parent)?, open(child)?);
    let in_new_layers = new.map().shown_of(|layer| !parent.contains(&child[1 + layer]));
    let (mut readers, mut differing) = ([old, new].map(Stack::into_reader), 0);
    for block in in_new_layers.chunks(BLOCK_BYTES) {
        let mut bytes = [[0; BLOCK_BYTES as usize]; 2];
        for (reader, bytes) in readers.iter_mut().zip(&mut bytes) {
            reader.read_at(bytes, block.start)?;
        }
        differing += u64::from(bytes[0] != bytes[1]) * BLOCK_BYTES;
    }
    Ok(differing)
}

/// The space of every blob but one, and of the catalog.
fn stored_beside(data_dir: &Path, left_out: &Path) -> Result<u64> {
    let mut total = 0;
    for entry in fs::read_dir(data_dir)?.chain(fs::read_dir(data_dir.join("blobs"))?) {
        let path = entry?.path();
        total += if path == left_out { 0 } else { path.metadata()?.blocks() * 512 };
    }
    Ok(total)
}
