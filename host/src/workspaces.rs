//! Workspaces: a name for a sandbox that can be suspended to a tag, and resumed as a new sandbox.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use warmfork_snapshots::{Dependents, Naming};

use crate::snapshots::checked_name;
use crate::{BranchMode, Controller, Error, ErrorCode, Fork, Sandbox, SandboxState, joined, lock};

const RECORD_KIND: &str = "workspace";
/// What is left of a tag's 64 characters beside `ws-` and `-state`.
const MAX_NAME_IN_TAG: usize = 55;

/// A workspace as it is now.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Workspace {
    /// Tells it from any other that has borne its name.
    pub id: String,
    /// Its name.
    pub name: String,
    /// The snapshot that it began as.
    pub source_snapshot_tag: String,
    /// Whether it runs.
    pub status: WorkspaceStatus,
    /// When it was made.
    pub created_at: SystemTime,
    /// When it was last made, suspended or resumed.
    pub last_active: SystemTime,
    /// The snapshot of its last suspension.
    pub state_tag: Option<String>,
    /// Whether a request is changing it, so that another would be refused.
    pub is_busy: bool,
}

/// Whether a workspace runs.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum WorkspaceStatus {
    /// In the sandbox with this id.
    Running(String),
    /// It was suspended.
    Suspended,
    /// Its sandbox ended without a suspension. A resume goes back to the last one.
    Stale,
}

#[derive(Serialize, Deserialize)]
struct Record {
    id: String,
    source_snapshot_tag: String,
    memory_limit_mib: Option<u64>,
    created_at_unix: u64,
    last_active_unix: u64,
    sandbox_id: Option<String>,
    was_suspended: bool,
}

/// Keeps other changes from one workspace until it is dropped.
struct Claim(Controller, String);

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.0.0.busy_workspaces).remove(&self.1);
    }
}

impl Controller {
    /// Every workspace, by name.
    pub async fn workspaces(&self) -> Result<Vec<Workspace>, Error> {
        let mut all = Vec::new();
        for (name, body) in self.0.snapshots.with_store(|store| store.records(RECORD_KIND)).await? {
            match Record::decode(&name, &body) {
                Ok(record) => all.push(self.observe_workspace(&name, &record).await?),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        Ok(all)
    }

    /// The workspace with this name.
    pub async fn workspace(&self, name: &str) -> Result<Workspace, Error> {
        self.observe_workspace(name, &self.read_record(name).await?).await
    }

    /// Forks one sandbox, and names it.
    pub async fn create_workspace(&self, name: &str, fork: Fork) -> Result<Workspace, Error> {
        self.change_workspace(name, async |controller, name| {
            if !controller.read_record(&name).await.is_err_and(is_not_found) {
                return Err(Error::new(
                    ErrorCode::WorkspaceExists,
                    format!("workspace {name} already exists"),
                ));
            }
            let record = Record {
                id: String::new(),
                source_snapshot_tag: fork.tag.clone(),
                memory_limit_mib: fork.memory_limit_mib,
                created_at_unix: crate::unix_now(),
                last_active_unix: 0,
                sandbox_id: None,
                was_suspended: false,
            };
            controller.start_workspace(&name, record, fork).await
        })
        .await
    }

    /// Stores its sandbox durably as its state tag, in place of the last, and deletes the sandbox.
    pub async fn suspend_workspace(
        &self,
        name: &str,
        mode: BranchMode,
    ) -> Result<Workspace, Error> {
        self.change_workspace(name, async move |controller, name| {
            let mut record = controller.read_record(&name).await?;
            let WorkspaceStatus::Running(id) = controller.status_of(&record) else {
                return Err(Error::invalid(format!("workspace {name} is not running")));
            };
            let replaces = controller.state_id(&name, &record).await?;
            match replaces {
                Some(_) => drop(controller.snapshots().to_replace(&state_tag(&name)).await?),
                None => controller.snapshots().check_free(&state_tag(&name)).await?,
            }
            let (naming, sandbox) = (
                Naming { replaces, ..Naming::durable(state_tag(&name)) },
                controller.sandbox(&id)?,
            );
            sandbox.check_microvm("suspending a workspace")?;
            sandbox.resume().await?;
            sandbox.end_as_snapshot(naming, mode, record.mark()).await?;
            (record.sandbox_id, record.was_suspended) = (None, true);
            let workspace = controller.write_record(&name, record).await?;
            if let Some(shared) = &controller.snapshots().shared
                && let Err(error) = shared.wait_durable(&state_tag(&name)).await
            {
                tracing::warn!("workspace {name} is suspended, but {error}");
            }
            Ok(workspace)
        })
        .await
    }

    /// Forks a new sandbox from its state tag, or else from the snapshot that it began as.
    pub async fn resume_workspace(&self, name: &str) -> Result<Workspace, Error> {
        self.change_workspace(name, async |controller, name| {
            let record = controller.read_record(&name).await?;
            let tag =
                match (controller.status_of(&record), controller.state_id(&name, &record).await?) {
                    (WorkspaceStatus::Running(_), _) => {
                        return Err(Error::invalid(format!("workspace {name} is already running")));
                    }
                    (_, None) if record.was_suspended => {
                        let message = format!(
                            "snapshot {}, the state of workspace {name}, is gone or damaged",
                            state_tag(&name)
                        );
                        return Err(Error::new(ErrorCode::SnapshotNotFound, message));
                    }
                    (_, Some(_)) => state_tag(&name),
                    (_, None) => record.source_snapshot_tag.clone(),
                };
            let (source, approvals) = (&record.source_snapshot_tag, &controller.0.approvals);
            let is_approved = controller
                .snapshots()
                .summary(source)
                .await
                .is_ok_and(|it| approvals.allows(source, &it));
            controller.delete_sandbox_of(&record).await;
            let mut fork =
                record.memory_limit_mib.into_iter().fold(Fork::new(tag), Fork::memory_limit_mib);
            fork.is_approved = is_approved;
            controller.start_workspace(&name, record, fork).await
        })
        .await
    }

    /// Deletes it, with its sandbox and its state tag, but never the snapshot that it began as.
    pub async fn delete_workspace(&self, name: &str) -> Result<(), Error> {
        self.change_workspace(name, async |controller, name| {
            let snapshots = controller.snapshots();
            match controller.read_record(&name).await {
                Ok(record) => {
                    controller.delete_sandbox_of(&record).await;
                    if controller.state_id(&name, &record).await?.is_some() {
                        snapshots.remove(state_tag(&name), Dependents::Unlink).await?;
                    }
                }
                // An unreadable record can be deleted too.
                Err(error) if error.code() == ErrorCode::SnapshotDamaged => {}
                Err(error) => return Err(error),
            }
            snapshots.with_store(move |store| store.set_record(RECORD_KIND, &name, None)).await
        })
        .await
    }

    /// Suspends those whose microVMs have had no call for `limit`, and returns their names.
    pub(crate) async fn suspend_idle_workspaces(&self, limit: Duration) -> Vec<String> {
        let listed = self.workspaces().await.inspect_err(|error| tracing::warn!("{error}"));
        let mut suspended = Vec::new();
        for Workspace { name, status, .. } in listed.unwrap_or_default() {
            let WorkspaceStatus::Running(id) = status else { continue };
            let runs = |sandbox: &Sandbox| {
                let info = sandbox.info();
                info.engine.is_some() && info.state == SandboxState::Running
            };
            let idle_since =
                self.sandbox(&id).ok().filter(runs).and_then(|sandbox| sandbox.idle_since());
            if idle_since.is_some_and(|since| self.0.config.clock.now() > since + limit) {
                match self.suspend_workspace(&name, BranchMode::Diff).await {
                    Ok(_) => suspended.push(name),
                    Err(error) => {
                        tracing::warn!("idle workspace {name} was not suspended: {error}")
                    }
                }
            }
        }
        suspended
    }

    /// Runs `change` in a task of its own, so that a caller who leaves does not cut it short.
    async fn change_workspace<
        T: Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    >(
        &self,
        name: &str,
        change: impl FnOnce(Self, String) -> F,
    ) -> Result<T, Error> {
        if !lock(&self.0.busy_workspaces).insert(checked_name("workspace name", name)?) {
            let message = format!("workspace {name} is being changed by another request");
            return Err(Error::new(ErrorCode::WorkspaceBusy, message));
        }
        let (claim, changed) =
            (Claim(self.clone(), name.into()), change(self.clone(), name.into()));
        joined(crate::spawn(async move { (changed.await, claim).0 })).await
    }

    async fn start_workspace(
        &self,
        name: &str,
        mut record: Record,
        fork: Fork,
    ) -> Result<Workspace, Error> {
        let sandbox = self.fork(fork.count(1)).await?.remove(0);
        if record.id.is_empty() {
            record.id = format!("ws-{:.16}", sandbox.id());
        }
        record.sandbox_id = Some(sandbox.id().into());
        let written = self.write_record(name, record).await;
        if written.is_err() {
            let _ = sandbox.delete().await;
        }
        written
    }

    async fn delete_sandbox_of(&self, record: &Record) {
        if let Some(Ok(sandbox)) = record.sandbox_id.as_ref().map(|id| self.sandbox(id)) {
            let _ = sandbox.delete().await;
        }
    }

    fn status_of(&self, record: &Record) -> WorkspaceStatus {
        let Some(id) = &record.sandbox_id else { return WorkspaceStatus::Suspended };
        match self.sandbox(id).map(|sandbox| sandbox.info().state) {
            Ok(SandboxState::Running | SandboxState::Paused) => {
                WorkspaceStatus::Running(id.clone())
            }
            _ => WorkspaceStatus::Stale,
        }
    }

    /// The id of its state snapshot. A caller's own snapshot that has the same tag is not it.
    async fn state_id(&self, name: &str, record: &Record) -> Result<Option<String>, Error> {
        match self.snapshots().summary(&state_tag(name)).await {
            Ok(summary) => Ok((summary.origin.note == Some(record.mark())).then_some(summary.id)),
            Err(error) if matches!(error.code(), ErrorCode::Internal | ErrorCode::Unavailable) => {
                Err(error)
            }
            Err(_) => Ok(None),
        }
    }

    /// As a caller who is not changing it sees it.
    async fn observe_workspace(&self, name: &str, record: &Record) -> Result<Workspace, Error> {
        let is_busy = lock(&self.0.busy_workspaces).contains(name);
        let mut workspace = Workspace { is_busy, ..self.describe_workspace(name, record).await? };
        // A suspension deletes the sandbox just before it writes the record.
        if is_busy && workspace.status == WorkspaceStatus::Stale {
            workspace.status = WorkspaceStatus::Suspended;
        }
        Ok(workspace)
    }

    async fn describe_workspace(&self, name: &str, record: &Record) -> Result<Workspace, Error> {
        Ok(Workspace {
            id: record.id.clone(),
            name: name.into(),
            source_snapshot_tag: record.source_snapshot_tag.clone(),
            status: self.status_of(record),
            created_at: UNIX_EPOCH + Duration::from_secs(record.created_at_unix),
            last_active: UNIX_EPOCH + Duration::from_secs(record.last_active_unix),
            state_tag: self.state_id(name, record).await?.map(|_| state_tag(name)),
            is_busy: false,
        })
    }

    async fn read_record(&self, name: &str) -> Result<Record, Error> {
        let key = name.to_owned();
        match self.0.snapshots.with_store(move |store| store.record(RECORD_KIND, &key)).await? {
            Some(body) => Record::decode(name, &body),
            None => {
                Err(Error::new(ErrorCode::WorkspaceNotFound, format!("workspace {name} not found")))
            }
        }
    }

    async fn write_record(&self, name: &str, mut record: Record) -> Result<Workspace, Error> {
        record.last_active_unix = crate::unix_now();
        let (key, body) = (name.to_owned(), serde_json::json!(record).to_string());
        self.0
            .snapshots
            .with_store(move |store| store.set_record(RECORD_KIND, &key, Some(&body)))
            .await?;
        self.describe_workspace(name, &record).await
    }
}

impl Record {
    fn decode(name: &str, body: &str) -> Result<Self, Error> {
        serde_json::from_str(body).map_err(|error| {
            Error::new(
                ErrorCode::SnapshotDamaged,
                format!("the record of workspace {name} is unreadable: {error}"),
            )
        })
    }

    /// The note on its state snapshot.
    fn mark(&self) -> serde_json::Value {
        serde_json::json!({"workspace": self.id})
    }
}

fn state_tag(name: &str) -> String {
    if name.len() <= MAX_NAME_IN_TAG {
        return format!("ws-{name}-state");
    }
    format!("ws-{name:.46}-{}-state", hex::encode(&Sha256::digest(name)[..4]))
}

fn is_not_found(error: Error) -> bool {
    error.code() == ErrorCode::WorkspaceNotFound
}
