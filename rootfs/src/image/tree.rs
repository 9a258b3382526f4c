//! A root filesystem as a folder that a plain user can own. The owners and modes that its files
//! must have in the image are kept beside it.

use std::collections::HashMap;
use std::fs::{self, Permissions};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use tar::EntryType;

use crate::error::{During, Error};

#[derive(Debug, Clone, Copy)]
pub(super) struct Access {
    pub uid: u64,
    pub gid: u64,
    /// The permission bits, with setuid, setgid and sticky.
    pub mode: u32,
}

pub(super) struct Tree {
    root: PathBuf,
    access: HashMap<PathBuf, Access>,
}

impl Tree {
    pub(super) fn unpack(archive: impl Read, root: PathBuf) -> Result<Self, Error> {
        let mut tree = Self { root, access: HashMap::new() };
        tree.add_entries(archive).during("unpack into", &tree.root)?;
        Ok(tree)
    }

    fn add_entries(&mut self, archive: impl Read) -> io::Result<()> {
        fs::create_dir(&self.root)?;
        for entry in tar::Archive::new(BufReader::new(archive)).entries()? {
            let mut entry = entry?;
            let is_name = |part: &Component| matches!(part, Component::Normal(_));
            let path: PathBuf = entry.path()?.components().filter(is_name).collect();
            let header = entry.header();
            let kind = header.entry_type();
            let access =
                Access { uid: header.uid()?, gid: header.gid()?, mode: header.mode()? & 0o7777 };
            // The guest mounts its own /dev.
            let is_node = matches!(kind, EntryType::Char | EntryType::Block | EntryType::Fifo);
            if is_node || (!kind.is_dir() && is_ballast(&path)) || !entry.unpack_in(&self.root)? {
                continue;
            }
            // On the host nothing is setuid, and everything can be read and deleted.
            let needed = if kind.is_dir() { 0o700 } else { 0o400 };
            if (kind.is_dir() || kind.is_file()) && access.mode & needed != needed {
                let mode = Permissions::from_mode(access.mode & 0o777 | needed);
                fs::set_permissions(self.root.join(&path), mode)?;
            }
            self.access.insert(path, access);
        }
        Ok(())
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    /// What `path`, relative to the root, must have in the image. A file that the archive lacked
    /// is root's, and readable by all.
    pub(super) fn access(&self, path: &Path) -> Access {
        self.access.get(path).copied().unwrap_or(Access { uid: 0, gid: 0, mode: 0o644 })
    }

    /// Puts a regular file at `path`, without following a link that is there.
    pub(super) fn replace_file(&mut self, path: &str, content: &str) -> Result<(), Error> {
        self.access.remove(Path::new(path));
        let path = self.root.join(path);
        let _ = fs::remove_file(&path);
        fs::File::create_new(&path)
            .and_then(|mut file| io::Write::write_all(&mut file, content.as_bytes()))
            .during("write", &path)
    }
}

/// Files that no program in a sandbox reads. Their folders stay, as packages' scripts expect.
fn is_ballast(path: &Path) -> bool {
    let is_under = |dirs: &[&str]| dirs.iter().any(|dir| path.starts_with(dir));
    is_under(&["usr/share/man", "usr/share/info", "usr/share/locale", "usr/share/lintian"])
        || (is_under(&["usr/share/doc"]) && path.iter().count() > 4 && !path.ends_with("copyright"))
        || (is_under(&["usr/lib/python3/dist-packages/numpy"]) && path.iter().any(|p| p == "tests"))
        || (is_under(&["var/cache/debconf"]) && path.to_string_lossy().ends_with("-old"))
}
