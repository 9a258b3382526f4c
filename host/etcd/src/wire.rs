//! The gateway's JSON: bytes are base64, integers are strings, and a default is left out.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, Lease, Revision};

#[derive(Debug, Clone, PartialEq)]
pub struct Entry<T> {
    pub key: String,
    pub value: T,
    pub revision: Revision,
    pub lease: Lease,
}

/// One key, or all that start with it.
#[derive(Debug, Clone)]
pub(crate) enum Keys {
    One(String),
    Under(String),
}

impl Keys {
    /// `fields`, with these keys among them.
    pub fn in_request(&self, root: &str, mut fields: Value) -> Value {
        let (Self::One(key) | Self::Under(key)) = self;
        let mut bytes = format!("{root}{key}").into_bytes();
        fields["key"] = encode(&bytes);
        if let (Self::Under(_), Some(last)) = (self, bytes.last_mut()) {
            // No byte of UTF-8 is 0xff.
            *last += 1;
            fields["range_end"] = encode(&bytes);
        }
        fields
    }
}

pub(crate) fn encode(bytes: &[u8]) -> Value {
    json!(STANDARD.encode(bytes))
}

pub(crate) fn integer(field: &Value) -> i64 {
    field.as_str().and_then(|text| text.parse().ok()).or(field.as_i64()).unwrap_or(0)
}

fn decode(field: &Value) -> Vec<u8> {
    field.as_str().and_then(|text| STANDARD.decode(text).ok()).unwrap_or_default()
}

pub(crate) fn key_of(root: &str, pair: &Value) -> String {
    let key = String::from_utf8_lossy(&decode(&pair["key"])).into_owned();
    key.strip_prefix(root).unwrap_or(&key).into()
}

pub(crate) fn entry<T: DeserializeOwned>(root: &str, pair: &Value) -> Result<Entry<T>, Error> {
    let key = key_of(root, pair);
    let value = serde_json::from_slice(&decode(&pair["value"]));
    let value = value.map_err(|_| Error::Unreadable(format!("{root}{key}")))?;
    Ok(Entry {
        key,
        value,
        revision: integer(&pair["mod_revision"]),
        lease: Lease(integer(&pair["lease"])),
    })
}

pub(crate) fn entries<T: DeserializeOwned>(
    root: &str,
    range: &Value,
) -> Result<Vec<Entry<T>>, Error> {
    range["kvs"].as_array().into_iter().flatten().map(|pair| entry(root, pair)).collect()
}
