//! Why no image was made.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `place` names the layer or folder, and the entry if there is one.
    #[error("{place} is refused: {why}")]
    Refused { place: String, why: Refusal },
    #[error("cannot read {place}: {cause}")]
    Read { place: String, cause: io::Error },
    #[error(
        "the content does not fit a disk of {} MiB: ask for at least {} MiB",
        .disk_bytes >> 20,
        .needed_bytes.div_ceil(1 << 20)
    )]
    DoesNotFit { disk_bytes: u64, needed_bytes: u64 },
    #[error("cannot write {}: {cause}", .image.display())]
    Write { image: PathBuf, cause: io::Error },
}

impl Error {
    /// Whether the layers, the folder or the options are to blame, and not this host.
    pub fn is_bad_input(&self) -> bool {
        use ErrorKind::{InvalidData, NotADirectory, NotFound, PermissionDenied, UnexpectedEof};
        match self {
            Self::Refused { .. } | Self::DoesNotFit { .. } => true,
            Self::Read { cause, .. } => matches!(
                cause.kind(),
                InvalidData | NotADirectory | NotFound | PermissionDenied | UnexpectedEof
            ),
            Self::Write { .. } => false,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("it leaves the root by `..`")]
    LeavesRoot,
    #[error("it leaves the root through the link to {0:?}")]
    LeavesRootByLink(String),
    #[error("the stream is cut short; fetch or export it again")]
    Cut,
    #[error("the archive is damaged, or is not a tar archive: {0}")]
    Damaged(String),
    #[error("the content expands past the limit of {0} bytes")]
    TooManyBytes(u64),
    #[error("the content expands past the limit of {0} entries")]
    TooManyEntries(u64),
    #[error("names, links and extended attributes expand past the limit of {0} bytes")]
    TooMuchMetadata(u64),
    /// No filesystem could hold it, as with a hard link to nothing.
    #[error("{0}")]
    Impossible(String),
    #[error("ext4 cannot hold {0}")]
    BeyondExt4(&'static str),
}

/// An [`Error`] that does not yet know where it happened.
#[derive(Debug)]
pub(crate) enum Fault {
    Refused(Refusal),
    Read(io::Error),
    Write(io::Error),
    DoesNotFit { disk_bytes: u64, needed_bytes: u64 },
}

impl From<Refusal> for Fault {
    fn from(why: Refusal) -> Self {
        Self::Refused(why)
    }
}

impl Fault {
    pub fn reading(cause: io::Error) -> Self {
        match cause.kind() {
            ErrorKind::UnexpectedEof => Refusal::Cut.into(),
            _ => Self::Read(cause),
        }
    }

    pub fn at(self, origin: &str, entry: Option<&[u8]>, image: &Path) -> Error {
        let place = match entry {
            Some(entry) => format!("{:?} in {origin}", printable(entry)),
            None => origin.into(),
        };
        match self {
            Self::Refused(why) => Error::Refused { place, why },
            Self::Read(cause) => Error::Read { place, cause },
            Self::Write(cause) => Error::Write { image: image.into(), cause },
            Self::DoesNotFit { disk_bytes, needed_bytes } => {
                Error::DoesNotFit { disk_bytes, needed_bytes }
            }
        }
    }
}

pub(crate) fn printable(name: &[u8]) -> String {
    String::from_utf8_lossy(&name[..name.len().min(512)]).into()
}
