//! The guest's root filesystem, kernel and initramfs.
//!
//! The defaults are made from Debian's signed packages and kept in a [`Cache`], as is an image made
//! from a [`Source`]. Every call blocks. `docs/images.md` is the manual.

mod cache;
mod debian;
mod download;
mod error;
mod ext4;
mod fingerprint;
mod folder;
mod image;
mod initramfs;
mod journalled;
mod kernel;
mod prune;
mod resize;
mod source;
mod tool;

pub use cache::{Cache, Status};
pub use download::download;
pub use error::{Error, ErrorKind};
pub use ext4::check_ext4;
pub use initramfs::Initramfs;
pub use journalled::make_journalled_ext4;
pub use kernel::{Kernel, Module, OnDemand, UnpackedKernel};
pub use source::{Image, ImageConfig, ImageOptions, Source};
pub use tool::MissingTool;

/// Receives one short line, meant for a person, for each step of slow work.
pub type Progress<'a> = &'a (dyn Fn(&str) + Send + Sync);
