//! Building the workspace's programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::Run;

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// Cargo, as if typed at the top of the workspace.
pub fn command() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` describes xtask in these. Build scripts that watch them would run again, and
    // rebuild their crates, each time a build by hand followed one of ours.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(workspace());
    cargo
}

/// The programs of one release build.
pub struct Programs(Vec<(String, PathBuf)>);

impl Programs {
    /// Builds what cargo's `selection` arguments name.
    pub fn build(selection: &[&str]) -> Result<Self> {
        let format = "--message-format=json-render-diagnostics";
        let messages = command().args(["build", "--release", format]).args(selection).read()?;
        let programs = messages.lines().filter_map(|line| {
            let message: Value = serde_json::from_str(line).ok()?;
            let name = message["target"]["name"].as_str()?;
            Some((name.to_owned(), message["executable"].as_str()?.into()))
        });
        Ok(Self(programs.collect()))
    }

    pub fn path(&self, name: &str) -> Result<PathBuf> {
        let program = self.0.iter().find(|(built, _)| built == name);
        Ok(program.with_context(|| format!("cargo built no program named {name}"))?.1.clone())
    }
}

pub fn build_warmfork() -> Result<PathBuf> {
    Programs::build(&["--package", "warmfork"])?.path("warmfork")
}

/// The release `warmfork` as it was last built, if it ever was.
pub fn last_built_warmfork() -> Option<PathBuf> {
    Some(target_dir().join("release/warmfork")).filter(|file| file.is_file())
}
