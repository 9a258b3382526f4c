//! Snapshots' labels and times to live. They change, so records hold them, and not manifests.

use std::collections::HashMap;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use warmfork_snapshots::Store;

use super::{SnapshotInfo, Snapshots};
use crate::labels::Marks;
use crate::{Error, ErrorCode, Update};

const KIND: &str = "snapshot_marks";

/// Named by its tag.
#[derive(Serialize, Deserialize)]
struct Record {
    /// So that it does not pass to a later snapshot with that tag.
    id: String,
    marks: Marks,
}

impl Snapshots {
    /// Changes a snapshot's labels or its time to live. It is deleted only while a controller runs.
    pub async fn update(&self, tag: &str, update: Update) -> Result<SnapshotInfo, Error> {
        update.check()?;
        if update.idle_pause.is_some() {
            return Err(Error::invalid("only a sandbox can pause when idle"));
        }
        if let Some(shared) = self.shared_for(tag)? {
            shared.update(tag, &update).await?;
            return shared.describe(tag, None).await;
        }
        let _turn = self.marking.lock().await;
        let snapshot = self.with_tag(tag, Store::snapshot).await?;
        let (id, mut marks) =
            (snapshot.summary.id.clone(), self.marks_of(tag, &snapshot.summary.id).await?);
        marks.apply(&update);
        self.keep(KIND, tag, (marks != Marks::default()).then_some(Record { id, marks })).await?;
        self.marked.notify_one();
        self.describe(&snapshot).await
    }

    pub(crate) async fn marks_of(&self, tag: &str, id: &str) -> Result<Marks, Error> {
        let record = self.kept::<Record>(KIND, tag).await?;
        Ok(record.filter(|record| record.id == id).map(|record| record.marks).unwrap_or_default())
    }

    pub(super) async fn all_marks(&self) -> Result<HashMap<String, Marks>, Error> {
        self.with_store(|store| {
            let current = |(tag, body): (String, String)| {
                let Record { id, marks } = serde_json::from_str(&body).ok()?;
                (store.node(&tag).ok()??.id == id).then_some((tag, marks))
            };
            Ok(store.records(KIND)?.into_iter().filter_map(current).collect())
        })
        .await
    }

    pub(crate) async fn unmark(&self, tags: &[String]) {
        for tag in tags {
            let _ = self.keep(KIND, tag, None::<Record>).await;
        }
    }

    /// Deletes those whose time is up, and says how long the next has.
    pub(crate) async fn expire(&self) -> Result<Option<Duration>, Error> {
        let _turn = self.marking.lock().await;
        let mut marks = self.all_marks().await?;
        for (tag, _) in marks.extract_if(|_, marks| marks.has_expired()).collect::<Vec<_>>() {
            tracing::info!("snapshot {tag} has reached its time to live");
            match self.delete_force(&tag).await {
                Err(error) if error.code() != ErrorCode::SnapshotNotFound => return Err(error),
                _ => {}
            }
        }
        Ok(marks.values().filter_map(Marks::time_left).min())
    }

    /// Stores a record, or removes it.
    pub(crate) async fn keep(
        &self,
        kind: &'static str,
        name: &str,
        body: Option<impl Serialize>,
    ) -> Result<(), Error> {
        let (name, body) = (name.to_owned(), body.map(|body| serde_json::json!(body).to_string()));
        self.with_store(move |store| match store.record(kind, &name)? == body {
            true => Ok(()),
            false => store.set_record(kind, &name, body.as_deref()),
        })
        .await
    }

    pub(crate) async fn kept<T: DeserializeOwned>(
        &self,
        kind: &'static str,
        name: &str,
    ) -> Result<Option<T>, Error> {
        let key = name.to_owned();
        let body = self.with_store(move |store| store.record(kind, &key)).await?;
        body.as_deref().map(serde_json::from_str).transpose().map_err(|error| {
            Error::new(ErrorCode::SnapshotIncompatible, format!("the record of {name}: {error}"))
        })
    }
}
