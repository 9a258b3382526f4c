//! Debian's package index, through an apt that reads none of the host's sources, keys or state.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{ARCHITECTURE, ARCHIVE_KEYS, Mirrors, PackageName};
use crate::Progress;
use crate::error::{During, Error};
use crate::tool::{APT_CACHE, APT_GET, Tool};

/// The sandbox user is off because `_apt` cannot enter a private cache folder.
const APT_CONF: &str = r#"
Dir::Etc::Main "/dev/null";
Dir::Etc::Parts "/dev/null";
APT::Cmd::Pattern-Only "true";
APT::Sandbox::User "root";
APT::Update::Error-Mode "any";
Acquire::Languages "none";
Acquire::Retries "2";
"#;

/// A package index whose signatures have been verified.
pub(crate) struct Index {
    root: PathBuf,
}

impl Index {
    /// Fetches the index into a folder of its own in `work`.
    pub(crate) fn fetch(mirrors: &Mirrors, work: &Path, progress: Progress) -> Result<Self, Error> {
        progress("Fetching and verifying Debian's package index");
        let index = Self { root: work.join("apt") };
        for dir in [
            "downloads",
            "etc/apt/preferences.d",
            "etc/apt/sources.list.d",
            "etc/apt/trusted.gpg.d",
            "var/cache/apt/archives/partial",
            "var/lib/apt/lists/partial",
            "var/lib/dpkg",
        ] {
            fs::create_dir_all(index.root.join(dir)).during("write in", &index.root)?;
        }
        let settings = format!(
            "APT::Architecture \"{ARCHITECTURE}\";\nAPT::Architectures {{ \"{ARCHITECTURE}\"; }};{APT_CONF}"
        );
        for (file, content) in [
            ("apt.conf", settings.as_bytes()),
            ("etc/apt/sources.list", mirrors.sources_list(None).as_bytes()),
            ("etc/apt/trusted.gpg.d/debian.gpg", ARCHIVE_KEYS),
            ("var/lib/dpkg/status", b""),
        ] {
            fs::write(index.root.join(file), content).during("write in", &index.root)?;
        }
        APT_GET.run(index.command(APT_GET)?.arg("update")).map_err(as_archive_error)?;
        Ok(index)
    }

    /// The names that the newest version of `package` depends on. Fails if there is no package of
    /// exactly that name.
    pub(crate) fn dependencies(&self, package: &PackageName) -> Result<Vec<PackageName>, Error> {
        let mut show = self.command(APT_CACHE)?;
        show.args(["show", "--no-all-versions", package.as_str()]);
        let output = show.output().during("run apt-cache in", &self.root)?;
        let record = String::from_utf8_lossy(&output.stdout);
        let field = |name: &str| record.lines().find_map(|line| line.strip_prefix(name));
        if field("Package: ") != Some(package.as_str()) {
            return Err(Error::UnknownPackage(package.as_str().to_owned()));
        }
        let relations = field("Depends: ").unwrap_or_default().split(',');
        let names = relations.filter_map(|relation| relation.split_whitespace().next());
        Ok(names.filter_map(|name| PackageName::parse(name).ok()).collect())
    }

    /// Fails unless each of `packages` exists, and all can be installed together.
    pub(crate) fn check_installable(&self, packages: &BTreeSet<PackageName>) -> Result<(), Error> {
        if packages.is_empty() {
            return Ok(());
        }
        for package in packages {
            self.dependencies(package)?;
        }
        let mut trial = self.command(APT_GET)?;
        trial.args(["install", "--simulate", "--quiet", "--no-install-recommends"]);
        trial.args(packages.iter().map(PackageName::as_str));
        let output = trial.output().during("run apt-get in", &self.root)?;
        let report = String::from_utf8_lossy(&output.stdout);
        match report.split_once("unmet dependencies:\n") {
            Some((_, unmet)) => Err(Error::Uninstallable(unmet.trim_end().to_owned())),
            None => Ok(()),
        }
    }

    /// Downloads one `.deb`, which apt checks against the signed index.
    pub(crate) fn download(&self, package: &PackageName) -> Result<PathBuf, Error> {
        let dir = self.root.join("downloads").join(package.as_str());
        fs::create_dir(&dir).during("create", &dir)?;
        let mut download = self.command(APT_GET)?;
        download.args(["download", package.as_str()]).current_dir(&dir);
        APT_GET.run(&mut download).map_err(as_archive_error)?;
        match fs::read_dir(&dir).during("list", &dir)?.next() {
            Some(file) => Ok(file.during("list", &dir)?.path()),
            None => Err(Error::UnknownPackage(package.as_str().to_owned())),
        }
    }

    fn command(&self, tool: Tool) -> Result<Command, Error> {
        let mut command = tool.command()?;
        command.env("APT_CONFIG", self.root.join("apt.conf"));
        // Paths go in arguments, because apt.conf has no way to quote them.
        for (option, path) in [("Dir=", ""), ("Dir::State::status=", "var/lib/dpkg/status")] {
            let mut setting = OsString::from(option);
            setting.push(self.root.join(path));
            command.arg("-o").arg(setting);
        }
        Ok(command)
    }
}

fn as_archive_error(error: Error) -> Error {
    match error {
        Error::ToolFailed { output, .. } => Error::Archive(output),
        other => other,
    }
}
