//! Bad input gets an error that names its cause, and nothing is lost.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::json;
use warmfork_tests::{Finish, assert_fields, scratch, warmfork};

use crate::world::{World, bare_rootfs, default_kernel, needs_root, text};

pub fn wrong_requests_name_their_cause(world: &World) {
    let sandbox = world.sandbox();
    sandbox.post("exec", json!({"args": []})).refuses(400, "invalid_argument", "args");
    sandbox.post("exec", json!({"args": ["a\u{0}b"]})).refuses(400, "invalid_argument", "NUL");
    sandbox.post("exec", json!({"args": "ls"})).refuses(422, "invalid_field", "args");
    sandbox.post("eval", json!({})).refuses(422, "invalid_field", "code");
    sandbox.post("eval", json!({"code": "1", "max_output_bytes": 1u64 << 40})).refuses(
        400,
        "invalid_argument",
        "output limit",
    );
    sandbox.post("branch", json!({"tag": world.python()})).refuses(
        409,
        "snapshot_exists",
        &world.python(),
    );
    sandbox.post("branch", json!({"tag": "../up"})).refuses(400, "invalid_argument", "not a tag");
    assert_fields!(sandbox.post("eval", json!({"code": "1", "timeout_secs": u64::MAX})).json(200), {"result": "1"});
    assert_fields!(sandbox.eval("a\u{0}"), {"outcome": "exception"});
    assert_fields!(sandbox.exec(&["echo", &"x".repeat(200_000)]), {"outcome": "not_started"});
}

pub fn a_damaged_snapshot_is_refused_by_name(world: &World) {
    let daemon = world.daemon();
    world.small();
    let before = world.footprint();
    let tag = daemon.fork(&world.small()).branch();
    let open = |role: &str| {
        let path = world.files(&tag, role).pop().unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
        (File::options().read(true).write(true).open(&path).unwrap(), path)
    };
    let ((state, _), (memory, memory_path)) = (open("state"), open("memory"));
    let refused = |cause: &str| {
        let reply = daemon.post("/v1/sandboxes", json!({"snapshot_tag": tag}));
        reply.refuses(409, "snapshot_damaged", &format!("snapshot {tag} is damaged"));
        reply.refuses(409, "snapshot_damaged", cause);
    };
    let flip = |file: &File| {
        let mut byte = [0];
        file.read_exact_at(&mut byte, 100).unwrap();
        file.write_all_at(&[!byte[0]], 100).unwrap();
    };
    flip(&state);
    refused("its state file");
    flip(&state);
    flip(&memory);
    refused("does not match its checksum");
    memory.set_len(4096).unwrap();
    refused("has 4096 bytes");
    assert_fields!(world.listed(&tag).unwrap(), {"status": "failed"});
    assert_fields!(world.listed(&world.small()).unwrap(), {"status": "ready"});
    fs::remove_file(memory_path).unwrap();
    refused("is missing");

    world.warmfork(&["run", "--tag", &tag, "-c", "1"]).finish().fails(125, &[&tag, "damaged"]);
    assert_fields!(world.listed(&tag).unwrap(), {"status": "failed", "bootable": false});
    drop((state, memory));
    world.delete_snapshots(&[&tag]);
    world.await_nothing_since(&before);
}

pub fn a_failed_build_leaves_nothing(world: &World) {
    let folder = scratch();
    let rootfs = bare_rootfs(folder.path(), &[]);
    let before = world.footprint();
    let mut request = json!({
        "tag": "failed", "kernel": text(&default_kernel()), "rootfs": text(&rootfs),
        "engine": world.engine, "memory_mib": 128, "vcpus": 1, "preload": ["numpy"],
    });
    world.daemon().post("/v1/snapshots", request.clone()).refuses(422, "build_failed", "no Python");

    // Its superblock is whole, so only the guest can find out.
    let image = File::options().write(true).open(&rootfs).unwrap();
    image.write_all_at(&[0xff; 1 << 20], 2048).unwrap();
    request["preload"] = json!([]);
    world.daemon().post("/v1/snapshots", request).refuses(
        422,
        "build_failed",
        "mounting the root filesystem",
    );
    world.await_nothing_since(&before);
    world.daemon().get("/v1/snapshots/failed/info").refuses(404, "snapshot_not_found", "failed");
}

pub fn missing_kvm_or_firecracker_is_named_first(world: &World) {
    needs_root();
    let folder = scratch();
    fs::set_permissions(folder.path(), Permissions::from_mode(0o777)).unwrap();
    let run = |arguments: &[&str]| warmfork(&folder.path().join("data"), arguments);
    if fs::metadata("/dev/kvm").unwrap().permissions().mode() & 0o006 == 0 {
        let outsider = run(&["serve", "--engine", world.engine]).uid(54321).gid(54321).finish();
        outsider.fails(1, &["/dev/kvm", "usermod -aG kvm", "--min-isolation"]);
    }
    let mut build = run(&["build", "--tag", "t", "--engine", "firecracker"]);
    let failed = build.env("PATH", "").env_remove("WARMFORK_FIRECRACKER").finish();
    failed.fails(1, &["Firecracker is not installed", "warmfork setup firecracker"]);

    let hide =
        "mount --bind /dev/null $(command -v apt-cache) && exec \"$WARMFORK_BIN\" build --tag t";
    let mut build = Command::new("unshare");
    build.args(["--mount", "sh", "-c", hide]).env("WARMFORK_ENGINE", world.engine);
    for name in ["WARMFORK_DATA_DIR", "WARMFORK_CACHE_DIR"] {
        build.env(name, folder.path().join(name));
    }
    let failed = build.env("WARMFORK_DEBIAN_MIRROR", "http://127.0.0.1:9/debian").finish();
    failed.fails(1, &["apt-cache is missing", "install"]);
    assert!(!failed.stderr.contains("booting"), "{failed:?}");
}
