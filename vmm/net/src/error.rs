use std::io;
use std::path::PathBuf;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The caller's mistake.
    #[error("invalid {what} {text:?}: {reason}")]
    Invalid { what: &'static str, text: String, reason: String },
    /// Something that the host lacks. The text names it and its fix.
    #[error("{0}")]
    Unavailable(String),
    #[error("cannot use the certificate authority at {}: {reason}", path.display())]
    Authority { path: PathBuf, reason: String },
    #[error("{action}: {cause}")]
    Io { action: &'static str, cause: io::Error },
}

impl Error {
    pub(crate) fn invalid(what: &'static str, text: &str, reason: impl Into<String>) -> Self {
        Self::Invalid { what, text: text.into(), reason: reason.into() }
    }

    /// For `map_err`.
    pub(crate) fn during<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Io { action, cause: cause.into() }
    }
}
