//! Builds the static programs that the library carries: the guest agent, the keeper and the monitor.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const PROFILE: &str = "embedded";
const PROGRAMS: [(&str, &str); 3] = [
    ("warmfork-agent", "WARMFORK_AGENT_PATH"),
    ("warmfork-keeper", "WARMFORK_KEEPER_PATH"),
    ("warmfork-monitor", "WARMFORK_MONITOR_PATH"),
];
const SOURCES: [&str; 8] = [
    "Cargo.lock",
    "Cargo.toml",
    "guest-agent",
    "host/keeper",
    "snapshots/layers",
    "vmm/builtin",
    "vmm/control",
    "vmm/monitor",
];

fn main() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", workspace.join(source).display());
    }
    // The outer cargo holds its own folder's lock. This one is beside it, and serves every profile.
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let target_dir = out_dir.ancestors().nth(4).unwrap_or(&out_dir).join("static");

    // Only x86-64 has microVMs, and so a monitor.
    let target = env::var("TARGET").expect("cargo sets TARGET");
    let programs = &PROGRAMS[..if target.starts_with("x86_64") { 3 } else { 2 }];
    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
    cargo.current_dir(&workspace).args(["build", "--profile", PROFILE, "--target", &target]);
    cargo.arg("--target-dir").arg(&target_dir).env("CARGO_BUILD_BUILD_DIR", &target_dir);
    cargo.args(programs.iter().flat_map(|(package, _)| ["--package", package]));
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static");
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    let status = cargo.status().expect("cargo can be run");
    assert!(
        status.success(),
        "the static programs did not build; they need glibc's static library"
    );

    for (package, variable) in programs {
        let program = target_dir.join(&target).join(PROFILE).join(package);
        println!("cargo::rustc-env={variable}={}", program.display());
    }
}
