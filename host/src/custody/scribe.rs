//! The one task that describes sandboxes to the keeper and the roster, so the last word is the newest.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use warmfork_keeper::{Batch, Entry};
use warmfork_snapshots::Snapshot;
use warmfork_vmm::Parcel;

use super::keeper::Keeper;
use super::roster::{Changes, Roster};
use crate::controller::Core;
use crate::{Controller, Sandbox};

/// Starts the key of a snapshot that sandboxes' next captures are laid over. Their keys are their ids.
pub(super) const BASE_PREFIX: &str = "base:";
const RESTART_PAUSE: Duration = Duration::from_secs(1);

pub(super) enum Task {
    Record(Vec<Sandbox>, oneshot::Sender<oneshot::Receiver<()>>),
    End(oneshot::Sender<()>),
}

struct Scribe {
    core: Weak<Core>,
    keeper: Option<Keeper>,
    restart_at: Instant,
    roster: Roster,
    /// What an earlier controller left, which the first changes replace.
    inherited: (HashSet<String>, Vec<String>),
    /// By id, the hash of its record in the roster.
    rostered: HashMap<String, blake3::Hash>,
    /// By id, the key of its base in the keeper.
    bases: HashMap<String, String>,
    users: HashMap<String, usize>,
}

/// `inherited` is the keeper's keys and the roster's.
pub(super) fn start(
    core: &Arc<Core>,
    keeper: Keeper,
    inherited: (HashSet<String>, Vec<String>),
) -> mpsc::UnboundedSender<Task> {
    let (tasks, queue) = mpsc::unbounded_channel();
    let (rostered, bases, users) = Default::default();
    let (roster, restart_at) = (Roster::start(core.snapshots.clone()), Instant::now());
    let (core, keeper) = (Arc::downgrade(core), Some(keeper));
    let scribe = Scribe { core, keeper, restart_at, roster, inherited, rostered, bases, users };
    tokio::spawn(scribe.run(queue));
    tasks
}

impl Scribe {
    async fn run(mut self, mut queue: mpsc::UnboundedReceiver<Task>) {
        loop {
            let keeper_is_due = async {
                match &self.keeper {
                    Some(keeper) => keeper.ended().await,
                    None => sleep_until(self.restart_at).await,
                }
            };
            tokio::select! {
                task = queue.recv() => match task {
                    Some(Task::Record(sandboxes, done)) => {
                        let changes = self.record(&sandboxes).await;
                        // Its caller may be waiting for their files to go.
                        drop(sandboxes);
                        let _ = done.send(self.roster.write(changes));
                    }
                    Some(Task::End(_done)) => return self.end_keeper().await,
                    None => return,
                },
                () = keeper_is_due => self.replace_keeper().await,
            }
        }
    }

    /// One at a time, as each takes descriptors until it is sent, and twice as many in the keeper
    /// until its batch ends. Those of one fork still share a batch.
    async fn record(&mut self, sandboxes: &[Sandbox]) -> Changes {
        let (mut stale, rostered) = std::mem::take(&mut self.inherited);
        let mut changes: Changes = rostered.into_iter().map(|id| (id, None)).collect();
        for (index, sandbox) in sandboxes.iter().enumerate() {
            let (id, mut files, mut batch) =
                (sandbox.id().to_owned(), Parcel::default(), Batch::new());
            let old_base = self.bases.remove(&id);
            let record = sandbox.describe(&mut files, |base| self.use_base(&id, base, &mut batch));
            old_base.into_iter().for_each(|key| self.release_base(key, &mut batch));
            let bytes = record.as_ref().map(|it| it.encode().into_bytes()).unwrap_or_default();
            batch.insert(id.clone(), Entry { bytes, files: files.0 });
            let is_new = !self.rostered.contains_key(&id) && !stale.contains(&id);
            batch.keys().for_each(|key| _ = stale.remove(key));
            self.tell(&batch, !is_new || index + 1 == sandboxes.len()).await;

            let text = record.map(|record| record.without_secrets().encode());
            let hash = text.as_ref().map(|text| blake3::hash(text.as_bytes()));
            let old_hash = match hash {
                Some(hash) => self.rostered.insert(id.clone(), hash),
                None => self.rostered.remove(&id),
            };
            changes.extend((hash != old_hash).then_some((id, text)));
        }
        if !stale.is_empty() {
            self.tell(&stale.into_iter().map(|key| (key, Entry::default())).collect(), true).await;
        }
        changes
    }

    async fn tell(&mut self, batch: &Batch, is_whole: bool) {
        if let Some(keeper) = &self.keeper
            && let Err(error) = keeper.tell(batch, is_whole).await
        {
            // Its records are now wrong, which is worse than none.
            tracing::warn!("the keeper is replaced, as it could not be told of a change: {error}");
            self.end_keeper().await;
        }
    }

    fn use_base(
        &mut self,
        id: &str,
        base: &Snapshot,
        batch: &mut Batch,
    ) -> std::io::Result<String> {
        let bytes = base.manifest();
        let key = format!("{BASE_PREFIX}{}", blake3::hash(&bytes));
        if !self.users.contains_key(&key) {
            let files = base.contents.files().map(|file| file.try_clone().map(Into::into));
            batch.insert(key.clone(), Entry { bytes, files: files.collect::<Result<_, _>>()? });
        }
        *self.users.entry(key.clone()).or_default() += 1;
        self.bases.insert(id.into(), key.clone());
        Ok(key)
    }

    fn release_base(&mut self, key: String, batch: &mut Batch) {
        match self.users.get_mut(&key) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                self.users.remove(&key);
                batch.insert(key, Entry::default());
            }
        }
    }

    async fn end_keeper(&mut self) {
        if let Some(keeper) = self.keeper.take() {
            keeper.end().await;
        }
    }

    async fn replace_keeper(&mut self) {
        if self.keeper.is_some() {
            tracing::warn!("the keeper has ended, and is replaced");
            return self.end_keeper().await;
        }
        self.restart_at = Instant::now() + RESTART_PAUSE;
        let Some(controller) = self.core.upgrade().map(Controller) else { return };
        match Keeper::reach(&controller.0).await {
            Ok((keeper, _)) => {
                self.keeper = Some(keeper);
                (self.bases, self.users) = Default::default();
                let changes = self.record(&controller.sandboxes()).await;
                drop(self.roster.write(changes));
                if self.keeper.is_some() {
                    tracing::info!("a new keeper holds the sandboxes");
                }
            }
            Err(error) => {
                tracing::warn!("with no keeper, sandboxes end with this process: {error}")
            }
        }
    }
}
