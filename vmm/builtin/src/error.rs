//! What can go wrong on the host's side. A guest's mistakes are never errors of the monitor.

use std::fmt::Display;

/// Each message is whole: it travels to the controller as one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{action} failed: {cause}")]
    Failed { action: &'static str, cause: String },
    #[error("a guest has {min} to {max} {unit}, not {asked}")]
    OutOfRange { unit: &'static str, min: u64, max: u64, asked: u64 },
    #[error("{what} needs {needed} bytes, but there are {found}")]
    TooSmall { what: &'static str, needed: u64, found: u64 },
    #[error("KVM refused to {verb} MSR {index:#x}")]
    MsrRefused { verb: &'static str, index: u32 },
    #[error("the guest's TSC runs at {needed} kHz and this host's at {host} kHz, unscalably")]
    TscMismatch { needed: u32, host: u32 },
    #[error("the command came without a descriptor for {0}")]
    MissingDescriptor(&'static str),
    #[error("the guest is {0}")]
    WrongPhase(&'static str),
    #[error("{0}")]
    Mark(String),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) trait During<T> {
    /// Names the action that failed, which an errno alone does not.
    fn during(self, action: &'static str) -> Result<T>;
}

impl<T, E: Display> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::Failed { action, cause: cause.to_string() })
    }
}

/// Ends the process, from any thread, for a failure that is ours and not the guest's.
pub(crate) fn die(cause: impl Display) -> ! {
    let line = format!("monitor: {cause}\n");
    let _ = rustix::io::write(rustix::stdio::stderr(), line.as_bytes());
    std::process::exit(1)
}
