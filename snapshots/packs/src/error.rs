use std::io;
use std::path::{Path, PathBuf};

use warmfork_registry::Error as RegistryError;
use warmfork_snapshots::Error as StoreError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Registry(#[from] RegistryError),
    /// By [`crate::Import::check`].
    #[error("{0}")]
    Refused(String),
    #[error("{0:?} is not a tag: use 1 to 64 letters, digits, `_` and `-`")]
    BadTag(String),
    #[error("this is not a warmfork pack: {0}")]
    NotAPack(String),
    #[error(
        "this is a container image, not a pack. Fix: make a snapshot of it with `warmfork build --image`"
    )]
    ContainerImage,
    #[error("the pack was written by a later version of warmfork, as {0:?}. Fix: upgrade warmfork")]
    TooNew(String),
    #[error("the pack is cut short: {0}. Fix: copy it again")]
    Cut(String),
    #[error("the pack is damaged: {0}")]
    Damaged(String),
    #[error("snapshot {tag} needs {parts} parts, and a pack may have {most}")]
    TooLarge { tag: String, parts: usize, most: usize },
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

/// Who can cure an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// The same call would fail again: the pack, a name or the credentials have to change.
    BadInput,
    /// The registry could not be reached, or failed. Trying again resumes.
    Unreachable,
    /// This host's storage failed, or is full.
    Io,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Store(StoreError::NotFound(_) | StoreError::Exists(_)) => ErrorKind::BadInput,
            Self::Io { cause, .. } if cause.kind() == io::ErrorKind::NotFound => {
                ErrorKind::BadInput
            }
            Self::Store(_) | Self::Io { .. } | Self::Registry(RegistryError::Io { .. }) => {
                ErrorKind::Io
            }
            Self::Registry(RegistryError::Unreachable { .. }) => ErrorKind::Unreachable,
            _ => ErrorKind::BadInput,
        }
    }

    /// For what the store finds wrong with a snapshot that is on its way in.
    pub(crate) fn of_arrival(error: StoreError) -> Self {
        match error {
            StoreError::Damaged { reason, .. } => Self::Damaged(reason),
            StoreError::TooNew(what) => Self::TooNew(what),
            other => Self::Store(other),
        }
    }
}

pub(crate) fn failed_to(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::Io { action, path: path.to_owned(), cause }
}
