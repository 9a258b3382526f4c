//! Volumes: block devices of the guest's, whose requests a pump carries to the host.
//!
//! The host connects to the port of the volume's slot and sends a byte. The pump sends a [`Tally`],
//! and then one [`BlockRequest`] at a time, with any bytes to write. The host answers with an
//! `errno` (u32) and any bytes that were read. One that was not answered is sent again on the next
//! connection. Integers are little-endian.

use serde::{Deserialize, Serialize};

use crate::Limits;

pub const MAX_VOLUMES: usize = 4;
/// That of slot 0.
pub const VOLUME_VSOCK_PORT: u32 = 54;
/// The most that one request reads or writes.
pub const MAX_TRANSFER_BYTES: u32 = 1 << 20;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum VolumeOrder {
    /// Makes a new device. Any earlier one in that slot fails from now on, and is unmounted.
    Plug { slot: u8, token: u64, bytes: u64 },
    /// Does nothing to one that is mounted.
    Mount { slot: u8, path: String },
    /// Writes back what the guest has cached of them. Answered as a command is.
    Sync(Limits),
}

/// How many changes a device has made. Its filesystem may go on over a volume that has them all
/// and no other, since nothing that it has cached is then stale.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Tally {
    pub token: u64,
    pub answered: u64,
    /// One more, while it awaits an answer.
    pub sent: u64,
}

impl Tally {
    pub fn encode(self) -> Vec<u8> {
        [self.token, self.answered, self.sent].map(u64::to_le_bytes).concat()
    }

    pub fn decode(bytes: [u8; 24]) -> Self {
        let [token, answered, sent] = words(bytes);
        Self { token, answered, sent }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct BlockRequest {
    /// As NBD numbers them.
    pub kind: u32,
    pub length: u32,
    pub offset: u64,
    /// [`Tally::sent`], with this one.
    pub changes: u64,
}

impl BlockRequest {
    pub const READ: u32 = 0;
    pub const WRITE: u32 = 1;
    pub const FLUSH: u32 = 3;
    pub const TRIM: u32 = 4;

    pub fn encode(self) -> Vec<u8> {
        let first = u64::from(self.length) << 32 | u64::from(self.kind);
        [first, self.offset, self.changes].map(u64::to_le_bytes).concat()
    }

    pub fn decode(bytes: [u8; 24]) -> Self {
        let [first, offset, changes] = words(bytes);
        Self { kind: first as u32, length: (first >> 32) as u32, offset, changes }
    }
}

fn words(bytes: [u8; 24]) -> [u64; 3] {
    std::array::from_fn(|index| u64::from_le_bytes(bytes.as_chunks().0[index]))
}
