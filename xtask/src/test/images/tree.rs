//! The files of one image, and making them its layer without being root.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::debian::Packages;
use crate::machine;
use crate::process::Run;

/// Paths are relative to the image's root.
pub struct Tree {
    work: TempDir,
    /// Empty folders, each with its mode and its owner. All else is root's.
    own_folders: Vec<(&'static str, u32, u32)>,
    /// Options of `umoci config`.
    config: Vec<String>,
}

impl Tree {
    pub fn new_in(folder: &Path) -> Result<Self> {
        Ok(Self {
            work: tempfile::tempdir_in(folder)?,
            own_folders: Vec::new(),
            config: Vec::new(),
        })
    }

    pub fn write(&self, path: &str, mode: u32, content: impl AsRef<[u8]>) -> Result<()> {
        let file = self.place(path)?;
        fs::write(&file, content)?;
        Ok(fs::set_permissions(file, Permissions::from_mode(mode))?)
    }

    pub fn remove_folder(&self, path: &str) -> Result<()> {
        Ok(fs::remove_dir_all(self.root().join(path))?)
    }

    pub fn link(&self, path: &str, target: &str) -> Result<()> {
        Ok(symlink(target, self.place(path)?)?)
    }

    /// An empty folder of the user and the group `id`.
    pub fn own_folder(&mut self, path: &'static str, mode: u32, id: u32) -> Result<()> {
        self.own_folders.push((path, mode, id));
        Ok(fs::create_dir_all(self.root().join(path))?)
    }

    /// Copies a file or a folder, with what each link names in place of the link.
    pub fn take(&self, packages: &Packages, path: impl AsRef<Path>) -> Result<()> {
        let mut copy = Command::new("cp");
        copy.current_dir(packages.root()).args(["-RL", "--parents"]);
        copy.arg(path.as_ref()).arg(self.root()).succeed()
    }

    pub fn take_program(&self, packages: &Packages, path: &str) -> Result<()> {
        let mut libraries = packages.libraries_of(path)?;
        libraries.retain(|library| !self.root().join(library).exists());
        libraries.iter().try_for_each(|library| self.take(packages, library))?;
        self.take(packages, path)
    }

    /// Adds to the image's `env`, `entrypoint` or `cmd`.
    pub fn configure(&mut self, field: &str, value: &str) {
        self.config.push(format!("--config.{field}={value}"));
    }

    pub fn add_to(&self, layout: &Path, tag: &str) -> Result<()> {
        let layer = self.work.path().join("layer.tar");
        let append = |mode: &str, id: u32| {
            let mut tar = Command::new("tar");
            tar.arg("-rf").arg(&layer).arg("-C").arg(self.root());
            tar.args(["--sort=name", "--numeric-owner", "--anchored", "--mode", mode]);
            tar.args([format!("--owner={id}"), format!("--group={id}")]);
            tar
        };
        let apart = self.own_folders.iter().map(|(path, ..)| format!("--exclude=./{path}"));
        // The mode undoes this user's umask.
        append("go=rX", 0).args(apart).arg(".").succeed()?;
        for &(path, mode, id) in &self.own_folders {
            append(&format!("{mode:o}"), id).arg(format!("./{path}")).succeed()?;
        }

        let image = format!("{}:{tag}", layout.display());
        let umoci = |verb: &[&str]| {
            let mut umoci = machine::program("umoci")?;
            umoci.args(verb).args(["--image", &image]);
            anyhow::Ok(umoci)
        };
        umoci(&["new"])?.succeed()?;
        umoci(&["raw", "add-layer"])?.arg(&layer).succeed()?;
        umoci(&["config", "--no-history"])?.args(&self.config).succeed()
    }

    fn root(&self) -> PathBuf {
        self.work.path().join("root")
    }

    /// Where `path` is on this machine, once its folder exists.
    fn place(&self, path: &str) -> Result<PathBuf> {
        let file = self.root().join(path);
        fs::create_dir_all(file.parent().unwrap_or(&file))?;
        Ok(file)
    }
}
