//! The `monty` rung: a Python subset, run in a fresh confined process for each snippet.

mod channel;
mod child;
mod parent;
mod program;
mod run;

pub use parent::Parent;
use warmfork_snippet::Failure;

fn broken(reason: impl std::fmt::Display) -> Failure {
    Failure::Broken(format!("monty: {reason}"))
}
