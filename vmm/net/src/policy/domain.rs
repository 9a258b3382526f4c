use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A host name in lower case, with no dot at its end.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Domain(Arc<str>);

impl Domain {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_legal = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let last = name.rsplit('.').next().unwrap_or_default();
        if !name.is_ascii() {
            Err("write an international domain in its xn-- form")
        } else if !name.chars().all(is_legal) {
            Err("a domain has only letters, digits, hyphens, underscores and dots")
        } else if name.len() > 253 || name.split('.').any(|label| label.len() > 63) {
            Err("a domain has at most 253 characters, and 63 between dots")
        } else if name.split('.').any(str::is_empty) {
            Err("the domain, or a part of it, is empty")
        } else if last.bytes().all(|byte| byte.is_ascii_digit()) || last.starts_with("0x") {
            // A resolver would read it as an address.
            Err("it is neither an IPv4 address nor a domain")
        } else {
            Ok(Self(name.into()))
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_under(&self, parent: &Self) -> bool {
        self.0.strip_suffix(parent.as_str()).is_some_and(|rest| rest.ends_with('.'))
    }
}

impl fmt::Display for Domain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl TryFrom<String> for Domain {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text)
    }
}

impl From<Domain> for String {
    fn from(domain: Domain) -> Self {
        domain.as_str().into()
    }
}
