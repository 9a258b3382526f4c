//! What a user of the command line can do about an error.

use std::fmt;

use crate::rest::wire::ErrorBody;

/// A daemon's refusal.
pub struct Refusal(pub ErrorBody);

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.error)
    }
}

impl fmt::Debug for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

impl std::error::Error for Refusal {}

/// Its causes, and then the next step, unless it names one itself.
pub fn explain(error: &anyhow::Error) -> String {
    let text = format!("{error:#}");
    match error.chain().find_map(next_step).filter(|_| !text.contains("Fix:")) {
        Some(step) => format!("{text}. Fix: {step}"),
        None => text,
    }
}

fn next_step(cause: &(dyn std::error::Error + 'static)) -> Option<&'static str> {
    let own = cause.downcast_ref::<warmfork::Error>().map(|error| error.code().as_str());
    let code = own.or(cause.downcast_ref::<Refusal>().map(|refusal| refusal.0.code.as_str()));
    let kind = cause.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    Some(match (code, kind) {
        (Some("snapshot_not_found"), _) => {
            "`warmfork snapshots` lists the tags, and `warmfork build --tag NAME` makes one"
        }
        (Some("sandbox_not_found"), _) => "`warmfork ls` lists the sandboxes",
        (Some("unauthorized"), _) => "give one of the daemon's tokens as --token or WARMFORK_TOKEN",
        (Some("storage_full"), _) => {
            "free space with `warmfork prune` or `warmfork rmi TAG`, or use another --data-dir"
        }
        (_, Some(std::io::ErrorKind::AddrInUse)) => {
            "stop the program that has it, or choose another address with --bind"
        }
        _ => return None,
    })
}
