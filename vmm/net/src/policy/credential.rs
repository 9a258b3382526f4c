use std::fmt;

use hyper::HeaderMap;
use hyper::header::{self, HeaderName, HeaderValue};

use super::rule::{Rule, Target};
use crate::{Error, Result};

/// These say where a request goes and where it ends.
const RESERVED: [HeaderName; 5] = [
    header::CONNECTION,
    header::CONTENT_LENGTH,
    header::HOST,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
];

/// Headers that the host puts in each HTTP request to one domain, so that they never enter the
/// sandbox. The domain is thereby allowed.
#[derive(Clone)]
pub struct Credential {
    pub(super) rule: Rule,
    pub(super) allow_plain_http: bool,
    headers: HeaderMap,
}

impl Credential {
    /// `domain` is exact, and may end in `:port`. Without `allow_plain_http`, a request that is not
    /// encrypted goes out as the sandbox wrote it.
    pub fn new(
        domain: &str,
        headers: Vec<(String, String)>,
        allow_plain_http: bool,
    ) -> Result<Self> {
        // A URL's password is not quoted.
        let shown = domain.rsplit('@').next().unwrap_or_default();
        let invalid = |reason: String| Error::invalid("credential for", shown, reason);
        let rule = Rule::parse(domain).map_err(invalid)?;
        if !matches!(rule.target, Target::Exact(_)) {
            return Err(invalid("it needs one exact domain, not an address or a wildcard".into()));
        }
        if headers.is_empty() {
            return Err(invalid("it has no headers".into()));
        }
        let mut map = HeaderMap::new();
        for (name, value) in headers {
            // Not quoted: a mistaken name is often the whole header, with its secret.
            let name = HeaderName::try_from(name)
                .map_err(|_| invalid("a header's name has an illegal character".into()))?;
            if RESERVED.contains(&name) {
                return Err(invalid(format!("the header {name} cannot be set")));
            }
            let mut value = HeaderValue::try_from(value)
                .map_err(|_| invalid(format!("the value of {name} has a control character")))?;
            value.set_sensitive(true);
            map.try_append(name, value).map_err(|_| invalid("it has too many headers".into()))?;
        }
        Ok(Self { rule, allow_plain_http, headers: map })
    }

    /// Replaces whatever the request has under the same names.
    pub(crate) fn apply(&self, request: &mut HeaderMap) {
        request.extend(self.headers.clone());
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Credential")
            .field("domain", &self.rule.to_string())
            .field("headers", &self.headers.keys().collect::<Vec<_>>())
            .field("allow_plain_http", &self.allow_plain_http)
            .finish()
    }
}
