//! Errors, each with a stable code.

use warmfork_rootfs::ErrorKind;

/// Why a call failed. What the sandbox's own code did is never an error: see [`crate::Outcome`].
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    code: ErrorCode,
    message: String,
    needs: Option<&'static str>,
}

/// The kinds of [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorCode {
    /// An argument or a setting is wrong.
    InvalidArgument,
    /// No snapshot has that tag.
    SnapshotNotFound,
    /// A snapshot already has that tag.
    SnapshotExists,
    /// The snapshot is still being written.
    SnapshotWriting,
    /// Other snapshots are linked to it.
    SnapshotHasDependents,
    /// A file of the snapshot is missing or changed.
    SnapshotDamaged,
    /// The snapshot needs another CPU, engine or version.
    SnapshotIncompatible,
    /// Only approved snapshots may be forked, and this is not one.
    SnapshotNotApproved,
    /// No KV snapshot or branch has that id.
    KvNotFound,
    /// No sandbox has that id, or it was deleted during the call.
    SandboxNotFound,
    /// The sandbox's own code had already stopped its guest.
    SandboxStopped,
    /// The sandbox died, and not by its code's doing. Work may be tried again in another.
    SandboxLost,
    /// The sandbox takes no calls until it is resumed.
    SandboxPaused,
    /// The sandbox was rolled back, paused or suspended during the call.
    CallInterrupted,
    /// No workspace has that name.
    WorkspaceNotFound,
    /// A workspace already has that name.
    WorkspaceExists,
    /// Another request is changing the workspace.
    WorkspaceBusy,
    /// No volume has that name.
    VolumeNotFound,
    /// A volume already has that name.
    VolumeExists,
    /// Another sandbox has the volume.
    VolumeInUse,
    /// The data folder's filesystem, or the KV store, has no room.
    StorageFull,
    /// The guest is running but did not answer in time.
    GuestUnresponsive,
    /// The sandbox has too many calls in flight.
    TooManyCalls,
    /// The sandbox has no such file.
    FileNotFound,
    /// The sandbox's user may not do that.
    PermissionDenied,
    /// The sandbox has no room for the file.
    SandboxDiskFull,
    /// The guest refused a call on files for another reason.
    FileError,
    /// The program of a background process cannot be run.
    NotStarted,
    /// The sandbox has no background process with that id.
    ProcessNotFound,
    /// The process's input is not open.
    InputClosed,
    /// The host cannot listen there.
    PortInUse,
    /// The sandbox does not expose that port.
    PortNotFound,
    /// The snapshot has no pool.
    PoolNotFound,
    /// The branch would hold secrets, and was not allowed to.
    SecretsInSandbox,
    /// The host has no memory for more sandboxes. Try again later.
    Overloaded,
    /// It would take the controller over its [`crate::Quota`].
    QuotaExceeded,
    /// The guest did not boot, or its modules did not import.
    BuildFailed,
    /// A child could not be made its own, so the fork was undone.
    RenewalFailed,
    /// The host lacks something. The message names it, and the fix.
    Unavailable,
    /// A fault of the host or of warmfork.
    Internal,
}

impl ErrorCode {
    /// The code's name in REST replies.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InvalidArgument => "invalid_argument",
            Self::SnapshotNotFound => "snapshot_not_found",
            Self::SnapshotExists => "snapshot_exists",
            Self::SnapshotDamaged => "snapshot_damaged",
            Self::SnapshotIncompatible => "snapshot_incompatible",
            Self::SnapshotNotApproved => "snapshot_not_approved",
            Self::KvNotFound => "kv_not_found",
            Self::SandboxNotFound => "sandbox_not_found",
            Self::SandboxStopped => "sandbox_stopped",
            Self::SandboxLost => "sandbox_lost",
            Self::SnapshotWriting => "snapshot_writing",
            Self::SnapshotHasDependents => "snapshot_has_dependents",
            Self::SandboxPaused => "sandbox_paused",
            Self::CallInterrupted => "call_interrupted",
            Self::WorkspaceNotFound => "workspace_not_found",
            Self::WorkspaceExists => "workspace_exists",
            Self::WorkspaceBusy => "workspace_busy",
            Self::VolumeNotFound => "volume_not_found",
            Self::VolumeExists => "volume_exists",
            Self::VolumeInUse => "volume_in_use",
            Self::StorageFull => "storage_full",
            Self::GuestUnresponsive => "guest_unresponsive",
            Self::TooManyCalls => "too_many_calls",
            Self::FileNotFound => "file_not_found",
            Self::PermissionDenied => "permission_denied",
            Self::SandboxDiskFull => "sandbox_disk_full",
            Self::FileError => "file_error",
            Self::NotStarted => "not_started",
            Self::ProcessNotFound => "process_not_found",
            Self::InputClosed => "input_closed",
            Self::PortInUse => "port_in_use",
            Self::PortNotFound => "port_not_found",
            Self::PoolNotFound => "pool_not_found",
            Self::SecretsInSandbox => "secrets_in_sandbox",
            Self::Overloaded => "overloaded",
            Self::QuotaExceeded => "quota_exceeded",
            Self::BuildFailed => "build_failed",
            Self::RenewalFailed => "renewal_failed",
            Self::Unavailable => "unavailable",
            Self::Internal => "internal",
        }
    }
}

impl Error {
    /// An error for a person to read, with its kind.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), needs: None }
    }

    /// What kind of error this is.
    pub fn code(&self) -> ErrorCode {
        self.code
    }

    /// For [`ErrorCode::Unavailable`], the rung or the class of isolation that it would take.
    pub fn needs(&self) -> Option<&'static str> {
        self.needs
    }

    pub(crate) fn needing(needs: &'static str, message: impl Into<String>) -> Self {
        Self { needs: Some(needs), ..Self::new(ErrorCode::Unavailable, message) }
    }

    /// Whether the request was at fault, and so no rung.
    pub(crate) fn is_the_callers(&self) -> bool {
        use ErrorCode::*;
        matches!(
            self.code,
            InvalidArgument
                | BuildFailed
                | QuotaExceeded
                | SnapshotNotFound
                | SnapshotNotApproved
                | SnapshotWriting
        )
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::InvalidArgument, message)
    }

    pub(crate) fn sandbox_not_found(id: &str) -> Self {
        Self::new(ErrorCode::SandboxNotFound, format!("sandbox {id} not found"))
    }

    // These are not `From`, which would make the inner crates' errors public.

    pub(crate) fn of_store(error: warmfork_snapshots::Error) -> Self {
        use warmfork_snapshots::Error as Store;
        let code = match error {
            _ if error.is_storage_full() => ErrorCode::StorageFull,
            Store::HasDependents { .. } => ErrorCode::SnapshotHasDependents,
            Store::NotFound(_) => ErrorCode::SnapshotNotFound,
            Store::Exists(_) => ErrorCode::SnapshotExists,
            Store::Damaged { .. } => ErrorCode::SnapshotDamaged,
            Store::TooNew(_) | Store::Unreleased(_) => ErrorCode::SnapshotIncompatible,
            Store::Io { .. } | Store::Catalog(_) => ErrorCode::Internal,
        };
        Self::new(code, error.to_string())
    }

    pub(crate) fn of_rootfs(error: warmfork_rootfs::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::BadInput => ErrorCode::InvalidArgument,
            ErrorKind::MissingTool | ErrorKind::Download => ErrorCode::Unavailable,
            ErrorKind::Io => ErrorCode::Internal,
        };
        Self::new(code, error.to_string())
    }

    pub(crate) fn of_vmm(error: warmfork_vmm::Error) -> Self {
        let code = match error {
            warmfork_vmm::Error::Unavailable(_) => ErrorCode::Unavailable,
            _ if error.is_storage_full() => ErrorCode::StorageFull,
            _ => ErrorCode::Internal,
        };
        Self::new(code, error.to_string())
    }
}

/// Fails with [`ErrorCode::InvalidArgument`] unless `value` is in `range`.
pub(crate) fn check_range<T: PartialOrd + std::fmt::Display>(
    name: &str,
    value: T,
    range: std::ops::RangeInclusive<T>,
) -> Result<(), Error> {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{name} must be from {} to {}, not {value}",
        range.start(),
        range.end()
    )))
}
