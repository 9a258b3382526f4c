//! One fan-out's pages: a snapshot of them, and a branch of that for each snippet.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::{Call, CallbackError, Env, ErrorCode, KvStore};

/// Dropping it releases the branches, and then the snapshot.
pub(super) struct Sharing {
    store: KvStore,
    keys: Vec<String>,
    pub snapshot: u64,
    pub branches: Vec<u64>,
}

impl Sharing {
    /// With no `keys`, each candidate is stored under its SHA-256. The error names the fallback.
    pub fn begin(
        store: &KvStore,
        keys: Option<Vec<String>>,
        candidates: &[Value],
        count: usize,
    ) -> Result<Self, &'static str> {
        let derive = |candidate: &Value| {
            let mut sorted = candidate.clone();
            sorted.sort_all_objects();
            let page = sorted.to_string();
            let key = hex::encode(Sha256::digest(&page));
            store.put(&key, page.as_bytes()).ok().map(|_| key)
        };
        let keys = keys.unwrap_or_else(|| candidates.iter().filter_map(derive).collect());
        let (snapshot, pages) = store.snapshot(&keys).map_err(|_| "snapshot_failed")?;
        let mut sharing = Self { store: store.clone(), keys, snapshot, branches: Vec::new() };
        if pages == 0 {
            return Err("no_derivable_pages");
        }
        for _ in 0..count {
            sharing.branches.push(store.fork(snapshot).map_err(|_| "snapshot_failed")?);
        }
        Ok(sharing)
    }

    /// Gives a snippet `kv_get` and `kv_put`, which reach its own branch and no other.
    pub fn equip(&self, index: usize, mut env: Env) -> Env {
        let (branch, reader, writer) =
            (self.branches[index], self.store.clone(), self.store.clone());
        env.callbacks = env
            .callbacks
            .with_sync("kv_get", move |call| std::future::ready(get(&reader, branch, &call)))
            .with_sync("kv_put", move |call| std::future::ready(put(&writer, branch, &call)));
        env.var("kv_branch_id", branch).var("kv_page_keys", self.keys.clone())
    }

    /// Frees a finished snippet's overlay for those that follow.
    pub fn finish(&self, index: usize) {
        let _ = self.store.release_branch(self.branches[index]);
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        (0..self.branches.len()).for_each(|index| self.finish(index));
        let _ = self.store.release_snapshot(self.snapshot);
    }
}

fn get(store: &KvStore, branch: u64, call: &Call) -> Result<Value, CallbackError> {
    let Some(page) = store.branch_get(branch, text(call, 0, "key")?).map_err(refusal)? else {
        return Ok(Value::Null);
    };
    match is_base64(call, 1) {
        true => Ok(BASE64_STANDARD.encode(page).into()),
        false => str::from_utf8(&page)
            .map(Into::into)
            .map_err(|_| CallbackError::new("UnicodeDecodeError")),
    }
}

fn put(store: &KvStore, branch: u64, call: &Call) -> Result<Value, CallbackError> {
    let page = match (text(call, 1, "page")?, is_base64(call, 2)) {
        (page, true) => {
            BASE64_STANDARD.decode(page).map_err(|_| CallbackError::new("ValueError"))?
        }
        (page, false) => page.into(),
    };
    store.branch_put(branch, text(call, 0, "key")?, &page).map(|_| Value::Null).map_err(refusal)
}

fn text<'a>(call: &'a Call, position: usize, name: &str) -> Result<&'a str, CallbackError> {
    call.argument(position, name).and_then(Value::as_str).ok_or(CallbackError::new("TypeError"))
}

fn is_base64(call: &Call, position: usize) -> bool {
    call.argument(position, "base64") == Some(&Value::Bool(true))
}

fn refusal(error: crate::Error) -> CallbackError {
    match error.code() {
        ErrorCode::StorageFull => {
            CallbackError::over("StorageFull", "64 MiB a branch, and 512 MiB in all")
        }
        _ => CallbackError::new("ValueError"),
    }
}
