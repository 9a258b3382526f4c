//! The default image: Debian with Python and numpy, as an ext4 file.

mod bootstrap;
mod mkfs;
mod tree;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::debian::{Index, Mirrors, PackageName, SUITE};
use crate::tool::{self, APT_CACHE, APT_GET, DEBUGFS, DPKG_DEB, MKE2FS, POD2USAGE};
use crate::{Cache, Error, MissingTool, Progress};
use bootstrap::Mode;
use tree::Tree;

/// Part of each image's name. Raise it when the same packages would give a different image.
const RECIPE_VERSION: u32 = 1;

/// Added to apt and Debian's essential set, which has bash, coreutils, findutils, grep, gzip,
/// mawk, sed, tar and util-linux.
const BASE_PACKAGES: [&str; 13] = [
    "ca-certificates",
    "curl",
    "e2fsprogs",
    "iproute2",
    "less",
    "mount",
    "netbase",
    "openssl",
    "procps",
    "python-is-python3",
    "python3",
    "python3-numpy",
    "xz-utils",
];

impl Cache {
    /// The default image with `extra_packages` added: a sparse ext4 file that never changes.
    pub fn default_image(
        &self,
        extra_packages: &[String],
        progress: Progress,
    ) -> Result<PathBuf, Error> {
        let extras = parse_extras(extra_packages)?;
        self.entry(&entry_name(&extras), progress, |work| build(&extras, work, progress))
    }
}

fn parse_extras(names: &[String]) -> Result<BTreeSet<PackageName>, Error> {
    let extras = names.iter().filter(|name| !BASE_PACKAGES.contains(&name.as_str()));
    extras.map(|name| PackageName::parse(name)).collect()
}

fn package_list(extras: &BTreeSet<PackageName>) -> String {
    let names = BASE_PACKAGES.into_iter().chain(extras.iter().map(PackageName::as_str));
    names.collect::<Vec<_>>().join(",")
}

pub(crate) fn entry_name(extras: &BTreeSet<PackageName>) -> String {
    let digest = Sha256::digest(format!("{RECIPE_VERSION} {}", package_list(extras)));
    format!("images/{SUITE}-{}.ext4", hex::encode(&digest[..12]))
}

pub(crate) fn missing_tools() -> Vec<MissingTool> {
    let tools = [POD2USAGE, APT_GET, APT_CACHE, DPKG_DEB, MKE2FS, DEBUGFS];
    tools.iter().filter_map(|tool| tool.missing()).chain(Mode::available().err()).collect()
}

fn build(
    extras: &BTreeSet<PackageName>,
    work: &Path,
    progress: Progress,
) -> Result<PathBuf, Error> {
    tool::require(missing_tools())?;
    let mirrors = Mirrors::from_env()?;
    progress("Making the guest image from Debian's packages; later runs reuse it");
    // mmdebstrap fetches the index again, but it reads a name that it does not know as a pattern,
    // and its exit status does not tell a network fault from any other.
    let index = Index::fetch(&mirrors, work, progress)?;
    index.check_installable(extras)?;
    let mut tree = bootstrap::install(&package_list(extras), (&mirrors, &index), work, progress)?;
    reset_identity(&mut tree)?;

    progress("Writing the ext4 filesystem");
    let image = work.join("image.ext4");
    mkfs::write_image(&tree, &image)?;
    Ok(image)
}

/// Replaces the files that came from this host, and makes those that the guest agent rewrites.
fn reset_identity(tree: &mut Tree) -> Result<(), Error> {
    tree.replace_file("etc/hostname", "warmfork\n")?;
    tree.replace_file("etc/hosts", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost\n")?;
    tree.replace_file("etc/machine-id", "")?;
    tree.replace_file("etc/resolv.conf", "")?;
    tree.replace_file("etc/apt/sources.list", &Mirrors::default().sources_list(None))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name_for(packages: &[&str]) -> String {
        let packages: Vec<String> = packages.iter().map(|name| name.to_string()).collect();
        entry_name(&parse_extras(&packages).unwrap())
    }

    #[test]
    fn the_name_depends_only_on_the_set_of_added_packages() {
        assert_eq!(name_for(&["jq", "git"]), name_for(&["git", "jq", "git", "curl"]));
        assert_ne!(name_for(&["jq", "git"]), name_for(&["jq"]));
        assert_ne!(name_for(&["jq"]), name_for(&[]));
    }
}
