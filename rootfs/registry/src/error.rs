use std::io;
use std::path::{Path, PathBuf};

/// Why a transfer failed. No message holds a password, a token or a signed address.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{reference:?} is not an image reference: {why}")]
    BadReference { reference: String, why: &'static str },
    #[error("{0}")]
    BadSetting(String),
    #[error("{registry} has no {what}. Check the name and the tag or digest")]
    NotFound { registry: String, what: String },
    #[error(
        "{registry} denied access to {repository}: {why}. Check the name, and log in with \
         `docker login {registry}` or `skopeo login --authfile ~/.docker/config.json {registry}`"
    )]
    Denied { registry: String, repository: String, why: String },
    /// A wrong digest or size, or an answer that no registry should give.
    #[error("{0}")]
    BadContent(String),
    /// The registry understood the request, and will not serve it.
    #[error("{registry} refused {what}: {why}")]
    Refused { registry: String, what: String, why: String },
    #[error(
        "cannot reach {registry}: {why}. Check the name, the network and https_proxy; if it has \
         no TLS or a certificate of its own making, list it in WARMFORK_INSECURE_REGISTRIES"
    )]
    Unreachable { registry: String, why: String },
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }
}
