//! How the rungs stand, for an operator.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use serde::Serialize;

use crate::{Controller, Error, PoolStats, Rung, joined};

/// How the rungs stand.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Ladder {
    /// Each rung, by name.
    pub rungs: BTreeMap<&'static str, RungStatus>,
    /// The names of those that are available and warm, sorted.
    pub warm_rungs: Vec<&'static str>,
    /// The registry's counts.
    pub pool: PoolStats,
}

/// How one rung stands.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct RungStatus {
    /// Whether it can run here, at or above the floor.
    pub available: bool,
    /// Whether a real boundary confines it.
    pub isolated: bool,
    /// Whether its children are forks of a warm parent.
    pub warm_fork: bool,
    /// Cheaper rungs have lower ranks.
    pub rank: i32,
    /// Why it is not available, and any fix.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

impl Ladder {
    /// One line for a person.
    #[doc(hidden)]
    pub fn summary(&self) -> String {
        match &self.warm_rungs[..] {
            [] => "no rung is available, so nothing can run".into(),
            names => format!("warm and confined: {}", names.join(", ")),
        }
    }
}

impl Controller {
    /// Tries each rung, unless it has been tried lately. It warms none.
    pub async fn ladder(&self) -> Ladder {
        let status = async |kind: Rung| {
            let (rung, offered) = (self.rung(kind), kind.capabilities());
            let reason = match tokio::spawn(async move { rung.check_available().await }).await {
                Ok(checked) => checked.err().map(|error| error.to_string()),
                Err(_) => Some("its probe crashed".into()),
            };
            let (isolated, rank) = (offered.isolation.is_some(), offered.preference_rank);
            let available = reason.is_none();
            (
                kind.as_str(),
                RungStatus { available, isolated, warm_fork: offered.warm_fork, rank, reason },
            )
        };
        let rungs: BTreeMap<_, _> =
            join_all(Rung::ALL.iter().copied().map(status)).await.into_iter().collect();
        let warm = rungs.iter().filter(|(_, rung)| rung.available && rung.warm_fork);
        Ladder {
            warm_rungs: warm.map(|(name, _)| *name).collect(),
            rungs,
            pool: self.registry().stats(),
        }
    }

    /// Readies a rung's default parent, and returns whether it was warm already.
    pub async fn warm(&self, rung: Rung) -> Result<bool, Error> {
        let rung = self.rung(rung);
        // A task of its own, so that a caller who tires of a first use does not undo it.
        joined(tokio::spawn(async move {
            Ok(rung.parent_with(&Default::default(), Duration::ZERO).await?.borrows() > 1)
        }))
        .await
    }
}
