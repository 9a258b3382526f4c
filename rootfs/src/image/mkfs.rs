//! Writes a tree as an ext4 file, with no privilege and no mount.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use walkdir::WalkDir;

use super::tree::Tree;
use crate::error::{During, Error};
use crate::tool::{MKE2FS, edit_ext4};

const GIB: u64 = 1 << 30;
const MIN_SIZE: u64 = 4 * GIB;

/// Spelled out, so that every host makes the same filesystem. There is no journal, because a
/// guest's disk never outlives its memory, and no spare superblock or room to resize.
const FEATURES: &str = "none,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,\
                        huge_file,large_file,metadata_csum,sparse_super,sparse_super2";

/// `discard` lets mke2fs mark the inode tables as zeroed while they stay holes. Without the mark,
/// each guest's kernel would write zeros over them.
const OPTIONS: &str = "discard,lazy_itable_init=1,no_copy_xattrs,num_backup_sb=0,root_owner=0:0";

pub(super) fn write_image(tree: &Tree, image: &Path) -> Result<(), Error> {
    let (corrections, content_bytes) = survey(tree)?;
    let size = MIN_SIZE + content_bytes / GIB * GIB;
    File::create_new(image).and_then(|file| file.set_len(size)).during("create", image)?;

    // The tools read `?` in an image's path as the start of options, so they get only its name.
    let dir = image.parent().unwrap_or(Path::new("."));
    let name = image.file_name().unwrap_or_default();
    let mut mke2fs = MKE2FS.command()?;
    mke2fs
        .args(["-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0"])
        .args(["-O", FEATURES, "-E", OPTIONS, "-d"])
        .args([tree.root().as_os_str(), name])
        .env("MKE2FS_CONFIG", "/dev/null")
        .current_dir(dir);
    MKE2FS.run(&mut mke2fs)?;

    edit_ext4(image, &corrections)?;
    fs::set_permissions(image, Permissions::from_mode(0o444)).during("protect", image)
}

/// Returns the debugfs commands that turn the owners and modes that mke2fs copies from the host
/// into the right ones, and the bytes that the tree takes.
fn survey(tree: &Tree) -> Result<(Vec<u8>, u64), Error> {
    let mut script = Vec::new();
    let mut content_bytes = 0;
    for found in WalkDir::new(tree.root()).min_depth(1) {
        let found = found.during("list", tree.root())?;
        let on_host = found.metadata().during("read", found.path())?;
        content_bytes += on_host.len().next_multiple_of(4096);
        let path = found.path().strip_prefix(tree.root()).expect("the walk stays in the tree");
        let wanted = tree.access(path);
        let file_type = on_host.mode() & !0o7777;
        let mode = if on_host.is_symlink() { on_host.mode() } else { file_type | wanted.mode };
        for (field, actual, wanted) in [
            ("uid", on_host.uid(), wanted.uid),
            ("gid", on_host.gid(), wanted.gid),
            ("mode", on_host.mode(), mode.into()),
        ] {
            if u64::from(actual) != wanted {
                set_inode_field(&mut script, path, field, wanted).during("record", found.path())?;
            }
        }
    }
    Ok((script, content_bytes))
}

fn set_inode_field(script: &mut Vec<u8>, path: &Path, field: &str, to: u64) -> std::io::Result<()> {
    script.extend(b"set_inode_field \"/");
    for &byte in path.as_os_str().as_bytes() {
        match byte {
            b'\n' | b'\r' => return Err(std::io::Error::other("its name has a line break")),
            b'"' => script.extend(b"\"\""),
            _ => script.push(byte),
        }
    }
    writeln!(script, "\" {field} {to}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tool::DEBUGFS;

    #[test]
    fn owners_and_special_bits_reach_the_image_and_not_the_host() {
        let name = "a \"quoted\" name";
        let mut header = tar::Header::new_gnu();
        header.set_size(2);
        header.set_uid(70_000);
        header.set_gid(42);
        header.set_mode(0o6111);
        let mut archive = tar::Builder::new(Vec::new());
        archive.append_data(&mut header, name, &b"hi"[..]).unwrap();
        let dir = tempfile::tempdir().unwrap();
        let tree = Tree::unpack(&*archive.into_inner().unwrap(), dir.path().join("tree")).unwrap();
        let image = dir.path().join("image.ext4");
        write_image(&tree, &image).unwrap();

        assert_eq!(fs::metadata(tree.root().join(name)).unwrap().mode() & 0o7000, 0);
        let listing = DEBUGFS.run(DEBUGFS.command().unwrap().args(["-R", "ls -p"]).arg(&image));
        let listing = String::from_utf8(listing.unwrap().stdout).unwrap();
        assert!(listing.contains(&format!("/106111/70000/42/{name}/2/")), "{listing}");
    }
}
