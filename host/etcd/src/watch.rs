//! The changes under a prefix, as they are made.

use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::wire::{self, Keys};
use crate::{Entry, Error, Etcd, Revision};

pub enum Change<T> {
    Put(Entry<T>),
    Deleted(String),
}

pub struct Watch<'a> {
    etcd: &'a Etcd,
    body: Incoming,
    unread: Vec<u8>,
}

impl Etcd {
    pub async fn watch(&self, prefix: &str, after: Revision) -> Result<Watch<'_>, Error> {
        let from = json!({"start_revision": (after + 1).to_string()});
        let request =
            json!({"create_request": Keys::Under(prefix.into()).in_request(&self.root, from)});
        Ok(Watch { etcd: self, body: self.send("watch", &request).await?, unread: Vec::new() })
    }
}

impl Watch<'_> {
    /// After an error, list the keys afresh: changes may have been missed.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Vec<Change<T>>, Error> {
        let (etcd, message) = (self.etcd, self.next_message().await?);
        if message["result"].is_null() || message["result"]["canceled"] == true {
            return Err(etcd.refused(&message));
        }
        let change = |event: &Value| match event["type"] == "DELETE" {
            true => Ok(Change::Deleted(wire::key_of(&etcd.root, &event["kv"]))),
            false => wire::entry(&etcd.root, &event["kv"]).map(Change::Put),
        };
        message["result"]["events"].as_array().into_iter().flatten().map(change).collect()
    }

    async fn next_message(&mut self) -> Result<Value, Error> {
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                let line: Vec<_> = self.unread.drain(..=end).collect();
                return Ok(serde_json::from_slice(&line).unwrap_or_default());
            }
            let frame = self.body.frame().await.and_then(Result::ok);
            let frame = frame.ok_or_else(|| self.etcd.unreachable("a watch was cut off".into()))?;
            self.unread.extend(frame.into_data().unwrap_or_default());
        }
    }
}
