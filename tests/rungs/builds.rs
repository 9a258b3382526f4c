//! What builds do the same on every rung, shown on the cheapest.

use std::fs;
use std::path::Path;

use serde_json::json;
use warmfork_tests::{
    Daemon, Finish, Finished, assert_fields, scratch, stored_bytes, tool, variable, warmfork,
};

use crate::building::registry::Registry;
use crate::building::{configured_busybox, folder_with, test_image, text};

/// With a data folder and a cache of its own, in `home`.
fn run(home: &Path, arguments: &[&str]) -> Finished {
    let mut command = warmfork(&home.join("data"), arguments);
    command.env("WARMFORK_MIN_ISOLATION", "process").env("WARMFORK_CACHE_DIR", home.join("cache"));
    command.env("DOCKER_CONFIG", home).current_dir(home).finish()
}

fn build(home: &Path, tag: &str, arguments: &[&str]) -> Finished {
    run(home, &[&["build", "--rung", "forkserver", "--tag", tag], arguments].concat())
}

#[test]
fn an_image_comes_from_a_registry_that_asks_for_a_password() {
    let (home, registry) = (scratch(), Registry::with_password("user", "secret"));
    let (home, reference) = (home.path(), format!("{}/tools/busybox:1", registry.address()));
    let login = ["--dest-creds=user:secret", "--dest-tls-verify=false"];
    let push = |image: &str| {
        tool("skopeo", &["copy", login[0], login[1], image, &format!("docker://{reference}")])
    };
    push(&test_image("busybox"));
    build(home, "a", &["--image", &reference]).fails(1, &[registry.address(), "docker login"]);
    registry.write_login(home, "user", "secret");
    build(home, "a", &["--image", &reference]).ok();
    assert!(build(home, "a", &["--image", &reference]).stderr.contains("(cached)"));

    // The tag has moved on.
    let (_layout, newer) = configured_busybox(&["--config.env=VERSION=2"]);
    push(&newer);
    build(home, "a", &["--image", &reference]).fails(1, &["a already exists", "replace"]);
    build(home, "a", &["--image", &reference, "--replace"]).ok();
    assert_eq!(run(home, &["run", "--tag", "a", "--", "sh", "-c", "echo $VERSION"]).ok(), "2\n");
    run(home, &["pull", &reference]).fails(1, &["container image", "warmfork build --image"]);
}

#[test]
fn a_folder_a_tarball_and_a_docker_archive_are_sources() {
    let home = folder_with(&[("root/note", "from a folder\n")]);
    let home = home.path();
    fs::copy("/bin/busybox", home.join("root/busybox")).unwrap();
    tool("tar", &["-C", text(&home.join("root")), "-czf", text(&home.join("root.tgz")), "."]);
    for (tag, path) in [("folder", "root"), ("tarball", "root.tgz")] {
        build(home, tag, &["--rootfs", path]).ok();
        assert_eq!(
            run(home, &["run", "--tag", tag, "--", "/busybox", "cat", "/note"]).ok(),
            "from a folder\n"
        );
    }
    build(home, "bomb", &["--rootfs", "root.tgz", "--max-unpacked", "1"])
        .fails(1, &["root.tgz", "expands past the limit"]);

    let saved = format!("docker-archive:{}", home.join("saved.tar").display());
    tool("skopeo", &["copy", &test_image("busybox"), &saved]);
    build(home, "saved", &["--rootfs", "saved.tar", "--user", "app"]).ok();
    assert_eq!(run(home, &["run", "--tag", "saved", "--", "id", "-un"]).ok(), "app\n");
}

#[test]
fn flags_are_steps_in_their_order_and_prune_harms_no_snapshot() {
    let home = folder_with(&[("note", "copied\n")]);
    let (home, image) = (home.path(), test_image("busybox"));
    let steps = [
        "--run",
        "echo run > /a",
        "--copy",
        "note:/a",
        "--run",
        "echo last >> /a; seq 300000 > /b",
        "--run",
        "rm /b",
    ];
    let asked = [&["--image", &image], &steps[..]].concat();
    build(home, "t", &asked).ok();
    build(home, "u", &[&asked[..], &["--run", "seq 400000 > /c", "--run", "false"]].concat())
        .fails(1, &["`false`"]);
    let before = stored_bytes(&home.join("data"));
    run(home, &["prune"]).ok();
    assert!(stored_bytes(&home.join("data")) + (2 << 20) < before);
    assert_eq!(fs::read_dir(home.join("cache/folders")).unwrap().count(), 0);
    assert_eq!(run(home, &["run", "--tag", "t", "--", "cat", "/a"]).ok(), "copied\nlast\n");
    assert!(!build(home, "t", &[&asked[..], &["--no-cache"]].concat()).stderr.contains("(cached)"));
}

#[test]
fn an_images_own_command_may_fail_and_a_recipes_may_not() {
    let (home, (_layout, image)) = (scratch(), configured_busybox(&["--config.cmd=false"]));
    let built = build(home.path(), "t", &["--image", &image]);
    assert!(
        built.status == Some(0) && built.stderr.contains("warning: the start command exited"),
        "{built:?}"
    );
    build(home.path(), "u", &["--image", &image, "--", "nothing"])
        .fails(1, &["cannot run the start command `nothing`"]);
    build(home.path(), "u", &["--image", &image, "--user", "nobody-at-all"])
        .fails(1, &["no user \"nobody-at-all\""]);
}

#[test]
fn node_is_interrupted_and_replaced() {
    let (daemon, image) =
        (crate::daemon(), format!("oci:{}:node", variable("WARMFORK_TEST_IMAGES")));
    let arguments = ["build", "-f", "../examples/node", "--rung", "forkserver", "--image", &image];
    warmfork(&crate::shared_data_dir(), &arguments)
        .env("WARMFORK_MIN_ISOLATION", "process")
        .finish()
        .ok();
    let sandbox = daemon.fork("node");
    let printed = sandbox.eval(
        "globalThis.x = 1; process.stdout.write('a'); console.error('b'); return {z: x, a: NaN}",
    );
    assert_fields!(printed, {"stdout": "a", "stderr": "b\n", "result_json": r#"{"z":1,"a":"__js_NaN__"}"#});
    assert_fields!(sandbox.eval("null.x"), {"outcome": "exception", "result": null});
    let endless = sandbox.post("eval", json!({"code": "for (;;);", "timeout_secs": 1})).json(200);
    assert_fields!(endless, {"timed_out": true, "interpreter_restarted": true});
    assert_fields!(sandbox.eval("return [typeof x, require('slugify')('A b')]"), {"result": r#"["undefined","a-b"]"#});
    assert_fields!(sandbox.eval("process.exit(3)"), {"exit_code": 3, "interpreter_restarted": true});
}

#[test]
fn each_mistake_in_a_recipe_has_its_line_and_a_suggestion() {
    let home = folder_with(&[("seed.sql", "")]);
    let daemon = Daemon::start(&mut crate::command(&home.path().join("data")));
    for (recipe, line, advice) in [
        ("tag = 't'\nmemroy_mib = 512", 2, "did you mean `memory_mib`?"),
        ("\u{feff}# one\r\n\r\nFROM = 'x'\r\n", 3, "did you mean `image`?"),
        ("image = python:3.12", 1, "write `key = \"text\"`"),
        ("image = “python”", 1, "straight quotes"),
        ("\nmemory_mib = '1G'", 2, "from 128 to 262144"),
        ("vcpus = 300", 1, "from 1 to 32"),
        ("image = 'x'\nbase = 'y'", 2, "keep one of them"),
        ("tag = 'a b'", 1, "letters, digits"),
        ("rung = 'vm'", 1, "microvm"),
        ("preload = 'pandas'", 1, "`preload = [\"a\", \"b\"]`"),
        ("preload = ['scikit-learn']", 1, "as `import` would"),
        ("[step]\nrun = 'x'", 1, "[[step]]"),
        ("[[step]]\nrun = 'x'\n\n[[step]]\nuser = 'x'", 4, "give it `run`"),
        ("[[step]]\nrun = 'x'\npreload = []", 3, "move it above"),
        ("[env]\nA = 1\nstart = 'x'", 3, "move it above"),
        ("[[step]]\ncopy = 'seed.sql'", 2, "add `to"),
        ("[[step]]\ncopy = 'sed.sql'\nto = '/'", 2, "did you mean `seed.sql`?"),
        ("[ready]\nhttp = 'https://example.org'", 2, "http://localhost:8000"),
        ("[ready]\nprot = 80", 2, "did you mean `port`?"),
    ] {
        fs::write(home.path().join("warmfork.toml"), recipe).unwrap();
        run(home.path(), &["build"]).fails(1, &[&format!("warmfork.toml, line {line}:"), advice]);
        let request = json!({"recipe": recipe, "folder": home.path()});
        daemon.post("/v1/builds", request).refuses(400, "invalid_argument", advice);
    }
    let wide = "\u{feff}tag = 't'\r\nvcpu = 1".encode_utf16().flat_map(u16::to_le_bytes);
    fs::write(home.path().join("warmfork.toml"), wide.collect::<Vec<_>>()).unwrap();
    run(home.path(), &["build"]).fails(1, &["line 2", "`vcpus`"]);
    daemon.post("/v1/builds", json!({"tga": "t"})).refuses(422, "invalid_field", "tga");
    daemon.get("/v1/builds/none/log").refuses(404, "build_not_found", "none");
}
