//! The five rungs, and what each offers.

use warmfork_snapshots::Machine;

use crate::{Error, Isolation};

/// One of warmfork's own rungs, cheapest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Rung {
    /// Monty, an interpreter of a part of Python, in a worker process.
    Monty,
    /// CPython on WebAssembly.
    Wasm,
    /// A fork of a warm CPython, in namespaces of its own.
    ForkServer,
    /// The same, inside an OCI container.
    Container,
    /// A KVM guest.
    MicroVm,
}

crate::config::named!(
    Rung,
    "a rung",
    Monty = "monty",
    Wasm = "wasm",
    ForkServer = "forkserver",
    Container = "container",
    MicroVm = "microvm"
);

/// What a rung offers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Snippets can call the caller's functions.
    pub host_callbacks: bool,
    /// Snippets can import modules outside the standard library.
    pub third_party_libs: bool,
    /// Snippets can define classes.
    pub classes: bool,
    /// The whole standard library is there, as far as its platform has one.
    pub full_stdlib: bool,
    /// Snippets can reach a network.
    pub network: bool,
    /// The class of the boundary that confines files, credentials, processes and the network. A
    /// rung with none runs nothing.
    pub isolation: Option<Isolation>,
    /// Children are forks of a warm parent.
    pub warm_fork: bool,
    /// It is a long-lived place to work in, and never given a snippet.
    pub workspace: bool,
    /// Cheaper rungs have lower ranks.
    pub preference_rank: i32,
}

impl Rung {
    /// All of them.
    pub const ALL: &[Self] =
        &[Self::Monty, Self::Wasm, Self::ForkServer, Self::Container, Self::MicroVm];

    /// Its class of isolation.
    pub fn isolation(self) -> Isolation {
        match self {
            Self::Monty | Self::Wasm | Self::ForkServer => Isolation::Process,
            Self::Container => Isolation::Container,
            Self::MicroVm => Isolation::MicroVm,
        }
    }

    /// Whether its children are whole Linux systems, made from snapshots.
    pub(crate) fn has_snapshots(self) -> bool {
        self >= Self::ForkServer
    }

    /// The rung that a snapshot's forks run on. One without a VM is recorded in place of an engine.
    pub(crate) fn of(machine: &Machine) -> Self {
        machine
            .engine
            .parse()
            .ok()
            .filter(|rung: &Self| rung.has_snapshots())
            .unwrap_or(Self::MicroVm)
    }

    pub(crate) fn capabilities(self) -> Capabilities {
        Capabilities {
            host_callbacks: true,
            third_party_libs: self.has_snapshots(),
            classes: self != Self::Monty,
            full_stdlib: self != Self::Monty,
            network: false,
            isolation: Some(self.isolation()),
            warm_fork: true,
            workspace: false,
            preference_rank: match self {
                Self::Monty => 0,
                Self::Wasm => 10,
                Self::ForkServer => 15,
                Self::Container => 18,
                Self::MicroVm => 25,
            },
        }
    }
}
