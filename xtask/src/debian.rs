//! The files and sources of Debian 12's packages, without installing them: no script of theirs
//! runs, and no service starts.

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
pub struct Packages(Apt);

impl Packages {
    /// Takes exactly `names`, without their dependencies.
    pub fn fetch(names: &[&str]) -> Result<Self> {
        let apt = Apt::update("deb")?;
        apt.get("download", names)?;
        let packages = Self(apt);
        for deb in fs::read_dir(packages.0.downloads())? {
            Command::new("dpkg-deb").arg("-x").arg(deb?.path()).arg(packages.root()).succeed()?;
        }
        Ok(packages)
    }

    pub fn root(&self) -> PathBuf {
        self.0.work.path().join("root")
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

/// A package's source, with Debian's patches, in a temporary folder.
pub struct Source(Apt);

impl Source {
    pub fn fetch(name: &str) -> Result<Self> {
        let apt = Apt::update("deb-src")?;
        apt.get("source", &["--download-only", "--only-source", name])?;
        let mut files = fs::read_dir(apt.downloads())?.flatten().map(|file| file.path());
        let description = files.find(|file| file.extension().is_some_and(|it| it == "dsc"));
        let description = description.with_context(|| format!("apt gave no source of {name}"))?;
        let source = Self(apt);
        // apt has checked these files against the archive's signed index.
        let mut unpack = Command::new("dpkg-source");
        unpack
            .args(["--no-check", "--no-copy", "-x"])
            .arg(description)
            .arg(source.root())
            .quietly()?;
        Ok(source)
    }

    pub fn root(&self) -> PathBuf {
        self.0.work.path().join("source")
    }
}

/// An apt of our own. This host's sources may be another release's, or offer another Node.
struct Apt {
    work: TempDir,
}

impl Apt {
    /// `kind` is `deb` or `deb-src`.
    fn update(kind: &str) -> Result<Self> {
        fs::create_dir_all(cargo::target_dir())?;
        let apt = Self { work: tempfile::tempdir_in(cargo::target_dir())? };
        let work = apt.work.path();
        for folder in ["downloads", "keys", "lists/partial", "none"] {
            fs::create_dir_all(work.join(folder))?;
        }
        let mirror = env::var("WARMFORK_DEBIAN_MIRROR").ok().filter(|url| !url.is_empty());
        let mirror = mirror.as_deref().unwrap_or("http://deb.debian.org/debian");
        fs::write(work.join("sources.list"), format!("{kind} {mirror} bookworm main\n"))?;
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
        apt.get("update", &[])?;
        Ok(apt)
    }

    fn get(&self, verb: &str, arguments: &[&str]) -> Result<()> {
        let mut apt_get = Command::new("apt-get");
        apt_get.env("APT_CONFIG", self.work.path().join("settings")).current_dir(self.downloads());
        apt_get.args(["-qq", verb]).args(arguments).stdout(io::stderr()).succeed()
    }

    fn downloads(&self) -> PathBuf {
        self.work.path().join("downloads")
    }
}
