//! Published clients, unchanged, on a host without KVM.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use warmfork_tests::{Daemon, Finish, scratch, variable};

use crate::{command, daemon, default_tag, shared_data_dir};

fn installed(path: &str) -> PathBuf {
    Path::new(&variable("WARMFORK_TEST_CLIENTS")).join(path)
}

fn drive(daemon: &Daemon, script: &str, argument: impl AsRef<std::ffi::OsStr>) {
    let (home, mut client) = (scratch(), Command::new(installed("venv/bin/python")));
    client.arg(Path::new("clients").join(script)).arg(argument).env("HOME", home.path());
    client
        .env("FORKD_URL", daemon.url())
        .env("FORKD_SNAPSHOT_TAG", default_tag(daemon, "forkserver"));
    assert_eq!(client.finish().ok(), "all checked\n");
}

#[test]
fn only_agent_utilities_gets_the_snapshots_in_an_object() {
    let daemon = daemon();
    let tag = default_tag(&daemon, "forkserver");
    let list = |agent: &str| {
        daemon
            .send(
                "GET",
                "/v1/snapshots",
                &[&format!("User-Agent: {agent}"), "Content-Type: application/json"],
                "",
            )
            .json(200)
    };
    assert!(
        list("agent-utilities/2.0.1")["snapshots"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["tag"] == json!(tag))
    );
    assert!(list("Python-urllib/3.11").is_array());
    drive(&daemon, "without_kvm.py", tag);
    // PyPI has no release that sends its name.
    if let Some(checkout) = std::env::var_os("WARMFORK_TEST_AGENT_UTILITIES") {
        drive(&daemon, "agent_utilities_sandbox.py", checkout);
    }
}

#[test]
fn its_older_releases_work_beside_the_official_client_on_request() {
    let daemon = Daemon::start(command(&shared_data_dir()).arg("--old-agent-utilities"));
    drive(&daemon, "agent_utilities_sandbox.py", installed("agent-utilities"));
    drive(&daemon, "without_kvm.py", "default-forkserver");
}

#[test]
fn forkds_sandbox_speaks_to_the_agent_listener() {
    let daemon = Daemon::start(command(&shared_data_dir()).arg("--agent-listener"));
    let sandbox = daemon.fork(&default_tag(&daemon, "forkserver"));
    let address = sandbox.info["guest_addr"].as_str().unwrap().to_owned();
    drive(&daemon, "forkd_sandbox.py", &address);
    drop(sandbox);
    warmfork_tests::eventually("it has closed", || std::net::TcpStream::connect(&address).is_err());
}

#[test]
fn the_official_mcp_client_drives_both_transports() {
    let (daemon, binary) = (daemon(), variable("WARMFORK_BIN"));
    let tag = default_tag(&daemon, "forkserver");
    let drive = |arguments: &[&str]| {
        let mut client = Command::new(installed("sdk/bin/python"));
        client.arg("clients/mcp_server.py").args(arguments).env("WARMFORK_TEST_TAG", &tag);
        client.env("WARMFORK_DATA_DIR", shared_data_dir()).env("WARMFORK_MIN_ISOLATION", "process");
        client.finish().ok();
    };
    drive(&["stdio", &binary, "mcp"]);
    let arguments = ["mcp", "--bind", "127.0.0.1:0", "--url", &daemon.url()];
    let server = Daemon::start(&mut warmfork_tests::warmfork(&shared_data_dir(), &arguments));
    drive(&["http", &format!("{}/mcp", server.url())]);
}
