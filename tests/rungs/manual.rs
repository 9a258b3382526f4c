//! The manual's examples that need no microVM.

use std::net::TcpListener;
use std::process::Command;

use warmfork::{Callbacks, Config, Controller, Env, Isolation};
use warmfork_tests::{Finish, example, scratch, shell_with_warmfork};

use crate::building::registry::Registry;
use crate::building::{folder_with, test_image};
use crate::{daemon, default_tag, shared_data_dir};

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

#[test]
fn a_snapshot_moves_to_another_machine() {
    let (folder, registry) = (scratch(), Registry::start());
    let image = test_image("busybox");
    let run = |machine: &str, script: &str| {
        let script = script.replace("ghcr.io", registry.address());
        let mut shell = shell_with_warmfork(&folder.path().join(machine), &script);
        shell.env("WARMFORK_MIN_ISOLATION", "process").current_dir(folder.path()).finish().ok()
    };
    run("first", &format!("warmfork build --tag app --rung forkserver --image {image}"));
    let (ours, skopeo) =
        (example("docs/packs.md", "warmfork unpack"), example("docs/packs.md", "skopeo"));
    let ways: Vec<_> = ours.split("\n\n").map(|way| way.split_once('\n').unwrap()).collect();
    let by_skopeo = format!("{} --dest-tls-verify=false", skopeo.trim_end());
    // Before our own push, which would leave it nothing to send.
    for (machine, (send, receive)) in
        [("b", ways[0]), ("c", (&by_skopeo, ways[1].1)), ("d", ways[1])]
    {
        run("first", send);
        run(machine, receive);
        assert_eq!(run(machine, "warmfork run --tag app -- echo moved"), "moved\n");
    }
}

#[test]
fn the_builds_serve_their_sites() {
    const APP: &str = "import http.server as web\n\
        if __name__ == '__main__': web.test(web.SimpleHTTPRequestHandler, port=8000)";
    // The default image stands in for the public one.
    let with_default_image = |words: &str| {
        example("docs/building.md", words)
            .replace("--image python:3.12-slim", "--rung forkserver")
            .replace("image = \"python:3.12-slim\"", "rung = 'forkserver'")
            .replace("python -m", "python3 -m")
    };
    let folder = folder_with(&[
        ("warmfork.toml", &with_default_image("[[step]]")),
        ("src/app.py", APP),
        ("src/health", "app"),
        ("site/health", "site"),
    ]);
    let daemon = daemon();
    let run = |script: &str, id: &str| {
        let script = script.replace(ADDRESS, &daemon.address);
        let mut shell = shell_with_warmfork(&shared_data_dir(), &script);
        shell.env("WARMFORK_MIN_ISOLATION", "process").env("ID", id);
        shell.current_dir(folder.path()).finish().ok()
    };
    run(with_default_image("--ready-port").split("warmfork build -f").next().unwrap(), "");
    let over_rest = example("docs/building.md", "jq -Rs");
    let (begin, follow) = over_rest.trim_end().rsplit_once('\n').unwrap();
    let build: serde_json::Value = serde_json::from_str(&run(begin, "")).unwrap();
    run(follow, build["id"].as_str().unwrap());
    let get = "import urllib.request as web\nweb.urlopen('http://localhost:8000/health').read()";
    for tag in ["site", "app"] {
        assert_eq!(daemon.fork(tag).python(get), format!("b'{tag}'"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_librarys_example_runs() -> Result<(), warmfork::Error> {
    let mut config = Config::new(shared_data_dir())?;
    config.min_isolation = Some(Isolation::Process);
    let router = Controller::start(config).await?.router();
    let callbacks = Callbacks::default().with("seven", async |_| Ok(7.into()));
    let env = Env::default().var("n", 6).callbacks(callbacks);
    let result = router.run("print(n * await seven())", &env).await?;
    assert_eq!(result.stdout, "42\n");
    for line in
        example("docs/cli.md", "router.run").replace("Config::from_env()?", "config").lines()
    {
        assert!(include_str!("manual.rs").contains(line), "this test lacks {line}");
    }
    Ok(())
}
