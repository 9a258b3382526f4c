//! Image names, read by Docker's rules.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::{Error, digest_hex};

pub(crate) const DOCKER_HUB: &str = "docker.io";

/// `[REGISTRY/]REPOSITORY[:TAG][@DIGEST]`, with what was left out filled in.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Reference {
    registry: String,
    repository: String,
    tag: Option<String>,
    digest: Option<String>,
}

impl Reference {
    /// A host, and its port if one was given.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// Absent only if there is a digest.
    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub fn digest(&self) -> Option<&str> {
        self.digest.as_deref()
    }
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse(text).map_err(|why| {
            // `user:password@host/name` is a common mistake, and must not reach a log.
            let reference = match text.rsplit_once('@') {
                Some((_, host)) if !host.starts_with("sha") => format!("...@{host}"),
                _ => text.into(),
            };
            Error::BadReference { reference, why }
        })
    }
}

fn parse(text: &str) -> Result<Reference, &'static str> {
    if text.contains("://") {
        return Err("leave out the scheme, as in ghcr.io/owner/name:tag");
    }
    let (name, digest) = text.split_once('@').map_or((text, None), |(name, it)| (name, Some(it)));
    if digest.is_some_and(|digest| digest_hex(digest).is_err()) {
        return Err("after '@' come `sha256:` and 64 lower-case hexadecimal digits");
    }
    let (name, tag) = match name.rsplit_once(':') {
        Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
        _ => (name, digest.is_none().then_some("latest")),
    };
    if tag.is_some_and(|tag| !is_tag(tag)) {
        return Err("a tag is 1 to 128 letters, digits, '_', '.' or '-', and starts with neither \
                    '.' nor '-'");
    }
    let names_host = |first: &str| {
        first == "localhost" || first.contains(|c: char| ".:".contains(c) || c.is_uppercase())
    };
    let (registry, path) =
        name.split_once('/').filter(|(first, _)| names_host(first)).unwrap_or((DOCKER_HUB, name));
    if !is_host_and_port(registry) {
        return Err("a registry is a host name or an address, and may have a port");
    }
    if path.len() > 255 || !path.split('/').all(is_path_part) {
        return Err("a name is lower-case letters and digits, joined by '/', '.', '_' or '-', as \
                    in python:3.12-slim");
    }
    let registry = canonical_registry(registry);
    let is_official = registry == DOCKER_HUB && !path.contains('/');
    let repository = if is_official { format!("library/{path}") } else { path.into() };
    Ok(Reference { registry, repository, tag: tag.map(Into::into), digest: digest.map(Into::into) })
}

/// One spelling for each registry. Docker's files also hold addresses, with a scheme and a path.
pub(crate) fn canonical_registry(name: &str) -> String {
    let name = name.split_once("://").map_or(name, |(_, rest)| rest);
    let host = name.split('/').next().unwrap_or(name).to_ascii_lowercase();
    let is_hub = matches!(host.as_str(), "index.docker.io" | "registry-1.docker.io");
    if is_hub { DOCKER_HUB.into() } else { host }
}

pub(crate) fn is_host_and_port(text: &str) -> bool {
    let host = match text.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => host,
        _ => text,
    };
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.split('.').all(is_label),
    }
}

fn is_tag(tag: &str) -> bool {
    (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn is_path_part(part: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let joins = |gap: &str| matches!(gap, "." | "_" | "__") || gap.chars().all(|c| c == '-');
    part.starts_with(is_plain) && part.ends_with(is_plain) && part.split(is_plain).all(joins)
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_completed_as_docker_does() {
        let digest = crate::digest_of(b"");
        for (given, full) in [
            ("python", "docker.io/library/python:latest"),
            ("index.docker.io/python:3.12-slim", "docker.io/library/python:3.12-slim"),
            ("owner/a__b--c.d", "docker.io/owner/a__b--c.d:latest"),
            ("localhost/a", "localhost/a:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("host:5000/a/b", "host:5000/a/b:latest"),
            ("[::1]:5000/a:V1", "[::1]:5000/a:V1"),
            ("GHCR.io/a@DIGEST", "ghcr.io/a@DIGEST"),
            ("a:1@DIGEST", "docker.io/library/a:1@DIGEST"),
        ] {
            let parsed: Reference = given.replace("DIGEST", &digest).parse().unwrap();
            assert_eq!(parsed.to_string(), full.replace("DIGEST", &digest));
        }
    }

    #[test]
    fn malformed_names_are_refused_without_their_password() {
        let names = "|Python|a:|a:-b|a//b|a/../b|a..b|a b|a?b|h:x/a|a@sha256:../x|https://h.io/a";
        for name in names.split('|').chain(["me:hunter2@h.io/a"]) {
            let message = name.parse::<Reference>().expect_err(name).to_string();
            assert!(!message.contains("hunter2"), "{message}");
        }
    }
}
