//! Each kind of source becomes an ext4 file. The images are made by umoci and skopeo, and the
//! registry is Debian's, on loopback.

mod bench;
mod files;
mod prune;
mod pull;
#[path = "../../registry/tests/support/registry.rs"]
mod registry;
mod resize;
mod saved;
