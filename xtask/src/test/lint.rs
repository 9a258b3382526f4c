//! Formatters, linters and the type checkers.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Steps, tools};
use crate::cargo;
use crate::process::Run;

pub fn run(steps: &mut Steps) {
    steps.run("rustfmt", || {
        tools::ensure_rust_component("fmt", "rustfmt")?;
        cargo::command().args(["fmt", "--all", "--check"]).succeed()
    });
    steps.run("ruff check", || python_linter("ruff")?.args(["check", "."]).succeed());
    steps.run("ruff format", || python_linter("ruff")?.args(["format", "--check", "."]).succeed());
    steps.run("mypy", || {
        let mut sources = python_files(&cargo::workspace().join("guest-agent"))?;
        ensure!(!sources.is_empty(), "guest-agent/ holds no Python to check");
        for folder in ["benches", "examples", "host"] {
            sources.extend(python_files(&cargo::workspace().join(folder))?);
        }
        python_linter("mypy")?.args(sources).succeed()
    });
    steps.run("mypy, on the SDK and its tests", || {
        let mut mypy = python_linter("mypy")?;
        mypy.args(["--strict", "sdk/python/src", "tests/sdk", "--python-executable"]);
        mypy.arg(tools::sdk_python()?).succeed()
    });
    steps.run("tsc", tools::build_typescript);
    steps.run("clippy", || {
        tools::ensure_rust_component("clippy", "clippy")?;
        let clippy = |targets: &[&str]| {
            cargo::command()
                .args(["clippy", "--workspace"])
                .args(targets)
                .args(["--", "-D", "warnings"])
                .succeed()
        };
        clippy(&["--all-targets"])?;
        // `--all-targets` leaves out a test target that is declared `test = false`.
        clippy(&["--test", "*"])
    });
}

fn python_linter(name: &str) -> Result<Command> {
    let mut linter = Command::new(tools::python_linters()?.join(name));
    linter.current_dir(cargo::workspace());
    Ok(linter)
}

fn python_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(python_files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "py") {
            files.push(path);
        }
    }
    Ok(files)
}
