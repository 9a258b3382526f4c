//! What our own clients, and those of our own protocols, can do only with microVMs.

use std::process::Command;

use warmfork_tests::{Daemon, Finish, variable};

use crate::clients::installed;
use crate::world::World;

fn client(world: &World, program: impl AsRef<std::ffi::OsStr>, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).env("WARMFORK_TEST_TAG", world.python()).env_remove("WARMFORK_TOKEN");
    command.env("WARMFORK_URL", world.daemon().url());
    command
}

pub fn the_official_mcp_client_branches(world: &World) {
    let arguments = ["clients/mcp_server.py", "stdio", &variable("WARMFORK_BIN"), "mcp"];
    let said = client(world, installed("sdk/bin/python"), &arguments).finish().ok();
    assert_eq!(said, "checked on microvm\n");
}

pub fn the_typescript_sdk_branches(world: &World) {
    let only = ["--test-name-pattern=branching", "--test-reporter=tap", "sdk/dist/lifetimes.mjs"];
    let report = client(world, "node", &only).finish().ok();
    assert!(report.contains("\n# pass 1\n"), "{report}");
}

pub fn schemathesis_checks_the_replies_that_need_a_microvm(world: &World) {
    let arguments = ["sdk/schema.py", "/(branch|rollback|pause|resume|suspend)$"];
    let said = client(world, installed("sdk/bin/python"), &arguments).finish().ok();
    assert_eq!(said, "all checked\n");
}

pub fn forkds_sandbox_speaks_to_the_agent_listener(world: &World) {
    let daemon = Daemon::start(Daemon::command(world.data_dir()).arg("--agent-listener"));
    let sandbox = daemon.fork(&world.python());
    let arguments = ["clients/forkd_sandbox.py", sandbox.info["guest_addr"].as_str().unwrap()];
    let said = client(world, installed("venv/bin/python"), &arguments).finish().ok();
    assert_eq!(said, "all checked\n");
}
