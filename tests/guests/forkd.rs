//! What users of forkd bring with them: its root filesystems, and its command line.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use warmfork_tests::{Finish, assert_fields, scaled, scratch, tool};

use crate::world::{World, default_kernel, skip_unless, text};

const RECIPE_ENV: &str = r#"# Read by the agent.
FORKD_WARMUP_CMD="env 'GREETING=hello there' sh /opt/warm-up.sh"
FORKD_AGENT_LANG="node"
"#;

/// Speaks forkd's protocol of one JSON object to a line, and counts its requests.
const WARM_UP: &str = r#"echo 'warming up' >&2
echo '{"ready": true}'
calls=0
while read -r request; do
    calls=$((calls + 1))
    id=$(echo "$request" | sed -E 's/.*"id": *("[^"]*"|[0-9]+).*/\1/')
    case $request in
        *throw*) reply='"error": "as asked", "stack": "at warm-up.sh"' ;;
        *) reply="\"result\": [\"$GREETING\", $calls]" ;;
    esac
    echo "{\"id\": $id, $reply}"
done
"#;

/// warmfork brings its own init and agent, so running either of forkd's is a fault.
const NEVER_RUN: &str = "#!/bin/sh\n: > /forkd-ran\nexit 1\n";

/// Has a journal, and all else that `mkfs.ext4` gives by default.
fn rootfs_for_forkd(folder: &Path) -> PathBuf {
    let (root, image) = (folder.join("root"), folder.join("rootfs.ext4"));
    for name in ["bin", "dev", "etc", "opt", "proc", "sys", "tmp"] {
        fs::create_dir_all(root.join(name)).unwrap();
    }
    fs::copy("/bin/busybox", root.join("bin/busybox")).unwrap();
    for applet in ["cat", "env", "sed", "sh"] {
        symlink("busybox", root.join("bin").join(applet)).unwrap();
    }
    for (path, mode, content) in [
        ("forkd-init.sh", 0o755, NEVER_RUN),
        ("forkd-agent.py", 0o755, NEVER_RUN),
        ("etc/forkd-recipe.env", 0o644, RECIPE_ENV),
        ("opt/warm-up.sh", 0o644, WARM_UP),
    ] {
        fs::write(root.join(path), content).unwrap();
        fs::set_permissions(root.join(path), Permissions::from_mode(mode)).unwrap();
    }
    tool("mkfs.ext4", &["-q", "-L", "forkd-rootfs", "-d", text(&root), text(&image), "16M"]);
    image
}

pub fn a_root_filesystem_made_for_forkd_builds(world: &World) {
    let (folder, tag) = (scratch(), world.tag("made-for-forkd"));
    let rootfs = rootfs_for_forkd(folder.path());
    let original = fs::read(&rootfs).unwrap();
    // Only `engine` is not forkd's.
    let request = json!({
        "tag": tag, "kernel": text(&default_kernel()), "rootfs": text(&rootfs), "rw": true,
        "tap": "forkd-tap0", "boot_wait_secs": 10, "engine": world.engine,
    });
    assert_fields!(world.daemon().post("/v1/snapshots", request).json(201), {"tag": tag});

    let sandbox = world.daemon().fork(&tag);
    let pong = sandbox.post("ping", json!({})).json(200);
    assert_fields!(pong, {"agent_lang": "node", "warmup_ready": true});
    let write = "test ! -e /forkd-ran; echo written > /opt/note; cat /opt/note; busybox sync";
    assert_eq!(sandbox.sh(write), "written");
    let calls_so_far = || {
        let reply = sandbox.eval("return 1");
        let result = reply["result_json"].as_str().unwrap_or_else(|| panic!("{reply}"));
        let (greeting, calls): (String, u32) = serde_json::from_str(result).unwrap();
        assert_eq!(greeting, "hello there");
        calls
    };
    let calls = calls_so_far();
    let thrown = sandbox.eval("throw 1");
    assert_fields!(thrown, {"exit_code": 1});
    assert!(thrown["error"].as_str().unwrap().contains("as asked"), "{thrown}");
    assert_eq!(calls_so_far(), calls + 2);

    drop(sandbox);
    world.delete_snapshots(&[&tag]);
    assert!(fs::read(&rootfs).unwrap() == original, "the user's file has changed");
}

pub fn its_cli_makes_a_diff(world: &World) {
    let named = std::env::var_os("WARMFORK_TEST_FORKD");
    let is_there = named.is_some() || Command::new("forkd").arg("--help").output().is_ok();
    skip_unless(is_there, "forkd is neither on PATH nor in WARMFORK_TEST_FORKD");
    let (base, tag) = (world.python(), world.tag("forkd-diff"));
    let sandboxes = || world.daemon().get("/v1/sandboxes").json(200);
    let before = sandboxes();

    let mut forkd = Command::new(named.unwrap_or("forkd".into()));
    forkd.env_remove("FORKD_TOKEN").args(["snapshot-diff", "--from", &base, "--tag", &tag]);
    forkd.args(["--daemon-url", &world.daemon().url()]);
    forkd.args(["--exec", "sh -c 'echo changed > /srv/note'"]);
    forkd.args(["--exec-timeout-secs", &scaled(60).to_string()]).finish().ok();

    assert_eq!(sandboxes(), before);
    assert_fields!(world.info(&tag), {"parent_tag": base});
    assert_eq!(world.daemon().fork(&tag).sh("cat /srv/note"), "changed");
    world.sandbox().sh("test ! -e /srv/note");
    world.delete_snapshots(&[&tag]);
}
