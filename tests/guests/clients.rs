//! forkd's published clients, unchanged, against a daemon that wants a token.

use std::path::{Path, PathBuf};
use std::process::Command;

use warmfork_tests::{Daemon, Finish, scaled, scratch, variable};

use crate::world::{World, skip_unless};

const TOKEN: &str = "a-token-for-the-published-clients";

fn drive(world: &World, mut client: Command, script: &str) {
    let (folder, tag) = (scratch(), world.small());
    let token_file = folder.path().join("token");
    std::fs::write(&token_file, TOKEN).unwrap();
    let daemon =
        Daemon::start(Daemon::command(world.data_dir()).env("FORKD_TOKEN_FILE", token_file));
    client.arg(Path::new("clients").join(script)).args([&tag, &world.python()]);
    client
        .env("FORKD_URL", daemon.url())
        .env("FORKD_TOKEN", TOKEN)
        .env("FORKD_HTTP_TIMEOUT", scaled(60).to_string());
    assert_eq!(client.finish().ok(), "all checked\n");
}

pub fn installed(path: &str) -> PathBuf {
    Path::new(&variable("WARMFORK_TEST_CLIENTS")).join(path)
}

pub fn the_python_client_works(world: &World) {
    drive(world, Command::new(installed("venv/bin/python")), "controller.py");
}

pub fn the_mcp_server_works(world: &World) {
    drive(world, Command::new(installed("venv/bin/python")), "mcp_tools.py");
}

pub fn the_node_client_works(world: &World) {
    let package = std::env::var_os("WARMFORK_TEST_NODE_CLIENT").map(PathBuf::from);
    let package = package.unwrap_or_else(|| installed("node_modules/@deeplethe/forkd"));
    skip_unless(
        package.exists(),
        "npm did not give @deeplethe/forkd, and WARMFORK_TEST_NODE_CLIENT names no copy",
    );
    let mut node = Command::new("node");
    node.env("CLIENT_PACKAGE", package);
    drive(world, node, "sandbox.cjs");
}
