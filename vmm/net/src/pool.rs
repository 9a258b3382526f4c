use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use crate::gateway::Task;
use crate::kernel::{self, Namespace, off_thread};
use crate::{Authority, Network, Policy, Result, lock};

/// Refills wait for a lull, so as not to slow the forks that emptied the pool.
const LULL: Duration = Duration::from_millis(200);

type Spares = Mutex<Vec<Namespace>>;

/// Makes networks, and keeps namespaces ready for them. None is used twice.
pub struct Networks {
    wanted: usize,
    spares: Arc<Spares>,
    refill: Mutex<Option<Task>>,
}

impl Networks {
    /// Makes nothing before the first [`take`](Self::take).
    pub fn new(spare: usize) -> Self {
        Self { wanted: spare, spares: Arc::default(), refill: Mutex::default() }
    }

    pub async fn take(&self, policy: Policy, authority: Arc<Authority>) -> Result<Network> {
        let spare = lock(&self.spares).pop();
        let namespace = match spare {
            Some(namespace) => namespace,
            None => off_thread(Namespace::create).await?,
        };
        let task = tokio::spawn(refill(Arc::downgrade(&self.spares), self.wanted));
        *lock(&self.refill) = Some(Task(task.abort_handle()));
        Ok(Network::start(namespace, policy, authority))
    }

    /// Whether this process can make a network. If not, the error names the fix.
    pub async fn check() -> Result<()> {
        off_thread(|| Namespace::create().map(drop)).await
    }

    /// The host's routes, gateways and resolvers that lie in 10.42.0.0/24, such as "the route to
    /// 10.42.0.0/16". They work as before, but no sandbox can reach an address in that subnet.
    pub fn overlaps() -> Vec<String> {
        kernel::overlaps()
    }
}

async fn refill(spares: Weak<Spares>, wanted: usize) {
    tokio::time::sleep(LULL).await;
    while let Some(spares) = spares.upgrade().filter(|spares| lock(spares).len() < wanted) {
        // The `take` that finds no spare meets the same error, and reports it.
        let Ok(namespace) = off_thread(Namespace::create).await else { return };
        lock(&spares).push(namespace);
    }
}
