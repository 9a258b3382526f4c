//! The file that holds what one step of a build changed, and how it is applied to a folder.
//!
//! A sandbox or a pack wrote it, so no path in it is trusted.

use std::ffi::OsStr;
use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::UNIX_EPOCH;

use warmfork_protocol::{Change, Edit, MAX_REPLY_BYTES};
use warmfork_snapshots::Draft;

/// The magic number, and version 1.
const HEADER: &[u8; 12] = b"WFEDIT\r\n\x01\0\0\0";
/// A sandbox mounts over these or writes in them, so each stays a plain folder.
const FIXED_FOLDERS: [&str; 5] = ["", "dev", "etc", "proc", "tmp"];

pub(crate) struct EditsWriter {
    draft: Draft,
    pub bytes: u64,
}

impl EditsWriter {
    pub fn new(draft: Draft) -> io::Result<Self> {
        draft.file().as_ref().write_all(HEADER).map(|()| Self { draft, bytes: 0 })
    }

    pub fn add(&mut self, batch: &[Edit]) -> io::Result<()> {
        let encoded = postcard::to_stdvec(batch).map_err(io::Error::other)?;
        self.bytes += encoded.len() as u64;
        self.draft
            .file()
            .as_ref()
            .write_all(&[&(encoded.len() as u32).to_le_bytes()[..], &encoded].concat())
    }

    pub fn finish(self) -> Draft {
        self.draft
    }
}

/// The files in `root` may be hard links to another folder's, so none is changed in place.
pub(super) fn apply(mut stored: impl Read, root: &Path, owner: Option<u32>) -> io::Result<()> {
    let mut header = [0; HEADER.len()];
    stored.read_exact(&mut header)?;
    if header != *HEADER {
        return Err(io::Error::other("its edits are of another format or version"));
    }
    let (mut editor, mut length) = (Editor { root, owner, writing: None }, [0; 4]);
    while stored.read(&mut length[..1])? == 1 {
        stored.read_exact(&mut length[1..])?;
        let mut encoded = vec![0; (u32::from_le_bytes(length) as usize).min(MAX_REPLY_BYTES)];
        stored.read_exact(&mut encoded)?;
        for Edit { path, change } in
            postcard::from_bytes::<Vec<Edit>>(&encoded).map_err(io::Error::other)?
        {
            let path = Path::new(OsStr::from_bytes(&path));
            let named =
                |error: io::Error| io::Error::new(error.kind(), format!("{path:?}: {error}"));
            editor.edit(path, change).map_err(named)?;
        }
    }
    Ok(())
}

struct Editor<'a> {
    root: &'a Path,
    owner: Option<u32>,
    /// The file that the last edit wrote, and its length.
    writing: Option<(PathBuf, File, u64)>,
}

impl Editor<'_> {
    fn edit(&mut self, relative: &Path, change: Change) -> io::Result<()> {
        let path = self.resolve(relative)?;
        let is_fixed = FIXED_FOLDERS.iter().any(|name| relative == Path::new(name));
        let writing = self.writing.take();
        match change {
            Change::Folder { mode, is_emptied } => {
                if is_emptied && relative != Path::new("") || !is_folder(&path) {
                    remove(&path).and_then(|()| fs::create_dir(&path))?;
                }
                // Code has no capabilities, so as the owner it gets what root would have.
                fs::set_permissions(&path, Permissions::from_mode(mode & 0o1777 | 0o700))?;
            }
            _ if is_fixed => return Err(io::Error::other("it must stay a folder")),
            Change::File { mode, modified, offset, bytes } => {
                let file = match writing {
                    _ if offset == 0 => remove(&path).and_then(|()| File::create_new(&path))?,
                    Some((last, file, length)) if last == path && length <= offset => file,
                    _ => return Err(io::Error::other("its pieces are out of order")),
                };
                file.write_all_at(&bytes, offset)?;
                file.set_permissions(Permissions::from_mode(mode & 0o777 | 0o600))?;
                let modified = modified.and_then(|since| UNIX_EPOCH.checked_add(since));
                file.set_times(
                    modified.into_iter().fold(FileTimes::new(), FileTimes::set_modified),
                )?;
                self.writing = Some((path.clone(), file, offset + bytes.len() as u64));
            }
            Change::Link { target } => {
                remove(&path).and_then(|()| symlink(OsStr::from_bytes(&target), &path))?;
            }
            Change::HardLink { target } => {
                // A link to a symbolic link does not follow it.
                let first = self.resolve(Path::new(OsStr::from_bytes(&target)))?;
                return remove(&path).and_then(|()| fs::hard_link(first, &path));
            }
            Change::Remove => return remove(&path),
        }
        lchown(&path, self.owner, self.owner)
    }

    /// Nothing else can reach the folder, so what is checked here stays true.
    fn resolve(&self, relative: &Path) -> io::Result<PathBuf> {
        let mut path = self.root.to_owned();
        for component in relative.components() {
            if !matches!(component, Component::Normal(_)) || !is_folder(&path) {
                return Err(io::Error::other("it leaves the root, or leads through a link"));
            }
            path.push(component);
        }
        Ok(path)
    }
}

fn is_folder(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| found.is_dir())
}

fn remove(path: &Path) -> io::Result<()> {
    match if is_folder(path) { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn apply_all(root: &Path, edits: &[(&str, Change)]) -> Result<(), String> {
        let edit = |(path, change): &(&str, Change)| Edit {
            path: path.as_bytes().into(),
            change: change.clone(),
        };
        let encoded = postcard::to_stdvec(&edits.iter().map(edit).collect::<Vec<_>>()).unwrap();
        let stored = [&HEADER[..], &(encoded.len() as u32).to_le_bytes(), &encoded].concat();
        apply(&stored[..], root, None).map_err(|error| error.to_string())
    }

    fn piece(offset: u64) -> Change {
        Change::File { mode: 0o6755, modified: None, offset, bytes: b"new".into() }
    }

    #[test]
    fn no_edit_reaches_outside_its_folder() {
        let scratch = tempfile::tempdir().unwrap();
        let (root, outside) = (scratch.path().join("root"), scratch.path().join("outside"));
        fs::create_dir(&root).unwrap();
        fs::write(&outside, "old").unwrap();
        fs::hard_link(&outside, root.join("shared")).unwrap();
        let up = Change::Link { target: b"..".into() };
        for (edits, reason) in [
            (vec![("../outside", piece(0))], "leaves the root"),
            (vec![(outside.to_str().unwrap(), Change::Remove)], "leaves the root"),
            (vec![("up", up.clone()), ("up/outside", piece(0))], "through a link"),
            (vec![("in", Change::HardLink { target: b"../outside".into() })], "leaves the root"),
            (vec![("shared", piece(3))], "out of order"),
            (vec![("tmp/", up)], "must stay a folder"),
        ] {
            let error = apply_all(&root, &edits).unwrap_err();
            assert!(error.contains(reason), "{error}");
        }
        apply_all(&root, &[("shared", piece(0)), ("shared", piece(3))]).unwrap();
        assert_eq!(fs::read(root.join("shared")).unwrap(), b"newnew");
        assert_eq!(fs::metadata(root.join("shared")).unwrap().permissions().mode() & 0o7777, 0o755);
        assert_eq!(fs::read(outside).unwrap(), b"old");
    }

    #[test]
    fn the_stored_form_is_stable() {
        let scratch = tempfile::tempdir().unwrap();
        let batch = b"\x03\x01d\0\xed\x03\0\x03d/f\x01\xa4\x03\x01\x07\0\0\x02hi\x01l\x02\x03d/f";
        let stored = [&HEADER[..], &(batch.len() as u32).to_le_bytes(), batch].concat();
        apply(&stored[..], scratch.path(), None).unwrap();
        assert_eq!(fs::read(scratch.path().join("l")).unwrap(), b"hi");
    }
}
