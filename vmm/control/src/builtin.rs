//! How a controller drives the built-in monitor.
//!
//! The monitor opens no path: every file arrives as a descriptor beside a [`Command`]. It answers
//! each command with one [`Answer`], in order. The guest's console goes to its standard output and
//! its own complaints to its standard error. It exits when the channel closes.

use serde::{Deserialize, Serialize};

/// The monitor's exit status after the guest reset the machine, as Linux does after a panic.
pub const EXIT_GUEST_RESET: i32 = 80;
/// The monitor's exit status after the guest powered the machine off.
pub const EXIT_GUEST_POWER_OFF: i32 = 81;
/// The monitor's exit status after a triple fault in the guest.
pub const EXIT_GUEST_FAULT: i32 = 82;

/// The version of the state file that [`Command::Save`] writes.
pub const STATE_VERSION: u32 = 1;

/// "The disk" below is the writable overlay, the image, and then the sealed layers, oldest first.
#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Starts a guest. Descriptors: `/dev/kvm`, an ELF kernel, its initramfs, the disk.
    Boot { vcpus: u8, memory_mib: u32, kernel_args: String },
    /// Resumes a saved guest over a private mapping of its memory.
    /// Descriptors: `/dev/kvm`, the state file, the memory file, the disk.
    Restore,
    /// Joins a stream socket to a vsock port of the guest. Descriptor: the stream.
    ///
    /// The answer comes at once. The monitor writes the line `OK\n` to the stream when the guest
    /// accepts, and closes the stream if the guest refuses.
    Connect { port: u32 },
    /// Stops every vCPU and device. Once answered, memory and the overlay no longer change.
    Pause,
    /// Writes a paused guest, and resets its vsock connections, in it and in every restored copy.
    /// Descriptors: an empty state file and an empty memory file, which is left sparse.
    Save,
    /// Lets a paused guest run on.
    Resume,
}

/// `Err` holds the cause, for a person to read.
pub type Answer = Result<(), String>;
