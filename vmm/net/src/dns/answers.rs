use std::collections::VecDeque;
use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

use crate::policy::Domain;

const MAX_ANSWERS: usize = 1024;

/// Which name DNS answered with which address: the latest 1,024 pairs. They do not expire, since
/// programs keep an address for longer than they are told to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "List", into = "List")]
pub struct Answers(VecDeque<(Domain, Ipv4Addr)>);

/// Oldest first.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct List(VecDeque<(Domain, Ipv4Addr)>);

impl Answers {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn record(&mut self, name: &Domain, address: Ipv4Addr) {
        self.0.retain(|(known, at)| *at != address || known != name);
        if self.0.len() >= MAX_ANSWERS {
            self.0.pop_front();
        }
        self.0.push_back((name.clone(), address));
    }

    pub(crate) fn merge(&mut self, other: Self) {
        if self.is_empty() {
            *self = other;
        } else {
            other.0.iter().for_each(|(name, address)| self.record(name, *address));
        }
    }

    pub(crate) fn names_of(&self, address: Ipv4Addr) -> Vec<Domain> {
        self.0.iter().filter(|(_, at)| *at == address).map(|(name, _)| name.clone()).collect()
    }
}

impl From<List> for Answers {
    fn from(List(mut list): List) -> Self {
        Self(list.split_off(list.len().saturating_sub(MAX_ANSWERS)))
    }
}

impl From<Answers> for List {
    fn from(answers: Answers) -> Self {
        Self(answers.0)
    }
}
