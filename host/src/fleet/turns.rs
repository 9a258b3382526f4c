//! A lock for each name.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tokio::sync::OwnedMutexGuard;

use crate::lock;

#[derive(Default)]
pub(super) struct Turns(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl Turns {
    pub fn is_taken(&self, name: &str) -> bool {
        lock(&self.0).get(name).is_some_and(|turn| turn.strong_count() > 0)
    }

    pub async fn take(&self, name: &str) -> OwnedMutexGuard<()> {
        let turn = {
            let all = &mut lock(&self.0);
            all.retain(|_, turn| turn.strong_count() > 0);
            let turn: Arc<_> = all.get(name).and_then(Weak::upgrade).unwrap_or_default();
            all.insert(name.into(), Arc::downgrade(&turn));
            turn
        };
        turn.lock_owned().await
    }
}
