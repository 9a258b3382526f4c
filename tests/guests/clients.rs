//! forkd's published clients, unchanged, against a daemon that wants a token.

use std::path::Path;
use std::process::Command;

use warmfork_tests::{Daemon, Finish, scaled, scratch, variable};

use crate::world::World;

const TOKEN: &str = "a-token-for-the-published-clients";

fn drive(world: &World, program: &Path, script: &str) {
    let (folder, tag) = (scratch(), world.small());
    let token_file = folder.path().join("token");
    std::fs::write(&token_file, TOKEN).unwrap();
    let daemon =
        Daemon::start(Daemon::command(world.data_dir()).env("FORKD_TOKEN_FILE", token_file));
    let mut client = Command::new(program);
    client.arg(Path::new("guests/clients").join(script)).args([&tag, &world.python()]);
    client
        .env("FORKD_URL", daemon.url())
        .env("FORKD_TOKEN", TOKEN)
        .env("FORKD_HTTP_TIMEOUT", scaled(60).to_string());
    assert_eq!(client.finish().ok(), "all checked\n");
}

fn python() -> std::path::PathBuf {
    Path::new(&variable("WARMFORK_TEST_CLIENTS")).join("venv/bin/python")
}

pub fn the_python_client_works(world: &World) {
    drive(world, &python(), "controller.py");
}

pub fn the_mcp_server_works(world: &World) {
    drive(world, &python(), "mcp_tools.py");
}

pub fn the_node_client_works(world: &World) {
    drive(world, "node".as_ref(), "sandbox.cjs");
}
