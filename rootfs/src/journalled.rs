//! An empty filesystem that survives a crash, for a disk that outlives its guest.

use std::fs::File;
use std::path::Path;

use crate::error::{During, Error};
use crate::tool::MKE2FS;

/// Spelled out, so that every host makes the same filesystem.
const FEATURES: &str = "none,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,\
                        has_journal,huge_file,large_file,metadata_csum,sparse_super,sparse_super2";
/// Little is written, and all of it at the start. `discard` marks the inode tables as zeroed.
const OPTIONS: &str = "discard,lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,\
                       packed_meta_blocks=1,root_owner=0:0";

/// Makes `image` a sparse file of `bytes` that holds one.
pub fn make_journalled_ext4(image: &Path, bytes: u64) -> Result<(), Error> {
    File::create(image).and_then(|file| file.set_len(bytes)).during("create", image)?;
    let mut mke2fs = MKE2FS.command()?;
    mke2fs
        .args(["-q", "-F", "-b", "4096", "-I", "256", "-i", "16384", "-m", "0"])
        .args(["-O", FEATURES, "-E", OPTIONS])
        .args(image.file_name())
        .env("MKE2FS_CONFIG", "/dev/null")
        .current_dir(image.parent().unwrap_or(Path::new(".")));
    MKE2FS.run(&mut mke2fs).map(drop)
}
