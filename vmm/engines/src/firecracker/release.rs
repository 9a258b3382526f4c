//! The makers' release that `warmfork setup firecracker` installs.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::error::{During, Error};

pub const RELEASE_URL: &str = "https://github.com/firecracker-microvm/firecracker/releases/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz";
pub const RELEASE_SHA256: &str = "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6";
const MEMBER: &str = "release-v1.16.1-x86_64/firecracker-v1.16.1-x86_64";

/// Writes the executable from a verified release archive to `target`.
pub fn unpack(archive: &Path, target: &Path) -> Result<(), Error> {
    let unpack = || -> io::Result<()> {
        let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(File::open(archive)?));
        for entry in archive.entries()? {
            let mut entry = entry?;
            if entry.path()?.ends_with(MEMBER) {
                let mut file = File::create_new(target)?;
                io::copy(&mut entry, &mut file)?;
                file.set_permissions(Permissions::from_mode(0o755))?;
                return file.sync_all();
            }
        }
        Err(io::Error::other(format!("the archive holds no {MEMBER}")))
    };
    unpack().during("unpacking Firecracker")
}
