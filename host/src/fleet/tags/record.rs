//! What etcd holds of a tag. Workers of two releases share it: add only fields that have a default.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use warmfork_snapshots::{Snapshot, Summary};

use crate::labels::Marks;
use crate::snapshots::files_of;

pub(super) const MAX_ANCESTORS: usize = 16;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(in crate::fleet) struct Record {
    pub summary: Summary,
    pub files: Vec<File>,
    pub is_compressed: bool,
    /// In base64, once its files are named by their content.
    pub manifest: Option<String>,
    pub is_durable: bool,
    /// The worker that took it, or has taken its upload over.
    pub worker: String,
    /// Why its last upload failed.
    pub fault: Option<String>,
    /// Nearest first.
    pub ancestors: Vec<Ancestor>,
    pub is_linked: bool,
    pub marks: Marks,
    /// Until it is durable, the durable one whose tag it took.
    pub replaced: Option<Box<Record>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(in crate::fleet) struct File {
    pub role: String,
    pub name: String,
    pub bytes: u64,
    pub stored_bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(in crate::fleet) struct Ancestor {
    pub tag: String,
    pub id: String,
    pub worker: String,
}

impl Record {
    pub(super) fn new(snapshot: &Snapshot, worker: &str) -> Self {
        let file = |(role, blob): (&str, &std::sync::Arc<warmfork_snapshots::Blob>)| File {
            role: role.into(),
            name: blob.name().into(),
            bytes: blob.bytes(),
            stored_bytes: blob.stored_bytes(),
        };
        Self {
            summary: snapshot.summary.clone(),
            files: files_of(&snapshot.contents).into_iter().map(file).collect(),
            is_compressed: !snapshot.contents.memory.map.is_plain(),
            manifest: None,
            is_durable: false,
            worker: worker.into(),
            fault: None,
            ancestors: Vec::new(),
            is_linked: false,
            marks: Marks::default(),
            replaced: None,
        }
    }

    /// The space that each file takes, by name.
    pub fn sizes(&self) -> BTreeMap<&str, u64> {
        self.files.iter().map(|file| (&*file.name, file.stored_bytes)).collect()
    }

    /// The workers that took it and its ancestors, and the name of its image.
    pub fn whereabouts(&self) -> (Vec<&str>, &str) {
        let mut near = vec![&*self.worker];
        for Ancestor { worker, .. } in &self.ancestors {
            if !near.contains(&&**worker) {
                near.push(worker);
            }
        }
        // Snapshots of one image differ most in their bottom layer of memory.
        let bottom = |role: &str| self.files.iter().find(|file| file.role == role);
        let largest =
            bottom("memory").into_iter().chain(bottom("image")).max_by_key(|it| it.stored_bytes);
        (near, largest.map_or("", |file| &file.name))
    }

    pub(super) fn linked_parent(&self) -> Option<&str> {
        self.ancestors.first().filter(|_| self.is_linked).map(|parent| &*parent.id)
    }

    pub(super) fn stranded(&self) -> String {
        format!("its worker, {}, left the fleet before it was durable", self.worker)
    }
}
