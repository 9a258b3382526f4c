//! An image's layers: tar and PAX headers, paths, links and whiteouts, on their way to ext4.

use std::io::Read;

use tar::{Builder, EntryType, Header};
use warmfork_ext4::{Layer, Options, from_layers};

use crate::Target;

pub const TARGET: Target = Target { name: "image", seeds, check, max_heap_bytes: 272 << 20 };

const BLOCK: usize = 512;
const OPTIONS: Options =
    Options { disk_bytes: Some(32 << 20), max_unpacked_bytes: 4 << 20, max_entries: 1000 };

fn check(input: &[u8]) -> bool {
    let (folder, archive) = (tempfile::tempdir().unwrap(), with_checksums(input));
    let image = folder.path().join("image");
    // Twice, so that each entry also meets what a lower layer left.
    let layers = ["lower", "upper"].map(|name| Layer {
        name: name.into(),
        open: Box::new(|| Ok(Box::new(&archive[..]) as Box<dyn Read + Send>)),
    });
    let is_accepted = from_layers(layers.into(), &image, &OPTIONS).is_ok();
    let files = folder.path().read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap());
    let lengths: Vec<_> = files.map(|file| file.len()).collect();
    assert_eq!(lengths, Vec::from_iter(OPTIONS.disk_bytes.filter(|_| is_accepted)));
    is_accepted
}

fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut archive = input.to_vec();
    for block in archive.chunks_exact_mut(BLOCK).filter(|block| &block[257..262] == b"ustar") {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    archive
}

fn seeds() -> Vec<Vec<u8>> {
    use EntryType::{Char, Directory, Link, Regular, Symlink};
    let long = "long/".repeat(30) + "name";
    let tree = [(Directory, "a", ""), (Regular, "a/file", ""), (Link, "a/same", "a/file")];
    let links = [(Directory, "b", ""), (Symlink, "c", "/b"), (Regular, "c/through", "")];
    let whiteouts = [(Regular, "a/.wh.file", ""), (Regular, "a/.wh..wh..opq", "")];
    let odd = [(Regular, &*long, ""), (Symlink, "far", &*long), (Char, "device", "")];
    let records = [("path", "renamed"), ("mtime", "1.5"), ("SCHILY.xattr.user.note", "text")];
    let plain = [&tree[..], &links, &whiteouts, &odd].map(|entries| archive(&[], entries));
    plain.into_iter().chain([archive(&records, &[(Regular, "file", "")])]).collect()
}

/// `records` are for the first of the `entries`, which are each a kind, a path and a link's target.
fn archive(records: &[(&str, &str)], entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut builder = Builder::new(Vec::new());
    let records = records.iter().map(|(key, value)| (*key, value.as_bytes()));
    builder.append_pax_extensions(records).unwrap();
    for &(kind, path, target) in entries {
        let (mut header, data) = (Header::new_gnu(), if kind.is_file() { "data" } else { "" });
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(data.len() as u64);
        header.set_device_major(1).and_then(|()| header.set_device_minor(3)).unwrap();
        match target {
            "" => builder.append_data(&mut header, path, data.as_bytes()),
            _ => builder.append_link(&mut header, path, target),
        }
        .unwrap();
    }
    builder.into_inner().unwrap()
}
