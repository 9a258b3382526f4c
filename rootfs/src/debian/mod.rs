//! Where Debian's packages come from, and whose signatures are trusted.

mod index;

use std::env;
use std::path::Path;

use crate::Error;
pub(crate) use index::Index;

pub(crate) const SUITE: &str = "bookworm";
/// Debian's name for this machine's kind of CPU.
pub(crate) const ARCHITECTURE: &str = match env::consts::ARCH.as_bytes() {
    b"x86_64" => "amd64",
    b"aarch64" => "arm64",
    _ => env::consts::ARCH,
};

/// The public keys that sign bookworm, from Debian's `debian-archive-keyring`. They are carried
/// here because an Ubuntu host has no such keyring, or one that is older than bookworm.
/// `docs/images.md` lists their fingerprints.
pub(crate) const ARCHIVE_KEYS: &[u8] = include_bytes!("archive-keys.gpg");

/// A package name that is safe in a file name, and as an argument of any command.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PackageName(String);

impl PackageName {
    /// Follows Debian Policy, section 5.6.1.
    pub(crate) fn parse(name: &str) -> Result<Self, Error> {
        let alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let valid = (2..=128).contains(&name.len())
            && name.starts_with(alphanumeric)
            && name.chars().all(|c| alphanumeric(c) || "+-.".contains(c));
        if valid { Ok(Self(name.into())) } else { Err(Error::InvalidPackageName(name.into())) }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

#[derive(Debug)]
pub(crate) struct Mirrors {
    main: String,
    security: String,
}

impl Default for Mirrors {
    fn default() -> Self {
        let main = "http://deb.debian.org/debian".to_owned();
        Self { security: format!("{main}-security"), main }
    }
}

impl Mirrors {
    pub(crate) fn from_env() -> Result<Self, Error> {
        let setting = |name| match env::var(name) {
            Ok(url) if !url.is_empty() => parse_mirror(name, &url).map(Some),
            _ => Ok(None),
        };
        let main = setting("WARMFORK_DEBIAN_MIRROR")?.unwrap_or(Self::default().main);
        let security = setting("WARMFORK_DEBIAN_SECURITY_MIRROR")?;
        Ok(Self { security: security.unwrap_or_else(|| format!("{main}-security")), main })
    }

    /// The text of a `sources.list`. Without `signed_by`, apt's trusted keys apply.
    pub(crate) fn sources_list(&self, signed_by: Option<&Path>) -> String {
        let options = signed_by.map(|keys| format!("[signed-by={}] ", keys.display()));
        let options = options.unwrap_or_default();
        [(&self.main, ""), (&self.main, "-updates"), (&self.security, "-security")]
            .map(|(url, pocket)| format!("deb {options}{url} {SUITE}{pocket} main\n"))
            .concat()
    }
}

/// Refuses whatever could add a field or an option, such as `trusted=yes`, to a sources line.
fn parse_mirror(variable: &str, url: &str) -> Result<String, Error> {
    let is_url = url.starts_with("http://") || url.starts_with("https://");
    if is_url && url.chars().all(|c| c.is_ascii_graphic() && !"#\"".contains(c)) {
        return Ok(url.trim_end_matches('/').to_owned());
    }
    Err(Error::BadSetting(format!(
        "{variable} must be one http or https URL, such as http://deb.debian.org/debian"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn package_names_follow_debian_policy() {
        for name in ["g++", "7zip", "libc6-dev", "python3.11"] {
            assert!(PackageName::parse(name).is_ok(), "{name}");
        }
        for name in ["", "a", "-oFoo", "a b", "a,b", "Vim", "../a", "a=1", "$(id)", "a\n", "?true"]
        {
            assert!(PackageName::parse(name).is_err(), "{name}");
        }
    }

    #[test]
    fn a_mirror_is_one_url() {
        assert_eq!(parse_mirror("M", "https://a/debian/").unwrap(), "https://a/debian");
        for url in ["[trusted=yes] http://a", "http://a sid", "http://a\ndeb", "a/debian"] {
            assert!(parse_mirror("M", url).is_err(), "{url}");
        }
    }
}
