//! The files of Debian 12's packages, without installing them: no script of theirs runs, and no
//! service starts.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::cargo;
use crate::process::Run;

const KEYS: &str = "rootfs/src/debian/archive-keys.gpg";
const LOADER: &str = "lib/x86_64-linux-gnu/ld-linux-x86-64.so.2";
const LIBRARY_FOLDERS: [&str; 2] = ["lib/x86_64-linux-gnu", "usr/lib/x86_64-linux-gnu"];

/// Packages, unpacked into one temporary folder. Paths are relative to it.
pub struct Packages(TempDir);

impl Packages {
    /// Takes exactly `names`, without their dependencies.
    pub fn fetch(names: &[&str]) -> Result<Self> {
        fs::create_dir_all(cargo::target_dir())?;
        let packages = Self(tempfile::tempdir_in(cargo::target_dir())?);
        let work = packages.0.path();
        for folder in ["debs", "keys", "lists/partial", "none"] {
            fs::create_dir_all(work.join(folder))?;
        }
        // This host's own sources may be another release's, or offer another Node.
        let mirror = env::var("WARMFORK_DEBIAN_MIRROR").ok().filter(|url| !url.is_empty());
        let mirror = mirror.as_deref().unwrap_or("http://deb.debian.org/debian");
        fs::write(work.join("sources.list"), format!("deb {mirror} bookworm main\n"))?;
        fs::copy(cargo::workspace().join(KEYS), work.join("keys/debian.gpg"))?;
        let settings = format!(
            r#"Dir {{ Etc "{work}"; State "{work}"; Cache "{work}"; }};
            Dir::Etc {{ Parts "none"; SourceParts "none"; PreferencesParts "none"; TrustedParts "keys"; }};
            Dir::State::status "/dev/null";
            APT {{ Sandbox::User "root"; Update::Error-Mode "any"; }};
            Acquire {{ Languages "none"; Retries "2"; }};
            "#,
            work = work.display()
        );
        fs::write(work.join("settings"), settings)?;
        let apt_get = |verb: &str, names: &[&str]| {
            let mut apt_get = Command::new("apt-get");
            apt_get.env("APT_CONFIG", work.join("settings")).current_dir(work.join("debs"));
            apt_get.args(["-qq", verb]).args(names).stdout(io::stderr()).succeed()
        };
        apt_get("update", &[])?;
        apt_get("download", names)?;
        for deb in fs::read_dir(work.join("debs"))? {
            Command::new("dpkg-deb").arg("-x").arg(deb?.path()).arg(packages.root()).succeed()?;
        }
        Ok(packages)
    }

    pub fn root(&self) -> PathBuf {
        self.0.path().join("root")
    }

    /// The libraries that `program` loads, which must all be among these packages.
    pub fn libraries_of(&self, program: &str) -> Result<Vec<PathBuf>> {
        let root = self.root();
        let search_path = env::join_paths(LIBRARY_FOLDERS.map(|folder| root.join(folder)))?;
        let mut loader = Command::new(root.join(LOADER));
        loader.args(["--inhibit-cache", "--library-path"]).arg(search_path);
        let listing = loader.arg("--list").arg(root.join(program)).read()?;
        let files = listing.lines().filter_map(|line| line.split_once(" => ")?.1.rsplit_once(" ("));
        let relative = |(file, _): (&str, _)| {
            let path = Path::new(file).strip_prefix(&root);
            path.map(Path::to_owned).with_context(|| format!("no listed package has {file}"))
        };
        files.map(relative).collect()
    }
}
