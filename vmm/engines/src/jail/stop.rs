//! Why a VM stopped, and whose doing that was.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::transcript::Transcript;

const PANIC_LINE: &str = "Kernel panic";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// [`super::Jail::kill`] was called.
    Killed,
    GuestShutDown,
    GuestCrashed,
    /// The VM went over its own memory limit.
    OutOfMemory,
    /// Not the guest's doing, for this reason.
    Lost(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stop {
    pub cause: Cause,
    /// The console's last lines.
    pub console: String,
    /// All that the VM used, or zero where it had no cgroup.
    pub cpu_time: Duration,
}

impl From<Cause> for Stop {
    fn from(cause: Cause) -> Self {
        Self { cause, console: String::new(), cpu_time: Duration::ZERO }
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match &self.cause {
            Cause::Killed => "the VM was ended",
            Cause::GuestShutDown => "the guest shut down",
            Cause::GuestCrashed => "the guest crashed",
            Cause::OutOfMemory => "the VM went over its memory limit",
            Cause::Lost(reason) => reason,
        })
    }
}

/// How a monitor ended, for its engine to judge.
pub(crate) struct Exit<'a> {
    pub code: i32,
    /// The monitor's own words, which the guest cannot write to.
    pub log: &'a Transcript,
}

pub(crate) enum Verdict {
    /// The guest reset or switched off its machine.
    GuestStopped,
    GuestCrashed,
    Seccomp,
    Failed,
}

pub(super) fn explain(
    status: ExitStatus,
    judge: fn(&Exit) -> Verdict,
    console: &Transcript,
    log: &Transcript,
) -> Cause {
    let verdict = match (status.code(), status.signal()) {
        (Some(code), _) => judge(&Exit { code, log }),
        (None, Some(libc::SIGSYS)) => Verdict::Seccomp,
        (None, _) => return Cause::Lost(format!("the monitor was ended by {status}")),
    };
    let lost = |what: &str| Cause::Lost(format!("{what} {}", log.last_lines(3)).trim_end().into());
    match verdict {
        Verdict::GuestStopped if !console.contains(PANIC_LINE) => Cause::GuestShutDown,
        Verdict::GuestStopped | Verdict::GuestCrashed => Cause::GuestCrashed,
        Verdict::Seccomp => {
            lost("the monitor made a system call that its seccomp filter forbids (SIGSYS)")
        }
        Verdict::Failed => lost(&format!("the monitor failed with {status}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{builtin, firecracker};

    fn cause(wait_status: i32, judge: fn(&Exit) -> Verdict, console: &str, log: &str) -> Cause {
        explain(ExitStatus::from_raw(wait_status), judge, &console.into(), &log.into())
    }

    #[track_caller]
    fn assert_lost(cause: Cause, words: &str) {
        assert!(matches!(&cause, Cause::Lost(reason) if reason.contains(words)), "{cause:?}");
    }

    #[test]
    fn a_death_by_seccomp_is_named_on_both_engines() {
        assert_lost(cause(libc::SIGSYS, builtin::judge, "", ""), "SIGSYS");
        let log = "Shutting down VM after intercepting a bad syscall (257).";
        assert_lost(cause(148 << 8, firecracker::judge, "", log), "(SIGSYS) Shutting down");
    }

    #[test]
    fn firecrackers_status_0_is_believed_only_with_a_clean_log() {
        let failure = "Received KVM_EXIT_INTERNAL_ERROR signal";
        assert_lost(cause(0, firecracker::judge, "", failure), failure);
        // A guest can write to its console, but cannot pass its own end off as ours that way.
        assert_eq!(cause(0, firecracker::judge, failure, ""), Cause::GuestShutDown);
        assert_eq!(
            cause(0, firecracker::judge, "Kernel panic - not syncing", ""),
            Cause::GuestCrashed
        );
    }
}
