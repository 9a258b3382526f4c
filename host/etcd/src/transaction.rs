//! Changes that are made together, if some conditions hold.

use serde::Serialize;
use serde_json::{Value, json};

use crate::wire::{Keys, encode};
use crate::{Lease, Revision};

/// etcd's default limit on a transaction's conditions, and on its steps.
pub const MAX_OPERATIONS: usize = 128;

#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Transaction {
    conditions: Vec<(Keys, Value)>,
    steps: Vec<(&'static str, Keys, Value)>,
}

impl Transaction {
    /// With a revision of 0, if it is missing.
    pub fn if_unchanged(self, key: &str, revision: Revision) -> Self {
        let fields = json!({"target": "MOD", "mod_revision": revision.to_string()});
        self.only_if(Keys::One(key.into()), fields)
    }

    pub fn if_missing(self, key: &str) -> Self {
        self.if_unchanged(key, 0)
    }

    pub fn if_none_under(self, prefix: &str) -> Self {
        self.only_if(Keys::Under(prefix.into()), json!({"target": "MOD", "mod_revision": "0"}))
    }

    pub fn if_leased(self, key: &str, lease: Lease) -> Self {
        self.only_if(
            Keys::One(key.into()),
            json!({"target": "LEASE", "lease": lease.0.to_string()}),
        )
    }

    pub fn put(self, key: &str, value: &impl Serialize) -> Self {
        self.put_leased(key, value, Lease::default())
    }

    pub fn put_leased(self, key: &str, value: &impl Serialize, lease: Lease) -> Self {
        let value = serde_json::to_vec(value).expect("a value is plain data");
        let fields = json!({"value": encode(&value), "lease": lease.0.to_string()});
        self.then("request_put", Keys::One(key.into()), fields)
    }

    pub fn delete(self, key: &str) -> Self {
        self.then("request_delete_range", Keys::One(key.into()), json!({}))
    }

    pub fn delete_under(self, prefix: &str) -> Self {
        self.then("request_delete_range", Keys::Under(prefix.into()), json!({}))
    }

    pub(crate) fn read(self, keys: Keys) -> Self {
        self.then("request_range", keys, json!({}))
    }

    fn only_if(mut self, keys: Keys, mut fields: Value) -> Self {
        fields["result"] = "EQUAL".into();
        self.conditions.push((keys, fields));
        self
    }

    fn then(mut self, verb: &'static str, keys: Keys, fields: Value) -> Self {
        self.steps.push((verb, keys, fields));
        self
    }

    pub(crate) fn into_request(self, root: &str) -> Value {
        let conditions = self.conditions.into_iter().map(|(keys, it)| keys.in_request(root, it));
        let steps =
            self.steps.into_iter().map(|(verb, keys, it)| json!({verb: keys.in_request(root, it)}));
        json!({"compare": conditions.collect::<Value>(), "success": steps.collect::<Value>()})
    }
}
