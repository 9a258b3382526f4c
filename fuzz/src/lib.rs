//! Fuzz targets for what a guest, or a stranger's pack, can make us parse.
//!
//! A target is a function from any bytes, which panics if an invariant breaks. It supplies magic
//! numbers and checksums itself, so that the bytes reach the parser behind them. libFuzzer drives
//! the targets in `main.rs`, and seeded mutations do in `tests/`.

mod devices;
mod frames;
mod heap;
mod image;
mod layers;
mod link;
mod manifest;
mod pack;
mod script;

use std::sync::{Mutex, PoisonError};

pub struct Target {
    pub name: &'static str,
    /// Valid inputs, from which mutation starts.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Also tells whether the input was accepted, as every seed must be.
    check: fn(&[u8]) -> bool,
    /// For an input of a few KiB, with what the target itself needs.
    max_heap_bytes: usize,
}

pub const TARGETS: [Target; 8] = [
    link::TARGET,
    devices::VIRTIO,
    devices::VSOCK,
    frames::TARGET,
    manifest::TARGET,
    layers::TARGET,
    pack::TARGET,
    image::TARGET,
];

impl Target {
    pub fn named(name: &str) -> Option<&'static Self> {
        TARGETS.iter().find(|target| target.name == name)
    }

    /// Whether `input` was accepted. Panics on a finding.
    pub fn run(&self, input: &[u8]) -> bool {
        // The heap is measured for the whole process.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        let (is_accepted, bytes) = heap::peak_during(|| (self.check)(input));
        assert!(bytes <= self.max_heap_bytes, "{} bytes of input took {bytes}", input.len());
        is_accepted
    }
}
