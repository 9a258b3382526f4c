//! The files of a layout or a saved image, read in place from a folder or a tar archive. No name
//! and no link in it leads to a file outside.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use tar::EntryType;
use warmfork_registry::MAX_MANIFEST_BYTES;

const MAX_LINKS: usize = 16;
/// An image has a few files for each layer. These two bound the memory that a listing takes.
const MAX_MEMBERS: usize = 100_000;
const MAX_NAME_BYTES: usize = 512;

pub(super) enum Bundle {
    /// The path is canonical.
    Folder(PathBuf),
    Archive(Arc<File>, HashMap<PathBuf, Member>),
}

pub(super) enum Member {
    File {
        offset: u64,
        length: u64,
    },
    /// The target, from the top of the archive.
    Link(PathBuf),
}

/// One file of a bundle. Several can be read at once.
pub(super) struct Section {
    file: Arc<File>,
    offset: u64,
    pub remaining: u64,
}

impl Bundle {
    pub fn folder(path: &Path) -> io::Result<Self> {
        path.canonicalize().map(Self::Folder)
    }

    /// Reads only the headers.
    pub fn archive(file: File) -> io::Result<Self> {
        let archive_length = file.metadata()?.len();
        let mut members = HashMap::new();
        // Walked by hand, as the tar crate would read a long name of any size into memory.
        let mut extension = Extension::default();
        let mut at = 0;
        loop {
            let mut header = tar::Header::new_old();
            let cut = || invalid("it is cut short. Copy or save it again".into());
            file.read_exact_at(header.as_mut_bytes(), at).map_err(|_| cut())?;
            if header.as_bytes() == &[0; 512] {
                break;
            }
            if !is_tar_header(header.as_bytes()) {
                return Err(invalid(format!("it has no tar header at byte {at}")));
            }
            let (offset, length) =
                (at + 512, extension.size.take().map_or(header.entry_size(), Ok)?);
            at = offset.checked_add(length).filter(|end| *end <= archive_length).ok_or_else(cut)?;
            at = at.next_multiple_of(512);
            let kind = header.entry_type();
            if kind.is_pax_local_extensions() || kind.is_gnu_longname() || kind.is_gnu_longlink() {
                let section = Section { file: file.try_clone()?.into(), offset, remaining: length };
                extension.add(kind, &read_document(section)?)?;
                continue;
            }
            let Extension { name, target, .. } = std::mem::take(&mut extension);
            let name = name.map_or_else(|| header.path().map(Into::into), Ok)?;
            let target = target.or(header.link_name()?.map(Into::into)).unwrap_or_default();
            if members.len() == MAX_MEMBERS || name.join(&target).as_os_str().len() > MAX_NAME_BYTES
            {
                return Err(invalid(
                    "it has too many files, or too long a name, for an image".into(),
                ));
            }
            let name = inside(&name)?;
            let member = match kind {
                EntryType::Regular => Member::File { offset, length },
                EntryType::Link => Member::Link(target),
                EntryType::Symlink => Member::Link(name.parent().unwrap_or(&name).join(target)),
                _ => continue,
            };
            members.insert(name, member);
        }
        Ok(Self::Archive(file.into(), members))
    }

    pub fn has(&self, name: &str) -> bool {
        match self {
            Self::Folder(root) => root.join(name).symlink_metadata().is_ok(),
            Self::Archive(_, members) => members.contains_key(Path::new(name)),
        }
    }

    pub fn open(&self, name: &str) -> io::Result<Section> {
        let mut path = inside(Path::new(name))?;
        match self {
            Self::Folder(root) => {
                let path = root.join(path).canonicalize()?;
                if !path.starts_with(root) {
                    return Err(leads_outside(Path::new(name)));
                }
                // Checked before opening, since opening a pipe would block.
                if !path.is_file() {
                    return Err(invalid("it is not a regular file".into()));
                }
                let file = File::open(path)?;
                Ok(Section { remaining: file.metadata()?.len(), file: file.into(), offset: 0 })
            }
            Self::Archive(file, members) => {
                for _ in 0..MAX_LINKS {
                    match *members.get(&path).ok_or(invalid("it is not in the archive".into()))? {
                        Member::Link(ref target) => path = inside(target)?,
                        Member::File { offset, length } => {
                            return Ok(Section { file: file.clone(), offset, remaining: length });
                        }
                    }
                }
                Err(invalid("its links form a loop".into()))
            }
        }
    }
}

/// What PAX and GNU headers say about the entry after them.
#[derive(Default)]
struct Extension {
    name: Option<PathBuf>,
    target: Option<PathBuf>,
    size: Option<u64>,
}

impl Extension {
    fn add(&mut self, kind: EntryType, content: &[u8]) -> io::Result<()> {
        let text = |bytes| String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned();
        match kind {
            EntryType::GNULongName => self.name = Some(text(content).into()),
            EntryType::GNULongLink => self.target = Some(text(content).into()),
            _ => {
                for record in tar::PaxExtensions::new(content) {
                    let record = record?;
                    match record.key_bytes() {
                        b"path" => self.name = Some(text(record.value_bytes()).into()),
                        b"linkpath" => self.target = Some(text(record.value_bytes()).into()),
                        b"size" => self.size = text(record.value_bytes()).parse().ok(),
                        _ => {}
                    }
                }
            }
        }
        Ok(())
    }
}

impl Read for Section {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.remaining.min(buffer.len() as u64) as usize;
        let count = self.file.read_at(&mut buffer[..wanted], self.offset)?;
        self.offset += count as u64;
        self.remaining -= count as u64;
        Ok(count)
    }
}

/// Goes by the checksum, since the oldest format has no magic number.
pub(super) fn is_tar_header(head: &[u8]) -> bool {
    head.get(..512).map(tar::Header::from_byte_slice).is_some_and(|header| {
        let mut summed = header.clone();
        summed.set_cksum();
        header.cksum().is_ok_and(|stated| summed.cksum().is_ok_and(|actual| actual == stated))
    })
}

/// Reads a manifest or the like into memory, if it is of a size for that.
pub(super) fn read_document(source: impl Read) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    if source.take(MAX_MANIFEST_BYTES + 1).read_to_end(&mut content)? as u64 > MAX_MANIFEST_BYTES {
        return Err(invalid(format!("it is over {MAX_MANIFEST_BYTES} bytes long")));
    }
    Ok(content)
}

/// `path` without `.` and `..`.
fn inside(path: &Path) -> io::Result<PathBuf> {
    let mut plain = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => plain.push(name),
            Component::CurDir => {}
            Component::ParentDir if plain.pop() => {}
            _ => return Err(leads_outside(path)),
        }
    }
    Ok(plain)
}

fn leads_outside(path: &Path) -> io::Error {
    invalid(format!("{path:?} leads outside the image"))
}

fn invalid(why: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}
