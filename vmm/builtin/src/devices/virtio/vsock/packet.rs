//! The header that starts every vsock packet.

use vm_memory::ByteValued;

pub const HOST_CID: u64 = 2;
pub const GUEST_CID: u64 = 3;
pub const HEADER_BYTES: usize = size_of::<Header>();
pub const STREAM: u16 = 1;

pub mod op {
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RESET: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const DATA: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;
}

/// The flags of a shutdown: what its sender will no longer do.
pub const NO_RECEIVE: u32 = 1;
pub const NO_SEND: u32 = 2;
pub const NEITHER: u32 = NO_RECEIVE | NO_SEND;

/// Little-endian, like the only hosts that this crate builds for.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, packed)]
pub struct Header {
    pub source_cid: u64,
    pub destination_cid: u64,
    pub source_port: u32,
    pub destination_port: u32,
    pub length: u32,
    pub socket_type: u16,
    pub op: u16,
    pub flags: u32,
    /// How many bytes the sender can hold for this connection.
    pub buffer_bytes: u32,
    /// How many it has passed on so far, wrapping.
    pub forwarded: u32,
}

// SAFETY: the struct is packed integers, so it has no padding and any bytes are a valid value.
unsafe impl ByteValued for Header {}

impl Header {
    pub fn to_guest(op: u16, host_port: u32, guest_port: u32) -> Self {
        Self {
            source_cid: HOST_CID,
            destination_cid: GUEST_CID,
            source_port: host_port,
            destination_port: guest_port,
            socket_type: STREAM,
            op,
            ..Self::default()
        }
    }
}
