//! Copies a folder of the host.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use walkdir::{DirEntry, WalkDir};

use crate::disk::Xattr;
use crate::error::Fault;
use crate::tree::{Attributes, Children, Content, NodeId, ROOT};
use crate::{Draft, Error};

/// Linux's limit on one value, and on a list of names.
const MAX_XATTR_BYTES: usize = 64 << 10;

pub(crate) fn copy(folder: &Path, draft: &mut Draft) -> Result<(), Error> {
    let (origin, image) = (format!("the folder {}", folder.display()), draft.image);
    let failed = |fault: Fault, path: Option<&Path>| {
        let entry = path.and_then(|path| path.strip_prefix(folder).ok());
        let entry = entry.map(|path| path.as_os_str().as_bytes()).filter(|name| !name.is_empty());
        fault.at(&origin, entry, image)
    };
    let own = fs::metadata(image).map_err(|cause| failed(Fault::Write(cause), None))?;
    let mut copier = Copier {
        draft,
        image: identity(&own),
        parents: Vec::new(),
        linked: HashMap::new(),
        scratch: vec![0; MAX_XATTR_BYTES],
    };
    // The slash follows a link that `folder` itself may be, and fails for a file.
    for found in WalkDir::new(folder.join("")).sort_by_file_name() {
        let found = found.map_err(|error| {
            let path = error.path().map(Path::to_owned);
            let cause = error.into_io_error().unwrap_or_else(|| Errno::LOOP.into());
            failed(Fault::Read(cause), path.as_deref())
        })?;
        copier.copy(&found).map_err(|fault| failed(fault, Some(found.path())))?;
    }
    Ok(())
}

struct Copier<'a, 'b> {
    draft: &'a mut Draft<'b>,
    /// The image may be in the folder.
    image: (u64, u64),
    parents: Vec<NodeId>,
    linked: HashMap<(u64, u64), NodeId>,
    scratch: Vec<u8>,
}

impl Copier<'_, '_> {
    fn copy(&mut self, found: &DirEntry) -> Result<(), Fault> {
        let (path, name) = (found.path(), found.file_name().as_bytes());
        let on_host = fs::symlink_metadata(path).map_err(Fault::Read)?;
        if identity(&on_host) == self.image {
            return Ok(());
        }
        self.parents.truncate(found.depth());
        let parent = self.parents.last().copied();
        self.draft.budget.entries.spend(1)?;
        if let (Some(parent), Some(&node)) = (parent, self.linked.get(&identity(&on_host))) {
            return Ok(self.draft.tree.link(parent, name, node)?);
        }
        let content = self.content(path, &on_host)?;
        let xattrs = xattrs(path, &mut self.scratch).map_err(Fault::Read)?;
        let Draft { tree, budget, .. } = self.draft;
        let node = tree.prepare(content, attributes(&on_host), xattrs, budget)?;
        let id = match parent {
            Some(parent) => tree.put(parent, name, node)?,
            None => {
                tree.describe(ROOT, node);
                ROOT
            }
        };
        if on_host.is_dir() {
            self.parents.push(id);
        } else if on_host.nlink() > 1 {
            self.linked.insert(identity(&on_host), id);
        }
        Ok(())
    }

    fn content(&mut self, path: &Path, on_host: &Metadata) -> Result<Content, Fault> {
        Ok(match FileType::from_raw_mode(on_host.mode()) {
            FileType::Directory => Content::Folder(Children::new()),
            FileType::Symlink => {
                let target = fs::read_link(path).map_err(Fault::Read)?;
                Content::Symlink(target.into_os_string().into_vec().into())
            }
            FileType::RegularFile => {
                let size = on_host.len();
                self.draft.budget.bytes.spend(size)?;
                let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
                let file = rustix::fs::open(path, flags, Mode::empty());
                let file = File::from(file.map_err(|errno| Fault::Read(errno.into()))?);
                let regions = data_regions(&file, size);
                let mut reader = Regions { file, left: regions.iter().rev().cloned().collect() };
                Content::File(self.draft.store.append(size, &regions, &mut reader)?)
            }
            kind => {
                let device = on_host.rdev();
                let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
                Content::Special { kind, major, minor }
            }
        })
    }
}

fn identity(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

fn attributes(on_host: &Metadata) -> Attributes {
    let mine = !geteuid().is_root() && on_host.uid() == geteuid().as_raw();
    Attributes {
        permissions: (on_host.mode() & 0o7777) as u16,
        uid: if mine { 0 } else { on_host.uid() },
        gid: if mine && on_host.gid() == getegid().as_raw() { 0 } else { on_host.gid() },
        seconds: on_host.mtime(),
        nanoseconds: on_host.mtime_nsec() as u32,
    }
}

fn xattrs(path: &Path, scratch: &mut [u8]) -> io::Result<Vec<Xattr>> {
    let names = match rustix::fs::llistxattr(path, &mut *scratch) {
        Err(Errno::NOTSUP) => return Ok(Vec::new()),
        length => scratch[..length?].to_vec(),
    };
    let names = names.split(|&byte| byte == 0).filter(|name| !name.is_empty());
    names
        .map(|name| {
            let length = rustix::fs::lgetxattr(path, name, &mut *scratch)?;
            Ok((name.to_vec(), scratch[..length].to_vec()))
        })
        .collect()
}

/// The parts of a file that are not holes, as far as its filesystem tells.
fn data_regions(file: &File, size: u64) -> Vec<Range<u64>> {
    let (mut regions, mut end) = (Vec::new(), 0);
    while end < size {
        let start = match rustix::fs::seek(file, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            found => found.unwrap_or(end).clamp(end, size),
        };
        let hole = rustix::fs::seek(file, SeekFrom::Hole(start));
        end = hole.ok().filter(|&hole| hole > start).unwrap_or(size).min(size);
        regions.push(start..end);
    }
    regions
}

/// Reads regions of a file end to end.
struct Regions {
    file: File,
    /// The next one is last.
    left: Vec<Range<u64>>,
}

impl Read for Regions {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.left.pop_if(|region| region.is_empty());
        let Some(region) = self.left.last_mut() else { return Ok(0) };
        let wanted = (region.end - region.start).min(buffer.len() as u64) as usize;
        match self.file.read_at(&mut buffer[..wanted], region.start)? {
            0 => Err(io::Error::other("it shrank while it was read")),
            length => {
                region.start += length as u64;
                Ok(length)
            }
        }
    }
}
