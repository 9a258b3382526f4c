//! virtio-blk over a copy-on-write disk.
//!
//! It offers no flush: an overlay outlives its guest only in a snapshot, which is synced as a whole.

mod limiter;

pub use limiter::Limiter;
use warmfork_layers::CowDisk;

use super::Device;
use super::queue::{Chain, Queue};

const SECTOR_BYTES: u64 = 512;
const MAX_SEGMENT_BYTES: u32 = 64 * 1024;
const MAX_SEGMENTS: u32 = 126;
const MAX_REQUEST_BYTES: usize = (MAX_SEGMENT_BYTES * MAX_SEGMENTS) as usize;
/// Its header and its status.
const FRAMING_BYTES: usize = 17;
const BOUNCE_BYTES: usize = 64 * 1024;

const LIMITS_SEGMENT_SIZE: u64 = 1 << 1;
const LIMITS_SEGMENT_COUNT: u64 = 1 << 2;

const READ: u32 = 0;
const WRITE: u32 = 1;

const OK: u8 = 0;
const IO_ERROR: u8 = 1;
const UNSUPPORTED: u8 = 2;

pub struct Block {
    pub disk: CowDisk,
    pub limiter: Option<Limiter>,
    /// Whether the limiter has left requests in the queue, of which the driver will not tell again.
    pub has_backlog: bool,
    /// Grows with use, so that a guest that leaves its disk alone pays nothing.
    bounce: Vec<u8>,
}

impl Block {
    pub fn new(disk: CowDisk) -> Self {
        Self { disk, limiter: None, has_backlog: false, bounce: Vec::new() }
    }

    fn admits(&mut self, request: &Chain) -> bool {
        self.limiter.as_mut().is_none_or(|limiter| {
            let bytes = request.readable.remaining() + request.writable.remaining();
            limiter.admits(bytes.saturating_sub(FRAMING_BYTES).min(MAX_REQUEST_BYTES) as u64)
        })
    }

    /// The status, or `None` for an I/O error.
    fn execute(&mut self, request: &mut Chain) -> Option<u8> {
        let (mut kind, mut sector) = ([0; 4], [0; 8]);
        request.readable.read(&mut kind)?;
        request.readable.skip(4);
        request.readable.read(&mut sector)?;
        let room_before_status = request.writable.remaining().checked_sub(1)?;
        let (is_read, length) = match u32::from_le_bytes(kind) {
            READ => (true, room_before_status),
            WRITE => (false, request.readable.remaining()),
            _ => return Some(UNSUPPORTED),
        };
        let start = u64::from_le_bytes(sector).checked_mul(SECTOR_BYTES)?;
        let end = start.checked_add(length as u64)?;
        if length > MAX_REQUEST_BYTES || end % SECTOR_BYTES != 0 || end > self.disk.size() {
            return None;
        }
        self.bounce.resize(length.clamp(self.bounce.len(), BOUNCE_BYTES), 0);
        for offset in (start..end).step_by(BOUNCE_BYTES) {
            let piece = &mut self.bounce[..BOUNCE_BYTES.min((end - offset) as usize)];
            if is_read {
                self.disk.read_at(piece, offset).unwrap_or_else(host_disk_failed);
                request.writable.write(piece)?;
            } else {
                request.readable.read(piece)?;
                self.disk.write_at(piece, offset).unwrap_or_else(host_disk_failed);
            }
        }
        Some(OK)
    }
}

/// Passed on as an I/O error, a fault of the host's would be blamed on the guest's code.
fn host_disk_failed(error: std::io::Error) {
    crate::error::die(format_args!("the host's disk failed: {error}"))
}

impl Device for Block {
    const ID: u32 = 2;
    const QUEUES: usize = 1;
    const FEATURES: u64 = LIMITS_SEGMENT_SIZE | LIMITS_SEGMENT_COUNT;

    fn config(&self) -> Vec<u8> {
        let sectors = (self.disk.size() / SECTOR_BYTES).to_le_bytes();
        [&sectors[..], &MAX_SEGMENT_BYTES.to_le_bytes(), &MAX_SEGMENTS.to_le_bytes()].concat()
    }

    fn notify(&mut self, index: usize, queues: &mut [Queue]) {
        let mut requests = queues[index].take_all().into_iter().peekable();
        while let Some(mut request) = requests.next_if(|request| self.admits(request)) {
            let status = self.execute(&mut request).unwrap_or(IO_ERROR);
            request.writable.skip(request.writable.remaining().saturating_sub(1));
            request.writable.write(&[status]);
            queues[index].finish(request);
        }
        self.has_backlog = requests.peek().is_some();
        requests.for_each(|request| queues[index].put_back(request));
    }
}

#[cfg(test)]
mod tests;
