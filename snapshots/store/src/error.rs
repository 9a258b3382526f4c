use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("snapshot {0} not found")]
    NotFound(String),
    #[error("snapshot {0} already exists")]
    Exists(String),
    #[error("snapshot {tag} is the parent of {}: delete with `cascade` or `force`", dependents.join(", "))]
    HasDependents { tag: String, dependents: Vec<String> },
    #[error("snapshot {tag} is damaged: {reason}")]
    Damaged { tag: String, reason: String },
    #[error("{0} was written by a later version of warmfork")]
    TooNew(String),
    #[error("{} is from before warmfork's first release, and cannot be read", .0.display())]
    Unreleased(PathBuf),
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("the snapshot catalog failed: {0}")]
    Catalog(rusqlite::Error),
}

impl Error {
    /// Whether space would cure it.
    pub fn is_storage_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        match self {
            Self::Io { cause, .. } => matches!(cause.kind(), StorageFull | QuotaExceeded),
            Self::Catalog(error) => {
                error.sqlite_error_code() == Some(rusqlite::ErrorCode::DiskFull)
            }
            _ => false,
        }
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::Catalog(error)
    }
}

pub(crate) fn failed_to(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { action, path: path.to_owned(), cause }
}
