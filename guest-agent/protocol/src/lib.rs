//! The wire protocol between a host and the guest agent.
//!
//! The host connects to [`VSOCK_PORT`]. A [`Link`] turns that connection, and any that replaces it,
//! into one ordered stream of messages each way. The host sends [`Call`]s, several at a time; the
//! agent sends each call's [`Reply::Output`] and [`Reply::Callback`] as they come, and then exactly
//! one other [`Reply`]. Outside a VM the connection is a Unix socket that a [`parent`] is handed.

mod background;
mod bypass;
mod channel;
mod edit;
mod link;
mod message;
pub mod parent;
mod pipe;
mod volume;
mod walk;

pub use background::*;
pub use bypass::Bypass;
pub use channel::{Channel, MAX_DESCRIPTORS};
pub use edit::{Change, EDIT_BATCH_BYTES, Edit, next_batch};
pub use link::{Incoming, Link, LinkError};
pub use message::*;
pub use pipe::*;
pub use volume::*;
pub use walk::Walk;

/// Agents live on inside snapshots, so a version's encoding never changes: variants may be added
/// at the end of an enum, and anything else takes a new version.
pub const VERSION: u32 = 4;
/// Where the agent listens.
pub const VSOCK_PORT: u32 = 52;
/// Where the frames of the guest's network go, once it has one: each is its length (u32,
/// little-endian), a `virtio_net_hdr` and an Ethernet frame.
pub const NETWORK_VSOCK_PORT: u32 = 53;
/// The largest encoded call.
pub const MAX_CALL_BYTES: usize = 20 << 20;
/// The largest encoded reply. Output travels in chunks, so a guest cannot make a host buffer much.
pub const MAX_REPLY_BYTES: usize = MAX_CALLBACK_BYTES + (4 << 10);
/// The largest request of a callback.
pub const MAX_CALLBACK_BYTES: usize = 1 << 20;
/// The most callbacks of one call that await their answers.
pub const MAX_CALLBACKS_IN_FLIGHT: usize = 16;
/// The most output in one reply.
pub const MAX_CHUNK_BYTES: usize = 32 << 10;
/// What the agent prints to the console once it listens.
pub const READY_LINE: &str = "warmfork-agent: listening";
/// `PATH`, unless a setting has one.
pub const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
