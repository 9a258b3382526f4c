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

/// Cargo's `subcommand` on all that has tests. Builds that select the same packages get the same
/// features, so that nothing is compiled twice.
pub fn on_tested_packages(subcommand: &str) -> Command {
    let mut cargo = command();
    cargo.args([subcommand, "--workspace", "--exclude", "warmfork-monty-worker"]);
    cargo
}

/// The programs of one build.
pub struct Programs(Vec<(String, PathBuf)>);

impl Programs {
    /// Builds, for release, what cargo's `selection` arguments name.
    pub fn build(selection: &[&str]) -> Result<Self> {
        Self::built_by(command().args(["build", "--release"]).args(selection))
    }

    pub fn built_by(cargo: &mut Command) -> Result<Self> {
        let messages = cargo.arg("--message-format=json-render-diagnostics").read()?;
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
