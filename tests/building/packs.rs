//! Snapshots that move between data folders.

use std::fs;
use std::path::Path;

use serde_json::Value;
use warmfork_tests::{Finish, Finished, scratch};

use super::registry::Registry;
use super::{Workshop, text};

pub fn a_snapshot_forks_from_its_pack_alone(shop: &Workshop) {
    let (base, folder, registry) = (shop.busybox(), scratch(), Registry::start());
    let [file, first, second, third] =
        ["a.pack", "first", "second", "third"].map(|name| folder.path().join(name));
    // Each has an empty cache, and so no image and no kernel.
    let on = |machine: &Path, arguments: &[&str]| -> Finished {
        let mut command = shop.command_in(&machine.join("data"), arguments);
        command.env("WARMFORK_CACHE_DIR", machine.join("cache"));
        command.env("WARMFORK_DEBIAN_MIRROR", "http://127.0.0.1:9/debian").finish()
    };
    let moved = |machine: &Path, arguments: &[&str]| {
        let result: Value =
            serde_json::from_str(&on(machine, &[arguments, &["--json"]].concat()).ok()).unwrap();
        ["moved_bytes", "skipped_bytes"].map(|name| result[name].as_u64().unwrap())
    };
    shop.command(&["pack", &base, "-o", text(&file)]).finish().ok();
    assert_eq!(on(&first, &["unpack", text(&file), "--tag", "base"]).ok(), "base\n");
    on(
        &first,
        &["build", "--tag", "app", "--base", "base", "--run", "echo kept > /note", "-e", "A=b"],
    )
    .ok();

    let [to_base, to_app] =
        ["base", "app"].map(|tag| format!("{}/snapshots:{tag}", registry.address()));
    let [whole, _] = moved(&first, &["push", "base", &to_base]);
    let [difference, skipped] = moved(&first, &["push", "app", &to_app]);
    assert!(difference * 4 < whole && skipped * 10 > whole * 9, "{whole} {difference} {skipped}");
    on(&first, &["pack", "app", "-o", text(&file)]).ok();
    fs::remove_dir_all(&first).unwrap();

    let fork = ["run", "--tag", "app", "--", "sh", "-c", "cat /note; echo $A"];
    assert_eq!(on(&second, &["unpack", text(&file)]).ok(), "app\n");
    assert_eq!(on(&second, &fork).ok(), "kept\nb\n");
    assert_eq!(moved(&third, &["pull", &to_base]), [whole, 0]);
    assert_eq!(moved(&third, &["pull", &to_app]), [difference, skipped]);
    assert_eq!(on(&third, &fork).ok(), "kept\nb\n");
    assert!(!second.join("cache/kernels").exists() && !third.join("cache/kernels").exists());

    // A host that cannot run it says why, and takes nothing in.
    let mut unfit = shop.command_in(&first, &["unpack", text(&file)]);
    let cause = match shop.engine.unwrap_or(shop.rung) {
        "firecracker" => "Firecracker is not installed",
        "container" => "neither crun nor runc",
        _ => return,
    };
    let refusal = unfit.env("PATH", "").env_remove("WARMFORK_FIRECRACKER").finish();
    refusal.fails(1, &["app cannot run on this host", cause]);
    assert_eq!(fs::read_dir(first.join("blobs")).unwrap().count(), 0);
    assert_eq!(unfit.arg("--force").finish().ok(), "app\n");
}
