//! Warm a runtime once, then fork it into many KVM microVMs that share its memory copy-on-write,
//! or without KVM into confined processes.
//!
//! A [`Controller`] builds snapshots and forks them into [`Sandbox`]es. The `warmfork` command and
//! its REST API are thin layers over it.
//!
//! ```no_run
//! use warmfork::{Build, Config, Controller, Eval, Fork};
//!
//! # async fn example() -> Result<(), warmfork::Error> {
//! let controller = Controller::start(Config::from_env()?).await?;
//! controller.build(Build::new("python")).await?;
//! for sandbox in controller.fork(Fork::new("python").count(4)).await? {
//!     let execution = sandbox.eval(Eval::cell("numpy.random.random()")).await?;
//!     println!("{}: {:?}", sandbox.id(), execution.value);
//! }
//! controller.shut_down().await;
//! # Ok(())
//! # }
//! ```
//!
//! To run one snippet in a child of its own, on the cheapest rung that can, use a [`Router`].

#![warn(missing_docs)]

mod admission;
mod approvals;
mod build;
mod callback;
mod config;
mod controller;
mod custody;
mod display;
mod doctor;
mod error;
mod events;
mod execution;
mod fan_out;
#[doc(hidden)]
pub mod fleet;
mod fork;
mod guest;
mod kv;
mod labels;
mod ladder;
mod launch;
mod log;
mod metrics;
mod microvm;
mod namespaces;
mod network;
mod packs;
mod pools;
mod reapers;
mod resources;
mod router;
mod rung;
mod sandbox;
mod setup;
mod snapshots;
mod tenants;
mod workspaces;

pub use build::{Build, Step};
pub use callback::{Call, CallbackError, Callbacks};
pub use config::{Config, CpuBaseline, Engine, Isolation};
pub use controller::Controller;
pub use display::{Display, Table};
pub use doctor::{Check, CheckStatus, doctor};
pub use error::{Error, ErrorCode};
pub use events::{Event, EventKind, Events};
pub use execution::{Eval, Exception, Exec, Execution, Limits, Outcome, Stream};
pub use fan_out::{BranchResult, FanOut, FanOutResult};
pub use fork::Fork;
#[doc(hidden)]
pub use guest::random_bytes;
pub use kv::{KvForkStats, KvStats, KvStore};
pub use labels::{Selector, Update};
pub use ladder::{Ladder, RungStatus};
pub use launch::{Language, Ready, shell};
pub use metrics::metrics;
pub use network::{Credential, Network, NetworkInfo};
pub use packs::{Import, Pack, Transfer};
pub use pools::PoolInfo;
pub use reapers::Reaped;
pub use resources::Resources;
pub use router::{Analysis, Router};
pub use rung::{
    Capabilities, Env, ForkableSandbox, Lease, ParentHandle, ParentRegistry, ParentState,
    PoolStats, RunError, Rung, SnippetResult, WarmSpec,
};
pub use sandbox::{
    Branch, BranchMode, Download, FileInfo, FileKind, Files, GuestStatus, Mount, Output,
    PendingBranch, Process, ProcessInfo, Restoration, Sandbox, SandboxInfo, SandboxState, Spawn,
    Upload, Usage,
};
pub use setup::FirecrackerRelease;
pub use snapshots::{
    Compact, SnapshotDetail, SnapshotFile, SnapshotInfo, SnapshotStatus, Snapshots,
};
pub use tenants::Quota;
pub use workspaces::{Workspace, WorkspaceStatus};

/// Logs a point between two changes, at which a kill must do no harm.
fn step(name: &str) {
    tracing::trace!(target: "step", step = name);
}

fn unix_now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Runs blocking work off the async threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work)).await
}

/// A task that outlives its caller, and is logged as part of the caller's work.
fn spawn<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> tokio::task::JoinHandle<T> {
    tokio::spawn(tracing::Instrument::in_current_span(work))
}

/// A task's result. A panic is passed on, and a task that the runtime's end cancelled never ends.
async fn joined<T>(task: tokio::task::JoinHandle<T>) -> T {
    match task.await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Locks plain data, which a panic elsewhere cannot leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
