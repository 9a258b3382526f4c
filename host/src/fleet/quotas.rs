//! A tenant's quota of sandboxes and memory, over all the workers.

use warmfork_etcd::{Lease, Transaction};

use super::{Member, name_in, of_etcd};
use crate::Error;
use crate::tenants::Taken;

const KIND: &str = "usage";

/// What etcd last took from this worker.
pub(super) type Told = Option<(Lease, Taken)>;

impl Member {
    /// Fails if the fleet is over the quota with `asked`, which has been charged here already.
    /// etcd puts racing workers in an order, and each sees those before it.
    pub(crate) async fn confirm(&self, asked: Taken) -> Result<(), Error> {
        let (account, scope) = (&self.core().account, self.scope());
        if !account.limits_sandboxes() {
            return Ok(());
        }
        let told = &mut *self.publisher.usage.lock().await;
        let (lease, taken, write) = self.usage();
        *told = None;
        let all = scope.etcd().commit_and_list::<Taken>(write, &scope.key(KIND, "")).await;
        let all = all.map_err(of_etcd)?.ok_or_else(|| self.fleet().fenced_out())?;
        *told = Some((lease, taken));
        let others = all.iter().filter(|entry| name_in(&entry.key) != self.fleet().name());
        account.check_with(others.map(|entry| entry.value).chain([taken]), asked)
    }

    /// Whether other workers go by what this one has told of its sandboxes.
    pub fn has_quota(&self) -> bool {
        self.core().account.limits_sandboxes()
    }

    pub async fn publish_usage(&self) -> Result<(), Error> {
        let told = &mut *self.publisher.usage.lock().await;
        let (lease, taken, write) = self.usage();
        if self.has_quota() && *told != Some((lease, taken)) {
            *told = None;
            *told = self.scope().commit(write).await?.then_some((lease, taken));
        }
        Ok(())
    }

    fn usage(&self) -> (Lease, Taken, Transaction) {
        let (fleet, taken) = (self.fleet(), self.core().account.taken());
        let (key, lease) = (self.scope().key(KIND, fleet.name()), fleet.lease());
        (lease, taken, fleet.fenced(lease).put_leased(&key, &taken, lease))
    }
}
