use std::io;
use std::path::{Path, PathBuf};

use crate::MissingTool;

/// Why an image, a kernel or a download could not be had.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} is not a Debian package name: use two or more lower-case letters, digits, '+', '-' \
         or '.', starting with a letter or digit"
    )]
    InvalidPackageName(String),
    #[error(
        "Debian bookworm has no package named {0}: look the name up at \
         https://packages.debian.org/bookworm/"
    )]
    UnknownPackage(String),
    #[error("these packages cannot be installed together; leave one out:\n{0}")]
    Uninstallable(String),
    #[error("the package {0} holds no kernel: name one such as linux-image-amd64")]
    NotAKernelPackage(String),
    #[error("cannot use {} as a kernel: {why}. Give an x86-64 ELF vmlinux or a bzImage", path.display())]
    BadKernel { path: PathBuf, why: String },
    #[error("cannot use the kernel module {name} from {}: {why}", dir.display())]
    BadModule { name: String, dir: PathBuf, why: String },
    #[error("cannot use {} as a root filesystem: {why}", path.display())]
    BadRootFilesystem { path: PathBuf, why: String },
    #[error("cannot use the image {name}: {why}")]
    BadImage { name: String, why: String },
    #[error("cannot convert {name}: {cause}{}", conversion_fix(cause))]
    Conversion { name: String, cause: warmfork_ext4::Error },
    #[error(transparent)]
    Registry(#[from] warmfork_registry::Error),
    #[error("{0}")]
    BadSetting(String),
    #[error("{} is missing: {}", .0.name, .0.fix)]
    MissingTool(MissingTool),
    #[error(
        "cannot make the image as this user. Let mmdebstrap use a user namespace (install uidmap, \
         and give the user a range in /etc/subuid and /etc/subgid), or run as root.{attempts}"
    )]
    Unprivileged { attempts: String },
    #[error(
        "cannot fetch and verify Debian's packages. Check the network, the clock and http_proxy, \
         or set WARMFORK_DEBIAN_MIRROR. apt said:\n{0}"
    )]
    Archive(String),
    #[error("cannot download {url}: {why}. Check the network and https_proxy")]
    Download { url: String, why: String },
    #[error(
        "{url} has SHA-256 {actual}, not {expected}, and was discarded. Try again, and check for \
         a proxy that alters downloads"
    )]
    Checksum { url: String, expected: String, actual: String },
    #[error("{tool} failed:\n{output}")]
    ToolFailed { tool: &'static str, output: String },
    #[error("cannot {action} {}: {cause}{}", path.display(), io_fix(cause))]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
}

/// The class of an [`Error`], from which to choose a status code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    BadInput,
    MissingTool,
    Download,
    Io,
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Registry(warmfork_registry::Error::Unreachable { .. }) => ErrorKind::Download,
            Self::Registry(warmfork_registry::Error::Io { .. }) => ErrorKind::Io,
            Self::Conversion { cause, .. } if !cause.is_bad_input() => ErrorKind::Io,
            Self::InvalidPackageName(_)
            | Self::UnknownPackage(_)
            | Self::Uninstallable(_)
            | Self::NotAKernelPackage(_)
            | Self::BadKernel { .. }
            | Self::BadModule { .. }
            | Self::BadRootFilesystem { .. }
            | Self::BadImage { .. }
            | Self::Conversion { .. }
            | Self::Registry(_)
            | Self::BadSetting(_) => ErrorKind::BadInput,
            Self::MissingTool(_) | Self::Unprivileged { .. } => ErrorKind::MissingTool,
            Self::Archive(_) | Self::Download { .. } | Self::Checksum { .. } => ErrorKind::Download,
            Self::ToolFailed { .. } | Self::Io { .. } => ErrorKind::Io,
        }
    }
}

fn conversion_fix(cause: &warmfork_ext4::Error) -> &'static str {
    use warmfork_ext4::Error::{DoesNotFit, Refused, Write};
    match cause {
        Refused { why: warmfork_ext4::Refusal::TooManyBytes(_), .. } => {
            ". If you trust it, raise --max-unpacked"
        }
        DoesNotFit { .. } => " with --disk",
        Write { cause, .. } => io_fix(cause),
        _ => "",
    }
}

fn io_fix(cause: &io::Error) -> &'static str {
    match cause.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            ". Grant access, or use another folder (WARMFORK_CACHE_DIR moves the cache)"
        }
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ". Free some space there",
        _ => "",
    }
}

/// Adds to an I/O error what was being done, and to which path.
pub(crate) trait During<T> {
    fn during(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::Io { action, path: path.to_owned(), cause: cause.into() })
    }
}
