use std::io;

use crate::jail::Stop;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Something that the host lacks. The text names it and its fix.
    #[error("{0}")]
    Unavailable(String),
    #[error("cannot build the jail: {0}")]
    Jail(String),
    #[error("the monitor refused to {action}: {reason}")]
    Refused { action: &'static str, reason: String },
    #[error("{0}")]
    Stopped(Stop),
    #[error("{action}: {cause}")]
    Io { action: &'static str, cause: io::Error },
}

impl Error {
    /// Whether space would cure it.
    pub fn is_storage_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        match self {
            Self::Io { cause, .. } => matches!(cause.kind(), StorageFull | QuotaExceeded),
            // Firecracker passes on only the text.
            Self::Refused { reason, .. } => reason.contains("No space left on device"),
            _ => false,
        }
    }
}

pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::Io { action, cause: cause.into() })
    }
}
