//! Our SDKs' own suites, and Schemathesis, each against a daemon of its own.

use std::path::Path;
use std::process::Command;

use serde_json::json;
use warmfork_tests::{Daemon, Finish, scratch, variable};

use crate::{command, shared_data_dir};

const TOKEN: &str = "a-token-for-our-own-clients";

fn python() -> Command {
    Command::new(Path::new(&variable("WARMFORK_TEST_CLIENTS")).join("sdk/bin/python"))
}

fn run_suite(client: &mut Command) {
    let (folder, tag) = (scratch(), "with-pandas");
    let recipe = "rung = 'forkserver'\npackages = ['python3-matplotlib', 'python3-munkres', 'python3-pandas']";
    std::fs::write(folder.path().join("warmfork.toml"), recipe).unwrap();
    let mut build = warmfork_tests::warmfork(&shared_data_dir(), &["build", "--tag", tag, "-f"]);
    build.arg(folder.path()).env("WARMFORK_MIN_ISOLATION", "process").finish().ok();
    std::fs::write(folder.path().join("token"), TOKEN).unwrap();
    let mut serve = command(&shared_data_dir());
    serve.args(["--memory-budget-mib", "8192", "--queue-secs", "0", "--token-file"]);
    let daemon = Daemon::start(serve.arg(folder.path().join("token")));
    client.env("WARMFORK_URL", daemon.url()).env("WARMFORK_TOKEN", TOKEN);
    client.env("WARMFORK_TEST_TAG", tag).finish().ok();
}

#[test]
fn the_python_sdk_passes_its_suite() {
    run_suite(python().args(["-m", "pytest", "-q", "sdk/python"]));
}

#[test]
fn the_typescript_sdk_passes_its_suite() {
    run_suite(Command::new("node").arg("sdk/dist/main.mjs"));
}

#[test]
fn schemathesis_finds_no_reply_outside_the_description() {
    // It deletes whatever it can name, so it gets a data folder of its own.
    let folder = scratch();
    let daemon = Daemon::start(&mut command(folder.path()));
    daemon.post("/v1/snapshots", json!({"tag": "python", "rung": "forkserver"})).json(201);
    let mut client = python();
    client.arg("sdk/schema.py").env("WARMFORK_URL", daemon.url());
    assert!(client.env("WARMFORK_TEST_TAG", "python").finish().ok().ends_with("all checked\n"));
}
