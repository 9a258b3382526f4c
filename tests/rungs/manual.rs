//! The manual's examples that need no microVM.

use std::net::TcpListener;
use std::process::Command;

use warmfork_tests::{Finish, example, scratch, shell_with_warmfork};

use crate::{daemon, default_tag};

const ADDRESS: &str = "127.0.0.1:8889";

#[test]
fn the_readmes_commands_run() {
    let folder = scratch();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let script = example("README.md", "warmfork doctor").replace(ADDRESS, &address);
    let mut shell = shell_with_warmfork(folder.path(), &script);
    shell.env("WARMFORK_BIND", &address).env("WARMFORK_URL", format!("http://{address}"));
    let printed = shell.env("WARMFORK_MIN_ISOLATION", "process").finish().ok();
    let numbers = printed.lines().filter(|line| line.parse::<f64>().is_ok()).count();
    let sandboxes = printed.lines().filter(|line| line.starts_with("sb-")).count();
    assert_eq!((numbers, sandboxes), (4, 10), "{printed}");
}

#[test]
fn requests_get_the_replies_that_are_shown() {
    let (daemon, folder) = (daemon(), scratch());
    let sandbox = daemon.fork(&default_tag(&daemon, "forkserver"));
    for page in ["docs/api.md", "docs/snippets.md"] {
        let session = example(page, "$ curl").replace(ADDRESS, &daemon.address);
        let (command, shown) = session[2..].trim_end().rsplit_once('\n').unwrap();
        let reply =
            shell_with_warmfork(folder.path(), command).env("ID", sandbox.id()).finish().ok();
        let [shown, reply]: [serde_json::Value; 2] =
            [&shown.replace(",...}", "}"), &reply].map(|text| serde_json::from_str(text).unwrap());
        shown.as_object().unwrap().iter().for_each(|(name, value)| assert_eq!(&reply[name], value));
    }
    let program = example("docs/snippets.md", "urllib").replace(ADDRESS, &daemon.address);
    assert_eq!(
        Command::new("python3").env("no_proxy", "*").args(["-c", &program]).finish().ok(),
        "42\n\n"
    );
    let sandbox_code = example("docs/sandboxes.md", "after_fork");
    assert_eq!(sandbox.python(&format!("{sandbox_code}\ngenerator.random() < 1")), "True");
}
