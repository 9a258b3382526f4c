//! Linters, servers, forkd's published clients and our SDKs' needs, all under `target/`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;

use crate::debian::Packages;
use crate::process::Run;
use crate::{cargo, machine, say};

const PYTHON_LINTERS: [&str; 2] = ["ruff==0.17.8", "mypy==2.5.0"];
/// forkd-mcp sets no upper bound on `mcp`, and cannot be imported with version 2. The last
/// three are for [`AGENT_UTILITIES`].
const PYTHON_CLIENTS: [&str; 6] =
    ["forkd==0.5.3", "forkd-mcp==0.2.0", "mcp<2", "packaging", "platformdirs", "requests"];
/// The last release on PyPI that has `FirecrackerSandbox`.
const AGENT_UTILITIES: [&str; 1] = ["agent-utilities==1.26.4"];
const NODE_CLIENTS: [&str; 1] = ["@deeplethe/forkd@0.5.3"];
/// For `sdk/python` and `tests/sdk`, and the official client of our MCP server.
const SDK_PYTHON: [&str; 5] =
    ["httpx==0.28.1", "mcp==2.3.0", "pg8000==1.31.6", "pytest==9.2.0", "schemathesis==4.32.5"];
const WHEEL_TOOLS: [&str; 2] = ["flit_core==3.12.0", "wheel==0.45.1"];
/// The types are those of the oldest Node that the SDK supports.
const SDK_TYPESCRIPT: [&str; 2] = ["typescript@7.0.2", "@types/node@18"];

/// Gives the folder that holds `ruff` and `mypy`.
pub fn python_linters() -> Result<PathBuf> {
    let venv = cargo::target_dir().join("linters");
    install_once(&venv, &PYTHON_LINTERS, pip_install)?;
    Ok(venv.join("bin"))
}

/// Gives a `python` that has those.
pub fn wheel_tools() -> Result<PathBuf> {
    let venv = cargo::target_dir().join("wheel-tools");
    install_once(&venv, &WHEEL_TOOLS, pip_install)?;
    Ok(venv.join("bin/python"))
}

/// The folder of `venv/`, `sdk/` and `node_modules/`.
pub fn clients_dir() -> PathBuf {
    cargo::target_dir().join("clients")
}

pub fn install_python_clients() -> Result<()> {
    install_once(&clients_dir().join("venv"), &PYTHON_CLIENTS, pip_install)?;
    // Without its dependencies, which are large.
    install_once(&clients_dir().join("agent-utilities"), &AGENT_UTILITIES, |folder, packages| {
        let options = [
            "install",
            "--quiet",
            "--disable-pip-version-check",
            "--no-deps",
            "--no-compile",
            "--target",
        ];
        Command::new(clients_dir().join("venv/bin/python"))
            .args(["-m", "pip"])
            .args(options)
            .arg(folder)
            .args(packages)
            .succeed()
    })
}

pub fn install_node_client() -> Result<()> {
    npm_install(&clients_dir(), &NODE_CLIENTS)
}

/// Gives that venv's `python`. It is apart from forkd's clients, which need an older `mcp`.
pub fn sdk_python() -> Result<PathBuf> {
    let venv = clients_dir().join("sdk");
    install_once(&venv, &SDK_PYTHON, pip_install)?;
    Ok(venv.join("bin/python"))
}

/// Compiles the TypeScript SDK and then its tests, each into a `dist/`. That also checks types.
pub fn build_typescript() -> Result<()> {
    let prefix = cargo::target_dir().join("typescript");
    npm_install(&prefix, &SDK_TYPESCRIPT)?;
    let modules = prefix.join("node_modules");
    for project in ["sdk/typescript", "tests/sdk/typescript"] {
        let mut tsc = Command::new(modules.join(".bin/tsc"));
        tsc.arg("--project").arg(cargo::workspace().join(project));
        tsc.arg("--typeRoots").arg(modules.join("@types")).succeed()?;
    }
    Ok(())
}

pub fn registry() -> Result<PathBuf> {
    server("docker-registry", "docker-registry", "registry")
}

pub fn etcd() -> Result<PathBuf> {
    server("etcd", "etcd-server", "etcd")
}

/// This machine's `name`, or else that of Debian's `package`. That one is only unpacked, since
/// installing it would start a service.
fn server(name: &str, package: &str, folder: &str) -> Result<PathBuf> {
    if let Some(installed) = machine::find_program(name) {
        return Ok(installed);
    }
    let folder = cargo::target_dir().join(folder);
    install_once(&folder, &[package], |folder, names| {
        let packages = Packages::fetch(names)?;
        Ok(fs::rename(packages.root().join("usr/bin"), folder)?)
    })?;
    Ok(folder.join(name))
}

/// This machine's `minio`, or else conda-forge's, since Debian has no S3 server.
pub fn minio() -> Result<Option<PathBuf>> {
    let (installed, installer) =
        (machine::find_program("minio"), machine::find_program("micromamba"));
    let Some(installer) = installer.filter(|_| installed.is_none()) else { return Ok(installed) };
    let folder = cargo::target_dir().join("minio");
    install_once(&folder, &["minio-server"], |folder, packages| {
        let mut create = Command::new(installer);
        create
            .args(["create", "--yes", "--channel", "conda-forge", "--prefix"])
            .arg(folder)
            .args(packages)
            .quietly()
    })?;
    Ok(Some(folder.join("bin/minio")))
}

/// Adds `rustfmt` or `clippy` to a toolchain that was installed without it.
pub fn ensure_rust_component(subcommand: &str, component: &str) -> Result<()> {
    if works(cargo::command().args([subcommand, "--version"])) {
        return Ok(());
    }
    Command::new("rustup").args(["component", "add", component]).succeed()
}

fn install_once(
    folder: &Path,
    packages: &[&str],
    install: impl FnOnce(&Path, &[&str]) -> Result<()>,
) -> Result<()> {
    // A venv's scripts hold its path, so one that has moved is installed again.
    let wanted = format!("{} in {}", packages.join(" "), folder.display());
    let receipt = folder.join(".installed");
    if fs::read_to_string(&receipt).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    say!("installing {wanted}");
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    install(folder, packages)?;
    Ok(fs::write(receipt, wanted)?)
}

fn pip_install(venv: &Path, packages: &[&str]) -> Result<()> {
    if !works(Command::new("python3").args(["-c", "import ensurepip, venv"])) {
        machine::install(&["python3-venv"])?;
    }
    Command::new("python3").args(["-m", "venv"]).arg(venv).succeed()?;
    let options = ["install", "--quiet", "--disable-pip-version-check"];
    Command::new(venv.join("bin/pip")).args(options).args(packages).succeed()
}

fn npm_install(prefix: &Path, packages: &[&str]) -> Result<()> {
    machine::ensure_programs(&[("node", "nodejs"), ("npm", "npm")])?;
    install_once(&prefix.join("node_modules"), packages, |_, packages| {
        let options = ["install", "--no-save", "--no-audit", "--no-fund", "--ignore-scripts"];
        Command::new("npm").args(options).arg("--prefix").arg(prefix).args(packages).succeed()
    })
}

fn works(command: &mut Command) -> bool {
    command.stdout(Stdio::null()).stderr(Stdio::null()).succeed().is_ok()
}
