//! How a controller drives the built-in monitor.
//!
//! The monitor opens no path: every file arrives as a descriptor beside a [`Command`]. It answers
//! each command with one [`Answer`], in order. The guest's console goes to its standard output and
//! its own complaints to its standard error. It exits when the channel closes.
//!
//! A monitor outlives its controller's release, so variants are only ever added, at the end.

use std::num::NonZeroU64;
use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::servers::Region;

/// The monitor's exit status after the guest reset the machine, as Linux does after a panic.
pub const EXIT_GUEST_RESET: i32 = 80;
/// The monitor's exit status after the guest powered the machine off.
pub const EXIT_GUEST_POWER_OFF: i32 = 81;
/// The monitor's exit status after a triple fault in the guest.
pub const EXIT_GUEST_FAULT: i32 = 82;

/// The version of the state file that [`Command::Save`] writes.
pub const STATE_VERSION: u32 = 2;

/// "A stack" below is its map and then its layers. "The disk" is an overlay and then a stack.
///
/// A capture is [`Command::Precopy`] until few pages are left, then [`Command::Save`],
/// [`Command::Flush`] and [`Command::Commit`]. One that is given up loses nothing: the next has
/// its pages too.
///
/// Pages leave in batches, each through a pipe of its own: the number of runs, each run's start and
/// end among the memory's bytes (all as little-endian u64), and then the runs.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Starts a guest. Descriptors: `/dev/kvm`, an ELF kernel, its initramfs, the disk.
    Boot { vcpus: u8, memory_mib: u32, kernel_args: String, cpu_features: Option<Vec<u32>> },
    /// Makes memory whose pages another process supplies, for the next [`Command::Restore`].
    /// Descriptor: `/dev/userfaultfd`, or none to use the system call. Answered by
    /// [`Reply::Regions`], with a userfaultfd.
    PageMemory { memory_mib: u32 },
    /// Restores a saved guest, but does not run it. Descriptors: `/dev/kvm`, the state file, the
    /// disk; and unless memory has been made, a stack of plain layers, which are mapped privately.
    /// Answered by [`Reply::Regions`].
    Restore(Prefault),
    /// Joins a stream socket to a vsock port of the guest. Descriptor: the stream.
    ///
    /// The answer comes at once. The monitor writes the line `OK\n` to the stream when the guest
    /// accepts, and closes the stream if the guest refuses.
    Connect { port: u32 },
    /// Changes nothing.
    Ping,
    /// Sends a batch of changed pages, while the guest runs. Descriptor: its pipe. Answered by
    /// [`Reply::RoundEnded`] once all that had changed when the round began has been sent.
    Precopy { is_first: bool },
    /// Stops the guest just long enough to keep its state and the pages not yet sent, and to give
    /// it a new overlay. Its vsock connections are reset, in it and in every restored copy.
    /// Descriptors: an empty state file, the overlay, the pipe of the last batch. Answered by
    /// [`Reply::Paused`].
    Save,
    /// Sends the last batch, if that has not begun.
    Flush,
    /// The capture is stored, so the next holds only what changes after it. Descriptors: the stack
    /// that its disk became.
    Commit,
    /// Replaces the disk's limits. They are no part of a saved state.
    LimitDisk(DiskRates),
    /// Refused, with this text as the reason. A new controller skips the answers before that one.
    Mark(String),
    /// Runs a guest that has been restored. Its clocks go on from the instant of its save.
    Start,
    /// Shares again the pages that the guest has written but not changed, which stops it for a
    /// moment. It works once, and not if there are many, if its memory is paged, or after a capture.
    Trim,
}

/// A guest that has written more is not trimmed, as it stands still while its pages are compared.
pub const MAX_TRIMMED_BYTES: u64 = 8 << 20;

/// What is done about the pages that a restored guest will touch.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub enum Prefault {
    #[default]
    None,
    /// Only a page that it touches is mapped, and not its neighbours, so that they can be learned.
    Watched,
    /// These are mapped ahead. The second are among the first, and get private copies.
    Map { touched: Pages, written: Pages },
}

/// Each run's first page among the memory's, and its length in pages.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pages(Vec<(u64, u64)>);

impl Pages {
    const BYTES: u64 = 4096;

    pub fn of(offsets: &[Range<u64>]) -> Self {
        let run = |it: &Range<u64>| (it.start / Self::BYTES, (it.end - it.start) / Self::BYTES);
        Self(offsets.iter().map(run).collect())
    }

    pub fn offsets(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|(first, count)| first * Self::BYTES..(first + count) * Self::BYTES)
    }
}

/// The default is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskRates {
    pub bytes_per_second: Option<NonZeroU64>,
    pub operations_per_second: Option<NonZeroU64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Regions(Vec<Region>),
    /// With the bytes that changed during it.
    RoundEnded(u64),
    /// With the time from the first vCPU stopped to the last resumed.
    Paused(Duration),
}

/// `Err` holds the cause, for a person to read.
pub type Answer = Result<Reply, String>;
