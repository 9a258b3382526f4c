//! What this machine has, and installing what it lacks.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};

use crate::process::Run;
use crate::say;

/// Whether the CPU shows `vmx` or `svm`. Some machines have a `/dev/kvm` that opens but cannot
/// run Linux, so neither that file nor a trial guest is asked.
pub fn has_hardware_virtualisation() -> Result<bool> {
    Ok(shows_virtualisation(&fs::read_to_string("/proc/cpuinfo").context("/proc/cpuinfo")?))
}

fn shows_virtualisation(cpuinfo: &str) -> bool {
    let flag_lines = cpuinfo.lines().filter(|line| line.starts_with("flags"));
    flag_lines.flat_map(str::split_whitespace).any(|flag| matches!(flag, "vmx" | "svm"))
}

/// Looks on `PATH`, then in the `sbin` folders, which Debian leaves off a user's `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders.map(|folder| folder.join(name)).find(|file| {
        fs::metadata(file).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    })
}

pub fn program(name: &str) -> Result<Command> {
    Ok(Command::new(find_program(name).with_context(|| format!("{name} is not installed"))?))
}

/// The Firecracker that `warmfork` would run.
pub fn firecracker() -> Result<Option<PathBuf>> {
    let Some(named) = env::var_os("WARMFORK_FIRECRACKER").filter(|it| !it.is_empty()) else {
        return Ok(find_program("firecracker"));
    };
    let file = std::path::absolute(named)?;
    ensure!(file.is_file(), "WARMFORK_FIRECRACKER names {}, which is no file", file.display());
    Ok(Some(file))
}

/// Takes pairs of a program and its Debian package, and installs those that are missing.
pub fn ensure_programs(programs: &[(&str, &str)]) -> Result<()> {
    let missing = programs.iter().filter(|(program, _)| find_program(program).is_none());
    install(&missing.map(|&(_, package)| package).collect::<Vec<_>>())
}

/// What `warmfork build` makes the default image with.
pub fn ensure_image_tools() -> Result<()> {
    ensure_programs(&[("mmdebstrap", "mmdebstrap"), ("mke2fs", "e2fsprogs")])?;
    if !is_root() {
        ensure_programs(&[
            ("newuidmap", "uidmap"),
            ("fakechroot", "fakechroot"),
            ("fakeroot", "fakeroot"),
        ])?;
    }
    Ok(())
}

fn is_root() -> bool {
    // SAFETY: geteuid takes no arguments and cannot fail.
    unsafe { libc::geteuid() == 0 }
}

/// The `busybox` package has a program of the same name, which needs libraries.
pub fn ensure_static_busybox() -> Result<()> {
    match find_program("busybox") {
        Some(busybox) if shared_libraries(&busybox).is_empty() => Ok(()),
        _ => install(&["busybox-static"]),
    }
}

/// The files that `program` loads when it starts: none if it is static, or no program at all.
pub fn shared_libraries(program: &Path) -> Vec<PathBuf> {
    let listing =
        Command::new("ldd").arg(program).output().map(|ldd| ldd.stdout).unwrap_or_default();
    let listing = String::from_utf8_lossy(&listing);
    let paths = listing.split_whitespace().filter(|word| word.starts_with('/'));
    paths.filter_map(|path| fs::canonicalize(path).ok()).collect()
}

pub fn install(packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    // `apt-get update` fails, rather than waits, while another runs.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock();
    let names = packages.join(" ");
    ensure!(
        find_program("apt-get").is_some(),
        "there is no apt-get here; install this distribution's equivalents of: {names}"
    );
    let is_root = is_root();
    say!("installing with {}apt-get: {names}", if is_root { "" } else { "sudo " });
    let apt_get = || {
        let mut command = Command::new(if is_root { "env" } else { "sudo" });
        command.args((!is_root).then_some("env"));
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
        command.args(["-o", "DPkg::Lock::Timeout=300"]).stdout(io::stderr());
        command
    };
    // One unreachable third-party source fails the update, yet need not fail the install.
    apt_get().arg("update").exit_code()?;
    let installed =
        apt_get().args(["install", "-y", "--no-install-recommends"]).args(packages).succeed();
    installed.with_context(|| format!("cannot install {names}"))
}

#[cfg(test)]
mod tests {
    use super::shows_virtualisation;

    #[test]
    fn only_a_whole_cpu_flag_counts() {
        assert!(shows_virtualisation("processor\t: 0\nflags\t\t: fpu vmx sse\n"));
        assert!(shows_virtualisation("flags\t\t: fpu svm\n"));
        assert!(!shows_virtualisation("model name\t: svm\nflags\t\t: fpu svm_lock hypervisor\n"));
    }
}
