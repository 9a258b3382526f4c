//! Builds the static worker program that the library carries.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

const PACKAGE: &str = "warmfork-monty-worker";
const PROFILE: &str = "monty";

fn main() {
    // The worker's manifest pins Monty exactly, so the lock file need not be watched.
    println!("cargo::rerun-if-changed=wire");
    println!("cargo::rerun-if-changed=worker");

    // The outer cargo holds its own folder's lock. This one is beside it, and serves every profile.
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let target_dir = out_dir.ancestors().nth(4).unwrap_or(&out_dir).join("monty-worker");
    let target = env::var("TARGET").expect("cargo sets TARGET");

    let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    cargo.args(["build", "--package", PACKAGE, "--profile", PROFILE, "--target", &target]);
    cargo.arg("--target-dir").arg(&target_dir).env("CARGO_BUILD_BUILD_DIR", &target_dir);
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static");
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    let status = cargo.status().expect("cargo can be run");
    assert!(status.success(), "the Monty worker did not build; it needs glibc's static library");

    let program = target_dir.join(target).join(PROFILE).join(PACKAGE);
    println!("cargo::rustc-env=WARMFORK_MONTY_WORKER_PATH={}", program.display());
}
