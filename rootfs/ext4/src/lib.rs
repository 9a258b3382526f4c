//! Writes layers or a folder as an ext4 file, with no privilege, no mount and no unpacked tree.
//!
//! File data goes from the stream straight into the image's blocks. Only names and attributes stay
//! in memory, and once the last layer is applied they are written around the data that survived.
//! The same input always gives the same bytes.
//!
//! The writer is our own. `mke2fs -d` wants the tree on the host first, where a plain user cannot
//! keep owners or devices, and `arcbox-ext4` skips devices and FIFOs, indexes no folder, and has
//! no group checksums, without which an unused inode table cannot be marked as such.

mod budget;
mod disk;
mod error;
mod folder;
mod layers;
mod tree;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use budget::Budget;
use disk::Store;
pub use error::{Error, Refusal};
use tree::Tree;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    /// The image's length, rounded down to 4 KiB. With `None` it is at least 4 GiB, of which at
    /// least 3 GiB are free. Free space takes none on the host.
    pub disk_bytes: Option<u64>,
    /// What all layers together may expand to, the holes of sparse files included.
    pub max_unpacked_bytes: u64,
    /// How many entries all layers together may have. Each takes about 200 bytes of memory.
    pub max_entries: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self { disk_bytes: None, max_unpacked_bytes: 128 << 30, max_entries: 5_000_000 }
    }
}

/// A tar archive: plain, or compressed with gzip, zstd or xz.
pub struct Layer<'a> {
    /// For messages.
    pub name: String,
    /// Called once the layers below are applied, and may block. The stream is read to its very
    /// end, so it can check a digest there.
    #[allow(clippy::type_complexity)]
    pub open: Box<dyn FnOnce() -> io::Result<Box<dyn Read + Send + 'a>> + Send + 'a>,
}

/// Applies `layers`, bottom first, by the OCI rules. A failure leaves no `image`.
pub fn from_layers(layers: Vec<Layer>, image: &Path, options: &Options) -> Result<(), Error> {
    convert(image, options, |draft| {
        layers.into_iter().try_for_each(|layer| layers::apply(layer, draft))?;
        layers::drop_markers(&mut draft.tree);
        Ok(())
    })
}

/// Copies `folder` and follows no link in it. What belongs to the calling user becomes root's.
/// A failure leaves no `image`.
pub fn from_folder(folder: &Path, image: &Path, options: &Options) -> Result<(), Error> {
    convert(image, options, |draft| folder::copy(folder, draft))
}

/// An image whose file data is being written, and whose tree is still in memory.
struct Draft<'a> {
    image: &'a Path,
    tree: Tree,
    store: Store,
    budget: Budget,
}

fn convert(
    image: &Path,
    options: &Options,
    fill: impl FnOnce(&mut Draft) -> Result<(), Error>,
) -> Result<(), Error> {
    let file = File::options().read(true).write(true).create(true).truncate(true).open(image);
    let file = file.map_err(|cause| Error::Write { image: image.into(), cause })?;
    let mut draft =
        Draft { image, tree: Tree::new(), store: Store::new(file), budget: Budget::new(options) };
    let outcome = fill(&mut draft).and_then(|()| {
        disk::finish(draft.tree, draft.store, options.disk_bytes)
            .map_err(|fault| fault.at("the image", None, image))
    });
    if outcome.is_err() {
        let _ = fs::remove_file(image);
    }
    outcome
}
