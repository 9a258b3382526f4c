//! The controller's side of the jails: starting a process in one, watching it and ending it.

mod cgroups;
mod channel;
mod jailer;
mod launcher;
mod process;
mod stop;
mod transcript;
mod watcher;

pub use cgroups::Shelter;
pub use channel::{AsyncChannel, Caller};
pub(crate) use jailer::Launch;
pub use jailer::{Confinement, JailSpec, Jailer, Weakness, raise_descriptor_limit};
pub use launcher::sealed_program;
pub use process::Jail;
pub use stop::{Cause, Stop};
pub(crate) use stop::{Exit, Verdict};
pub(crate) use watcher::KeptJail;
