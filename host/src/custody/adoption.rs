//! Taking up what the last controller left.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use warmfork_keeper::Batch;
use warmfork_snapshots::Snapshot;
use warmfork_vmm::{Adoption, Parcel};

use super::scribe::BASE_PREFIX;
use crate::controller::Core;
use crate::namespaces::Parent;
use crate::sandbox::Record;
use crate::{Error, ErrorCode, Sandbox, lock};

pub(crate) struct Inheritance {
    /// By id.
    records: BTreeMap<String, (Record, Parcel)>,
    bases: Batch,
    rostered: Vec<String>,
    pub vms: Result<Adoption, Error>,
    /// By the pid of each one's launcher.
    pub parents: Mutex<HashMap<u32, Arc<Parent>>>,
}

impl Inheritance {
    /// It changes nothing.
    pub(super) fn read(
        core: &Core,
        mut held: Batch,
        roster: Vec<(String, String)>,
        keeper: u32,
    ) -> Result<Self, Error> {
        let bases = held.extract_if(.., |key, _| key.starts_with(BASE_PREFIX)).collect();
        let (mut records, mut rostered) = (BTreeMap::new(), Vec::new());
        for (id, text) in roster {
            match Record::decode(text.as_bytes()) {
                Ok(record) => drop(records.insert(id.clone(), (record, Parcel::default()))),
                Err(error) => tracing::warn!("sandbox {id} is forgotten: {error}"),
            }
            rostered.push(id);
        }
        for (id, entry) in held {
            let record = Record::decode(&entry.bytes).map_err(|error| {
                let message = format!(
                    "cannot adopt sandbox {id}: {error}. Fix: start the release that made it, or \
                     end all such sandboxes with `kill {keeper}`"
                );
                Error::new(ErrorCode::Unavailable, message)
            })?;
            records.insert(id, (record, Parcel(entry.files)));
        }
        let vms =
            core.microvm().map(|host| Adoption::new(host.jailer.clone(), core.config.limit(5)));
        Ok(Self { records, bases, rostered, vms, parents: Mutex::default() })
    }

    /// The keeper's and the roster's.
    pub(super) fn keys(&self) -> (HashSet<String>, Vec<String>) {
        (self.records.keys().chain(self.bases.keys()).cloned().collect(), self.rostered.clone())
    }

    pub async fn base(&self, core: &Core, key: &str, tag: &str) -> Result<Arc<Snapshot>, Error> {
        let manifest = self.bases.get(key).map(|entry| entry.bytes.clone()).unwrap_or_default();
        let tag = tag.to_owned();
        core.snapshots.with_store(move |store| store.reopen(tag, &manifest).map(Arc::new)).await
    }

    pub(super) async fn adopt(mut self, core: &Arc<Core>) {
        let mut records = std::mem::take(&mut self.records);
        // A pause or a resume was cut short, and the stored state stands.
        records.retain(|id, _| !lock(&core.sandboxes).contains_key(id));
        let adopted =
            records.into_values().map(|(record, files)| Sandbox::adopt(core, record, files, &self));
        let sandboxes = join_all(adopted).await;
        core.register(&sandboxes);
        crate::step("adopt.taken");
        core.record(&sandboxes).await;
        crate::step("adopt.recorded");
        // Monitors have copies of the old descriptors, which would keep their locks.
        for file in self.bases.into_values().flat_map(|entry| entry.files) {
            let _ = File::from(file).unlock();
        }
        if let Some(member) = core.member() {
            member.catch_up().await;
        }
        // A guest that is slow to answer holds up only its own calls.
        let woken = join_all(sandboxes.iter().map(Sandbox::wake_adopted));
        let _ = tokio::time::timeout(core.config.limit(5), woken).await;
    }
}
