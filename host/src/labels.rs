//! Labels and times to live, of sandboxes and snapshots alike.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::check_range;
use crate::execution::MAX_TIMEOUT;

/// Changes to a sandbox or a snapshot. The default changes nothing.
#[derive(Debug, Clone, Default)]
pub struct Update {
    pub(crate) labels: Option<BTreeMap<String, String>>,
    pub(crate) ttl: Option<Option<Duration>>,
    pub(crate) idle_pause: Option<Option<Duration>>,
}

impl Update {
    /// Replaces all its labels: at most 64, with keys of 1 to 256 bytes and no `=`, and values of
    /// up to 1,024.
    pub fn labels(self, labels: BTreeMap<String, String>) -> Self {
        Self { labels: Some(labels), ..self }
    }

    /// Has it deleted this long from now, or never.
    pub fn ttl(self, ttl: Option<Duration>) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Has a microVM paused when it has been idle this long, and woken by its next call; or not.
    pub fn idle_pause(self, limit: Option<Duration>) -> Self {
        Self { idle_pause: Some(limit), ..self }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        for (name, span) in [("ttl_secs", self.ttl), ("idle_pause_secs", self.idle_pause)] {
            let seconds = span.flatten().map_or(1, |span| span.as_secs());
            check_range(name, seconds, 1..=MAX_TIMEOUT.as_secs())?;
        }
        let Some(labels) = &self.labels else { return Ok(()) };
        check_range("the number of labels", labels.len(), 0..=64)?;
        labels.iter().try_for_each(|(key, value)| {
            check_key(key)?;
            check_range(&format!("the size of the label {key:?}"), value.len(), 0..=1024)
        })
    }
}

/// Matches what has a label: written `KEY=VALUE`, or `KEY` for any value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Selector {
    key: String,
    value: Option<String>,
}

impl Selector {
    /// Whether these labels have it.
    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        labels
            .get(&self.key)
            .is_some_and(|has| self.value.as_ref().is_none_or(|value| value == has))
    }
}

impl FromStr for Selector {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (key, value) =
            text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value)));
        check_key(key).map(|()| Self { key: key.into(), value: value.map(Into::into) })
    }
}

fn check_key(key: &str) -> Result<(), Error> {
    check_range("the size of a label's key", key.len(), 1..=256)?;
    match key.contains('=') {
        true => Err(Error::invalid(format!("the label's key {key:?} holds `=`"))),
        false => Ok(()),
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Marks {
    pub labels: BTreeMap<String, String>,
    pub expires_at: Option<SystemTime>,
}

impl Marks {
    pub fn apply(&mut self, update: &Update) {
        if let Some(labels) = &update.labels {
            self.labels.clone_from(labels);
        }
        if let Some(ttl) = update.ttl {
            self.expires_at = ttl.map(|ttl| SystemTime::now() + ttl);
        }
    }

    pub fn time_left(&self) -> Option<Duration> {
        Some(self.expires_at?.duration_since(SystemTime::now()).unwrap_or_default())
    }

    pub fn has_expired(&self) -> bool {
        self.time_left() == Some(Duration::ZERO)
    }
}
