//! A parent in namespaces, with children that are made ahead of the snippets that they will run.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use tokio::task::JoinHandle;

use super::ParentState;
use crate::controller::Core;
use crate::guest::{Guest, Identity};
use crate::namespaces::Parent;
use crate::{Error, joined, lock};

/// One is ready while the other is being made.
const SPARES: usize = 2;

pub(super) struct Spares {
    pub parent: Arc<Parent>,
    pub memory_bytes: u64,
    ready: Mutex<VecDeque<JoinHandle<Result<Guest, Error>>>>,
}

impl Spares {
    /// `memory_bytes` is the limit of a child that asks for no other.
    pub fn new(parent: Arc<Parent>, memory_bytes: u64) -> Self {
        Self { parent, memory_bytes, ready: Mutex::default() }
    }

    pub async fn take(&self, core: &Arc<Core>, memory_bytes: Option<u64>) -> Result<Guest, Error> {
        let begin = |memory_bytes| {
            let (core, parent) = (core.clone(), self.parent.clone());
            tokio::spawn(async move {
                core.start_in_namespaces(
                    &parent,
                    &Identity::named(core.new_id("run")),
                    memory_bytes,
                )
                .await
            })
        };
        let memory_bytes = memory_bytes.unwrap_or(self.memory_bytes);
        let spare = (memory_bytes == self.memory_bytes).then(|| {
            let mut ready = lock(&self.ready);
            while ready.len() <= SPARES {
                ready.push_back(begin(memory_bytes));
            }
            ready.pop_front()
        });
        if let Some(spare) = spare.flatten()
            && let Ok(guest) = joined(spare).await
            && guest.enclosure.stop().is_none()
        {
            return Ok(guest);
        }
        joined(begin(memory_bytes)).await
    }
}

impl ParentState for Spares {
    fn is_alive(&self) -> bool {
        self.parent.is_alive()
    }

    fn close(&self) {
        self.parent.kill();
    }
}
