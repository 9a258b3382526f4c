//! Which worker has the workspace of each name.

use warmfork_etcd::Transaction;

use super::{Member, of_etcd};
use crate::Error;

const KIND: &str = "workspaces";

impl Member {
    /// The name of the worker that has it. With `claims`, this one takes a name that is free.
    pub async fn keeper_of(&self, workspace: &str, claims: bool) -> Result<Option<String>, Error> {
        let key = self.scope().key(KIND, workspace);
        if claims {
            self.scope()
                .commit(Transaction::default().if_missing(&key).put(&key, &self.fleet().name()))
                .await?;
        }
        Ok(self.scope().etcd().get(&key).await.map_err(of_etcd)?.map(|entry| entry.value))
    }

    /// Frees a name, if `worker` has it.
    pub async fn free_workspace(&self, workspace: &str, worker: &str) -> Result<(), Error> {
        let claim = self.scope().etcd().get::<String>(&self.scope().key(KIND, workspace)).await;
        if let Some(claim) = claim.map_err(of_etcd)?.filter(|claim| claim.value == worker) {
            let free =
                Transaction::default().if_unchanged(&claim.key, claim.revision).delete(&claim.key);
            self.scope().commit(free).await?;
        }
        Ok(())
    }

    pub(super) async fn claim_workspaces(&self) -> Result<(), Error> {
        for workspace in self.controller.workspaces().await? {
            let keeper = self.keeper_of(&workspace.name, true).await?;
            if let Some(other) = keeper.filter(|name| name != self.fleet().name()) {
                tracing::warn!(
                    "worker {other} also has a workspace {}: ask this one by name",
                    workspace.name
                );
            }
        }
        Ok(())
    }
}
