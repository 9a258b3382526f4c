//! The command line.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;
use warmfork_tests::{Daemon, Finish, Release, scratch, warmfork};

pub fn has_virtualisation() -> bool {
    fs::read_to_string("/proc/cpuinfo")
        .unwrap()
        .split_whitespace()
        .any(|flag| flag == "vmx" || flag == "svm")
}

#[test]
fn doctor_and_the_floor_follow_the_cpus_flags() {
    let folder = scratch();
    let report = warmfork(folder.path(), &["doctor", "--json"]).finish();
    let checks: Value = serde_json::from_str(&report.stdout).unwrap();
    let check = |name: &str| {
        checks["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
    };
    let floor = if has_virtualisation() { "microvm" } else { "process" };
    assert!(check("floor")["detail"].as_str().unwrap().contains(floor));
    if !has_virtualisation() {
        assert_eq!((report.status, &check("kvm")["status"]), (Some(0), &"warn".into()));
        assert!(check("kvm")["remediation"].as_str().unwrap().contains("virtualisation"));
        warmfork(folder.path(), &["run", "--rung", "microvm", "-c", "1"])
            .finish()
            .fails(125, &["neither vmx nor svm", "Fix:"]);
        assert_eq!(warmfork(folder.path(), &["run", "-c", "print(6*7)"]).finish().ok(), "42\n");
        assert!(
            Daemon::start(&mut Daemon::command(folder.path()))
                .log()
                .contains("the isolation floor is process")
        );

        let pinned =
            Daemon::command(folder.path()).env("WARMFORK_MIN_ISOLATION", "microvm").finish();
        pinned.fails(1, &["neither vmx nor svm", "--min-isolation"]);
        fs::write(folder.path().join("served-microvms"), "").unwrap();
        Daemon::command(folder.path()).finish().fails(1, &["--min-isolation"]);
    }
}

#[test]
fn forkds_flags_and_variables_name_the_data_folder() {
    let folder = scratch();
    let path = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    let list = |arguments: &[&str], variable: Option<(&str, String)>| {
        let mut command = warmfork(folder.path(), &["snapshots", "--json"]);
        assert_eq!(
            command.env_remove("WARMFORK_DATA_DIR").args(arguments).envs(variable).finish().ok(),
            "[]\n"
        );
    };
    list(&["--snapshot-root", &path("a")], None);
    list(&["--state", &path("b/state.json")], None);
    list(&[], Some(("FORKD_SNAPSHOT_ROOT", path("c"))));
    list(&[], Some(("FORKD_STATE", path("d/state.json"))));
    for name in ["a", "b", "c", "d"] {
        assert!(folder.path().join(name).join("catalog.db").exists(), "{name}");
    }
    let mut serve = warmfork(
        folder.path(),
        &["serve", "--min-isolation", "process", "--prewarm-scratch-dir", "/unused"],
    );
    assert!(
        Daemon::start(serve.env("FORKD_BIND", "127.0.0.2:0")).address.starts_with("127.0.0.2:")
    );
}

#[test]
fn mistakes_are_named() {
    let folder = scratch();
    let run = |arguments: &[&str]| {
        warmfork(folder.path(), arguments).env("WARMFORK_MIN_ISOLATION", "process").finish()
    };
    run(&["run"]).fails(2, &["-c <CODE>"]);
    run(&["run", "-n", "1001", "-c", "1"]).fails(2, &["1001"]);
    run(&["run", "/no/script.py"]).fails(125, &["/no/script.py"]);
    run(&["run", "--tag", "nonesuch", "-c", "1"]).fails(125, &["snapshot nonesuch not found"]);
    run(&["build", "--tag", "a/b"]).fails(1, &["not a tag"]);
    run(&["build", "--tag", "t", "--kernel", "/no/kernel"]).fails(1, &["/no/kernel"]);
    run(&["doctor", "--engine", "qemu"]).fails(2, &["firecracker, builtin, or auto"]);
    run(&["rmi", "nonesuch"]).fails(1, &["snapshot nonesuch not found"]);
    run(&["ls", "--url", "localhost:1"]).fails(1, &["http://"]);
    run(&["--data-dir", "/proc/nowhere", "snapshots"]).fails(1, &["/proc/nowhere", "--data-dir"]);
}

#[test]
fn setup_installs_only_what_matches_its_checksum() {
    let folder = scratch();
    let (stand_in, installed) =
        (folder.path().join("stand-in"), folder.path().join("bin/firecracker"));
    let serve = |version: &str| {
        fs::write(&stand_in, format!("#!/bin/sh\necho Firecracker v{version}\n")).unwrap();
        Release::serve(&stand_in)
    };
    let setup = |arguments: &[&str]| {
        warmfork(folder.path(), &["setup", "firecracker"]).args(arguments).finish()
    };
    let release = serve("1.16.1");
    setup(&["--url", &release.url])
        .fails(1, &[&release.sha256, "382a02a869e4d6d5cb14c40577f9545e"]);
    assert!(!installed.exists());

    assert_eq!(
        setup(&["--url", &release.url, "--sha256", &release.sha256]).ok().trim(),
        installed.to_str().unwrap()
    );
    assert_eq!(fs::metadata(&installed).unwrap().permissions().mode() & 0o777, 0o755);

    let old = serve("1.9.0");
    setup(&["--url", &old.url, "--sha256", &old.sha256]).fails(1, &["1.9.0", "the oldest"]);
    assert!(fs::read_to_string(&installed).unwrap().contains("1.16.1"));
}
