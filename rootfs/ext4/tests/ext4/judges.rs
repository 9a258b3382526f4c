//! Reads an image by every means but our writer.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::UNIX_EPOCH;

use ext4_view::Ext4;
use tempfile::TempDir;
use walkdir::WalkDir;
use warmfork_ext4::Options;

use crate::{convert, run, scratch};

pub fn is_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        eprintln!("only root can mount the image, so Linux does not read it in this run");
    }
    is_root
}

fn e2fsprogs(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", format!("{}:/usr/sbin:/sbin", std::env::var("PATH").unwrap()));
    command
}

/// Some complaints leave its status at zero, so it must say nothing beyond its passes and a total.
pub fn fsck(image: &Path) {
    let report = run(e2fsprogs("e2fsck").arg("-fn").arg(image));
    assert_eq!(report.lines().filter(|line| !line.starts_with("Pass ")).count(), 1, "{report}");
}

pub fn debugfs(image: &Path, request: &str) -> String {
    run(e2fsprogs("debugfs").args(["-R", request]).arg(image))
}

pub fn view(image: &Path) -> Ext4 {
    Ext4::load_from_path(image).unwrap()
}

/// The names in a folder, sorted and joined by spaces.
pub fn names(image: &Path, folder: &str) -> String {
    let entries = view(image).read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|it| it.unwrap().file_name().display().to_string()).collect();
    names.retain(|name| ![".", "..", "lost+found"].contains(&name.as_str()));
    names.sort();
    names.join(" ")
}

pub fn digest(content: impl std::io::Read) -> blake3::Hash {
    blake3::Hasher::new().update_reader(content).unwrap().finalize()
}

pub struct Mounted(pub TempDir);

impl Mounted {
    pub fn new(image: &Path, options: &str) -> Self {
        let dir = scratch();
        let options = format!("loop,{options}");
        run(Command::new("mount").args(["-t", "ext4", "-o", &options]).arg(image).arg(dir.path()));
        Self(dir)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(self.0.path()).status();
    }
}

/// Each path's time, and all else about it.
fn listing(root: &Path) -> BTreeMap<PathBuf, ((i64, i64), String)> {
    let mut first_names = HashMap::new();
    let mut scratch = vec![0; 1 << 16];
    let describe = |found: walkdir::Result<walkdir::DirEntry>| {
        let path = found.unwrap().into_path();
        let name = path.strip_prefix(root).unwrap().to_owned();
        let is = fs::symlink_metadata(&path).unwrap();
        let length = rustix::fs::llistxattr(&path, &mut scratch[..]).unwrap();
        let mut xattrs = BTreeMap::new();
        let keys = scratch[..length].to_vec();
        for key in keys.split(|&it| it == 0).filter(|it| !it.is_empty()) {
            let length = rustix::fs::lgetxattr(&path, key, &mut scratch[..]).unwrap();
            let value = scratch[..length].escape_ascii().to_string();
            xattrs.insert(key.escape_ascii().to_string(), value);
        }
        xattrs.remove("security.selinux");
        let about = format!(
            "{:o} {}:{} device {:x} links {:?} as {:?} to {:?} holds {:?} {xattrs:?}",
            is.mode(),
            is.uid(),
            is.gid(),
            is.rdev(),
            (!is.is_dir()).then(|| is.nlink()),
            first_names.entry(is.ino()).or_insert(name.clone()),
            fs::read_link(&path).ok(),
            is.is_file().then(|| digest(File::open(&path).unwrap())),
        );
        (name, ((is.mtime(), is.mtime_nsec()), about))
    };
    let mut all: BTreeMap<_, _> =
        WalkDir::new(root).sort_by_file_name().into_iter().map(describe).collect();
    all.remove(Path::new("lost+found"));
    all
}

/// Where no entry says when a folder was changed, umoci leaves a time after `stamped_since`.
pub fn assert_holds(image: &Path, reference: &Path, stamped_since: i64) {
    let mounted = Mounted::new(image, "ro");
    let (ours, theirs) = (listing(mounted.0.path()), listing(reference));
    let unmatched = |a: &BTreeMap<PathBuf, _>, b: &BTreeMap<_, _>| {
        a.keys().filter(|path| !b.contains_key(*path)).cloned().collect::<Vec<_>>()
    };
    let (extra, missing) = (unmatched(&ours, &theirs), unmatched(&theirs, &ours));
    assert!(extra.is_empty() && missing.is_empty(), "extra: {extra:?}, missing: {missing:?}");
    let view = view(image);
    for ((path, ours), theirs) in ours.iter().zip(theirs.values()) {
        assert_eq!(ours.1, theirs.1, "{path:?}");
        let is = fs::symlink_metadata(reference.join(path)).unwrap();
        if !is.is_dir() || is.mtime() < stamped_since {
            assert_eq!(ours.0, theirs.0, "the time of {path:?}");
        }
        let inside = [b"/", path.as_os_str().as_bytes()].concat();
        assert_eq!(view.symlink_metadata(&inside[..]).unwrap().uid(), is.uid(), "{path:?}");
    }
}

/// Returns a folder with our `image`.
pub fn assert_like_umoci(layers: &[Vec<u8>]) -> TempDir {
    let dir = scratch();
    let image = dir.path().join("image");
    convert(layers, &image, &Options::default()).unwrap();
    fsck(&image);
    if is_root() {
        let started = UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 - 1;
        let umoci = |arguments: &str| {
            let script = format!("umask 022 && exec umoci {arguments}");
            run(Command::new("sh").args(["-c", &script]).current_dir(&dir))
        };
        umoci("init --layout oci");
        umoci("new --image oci:test");
        for layer in layers {
            fs::write(dir.path().join("layer"), layer).unwrap();
            umoci("raw add-layer --image oci:test layer");
        }
        umoci("raw unpack --image oci:test tree");
        assert_holds(&image, &dir.path().join("tree"), started);
    }
    dir
}
