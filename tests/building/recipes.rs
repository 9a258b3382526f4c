//! Steps, and their cache.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};
use warmfork_tests::{Finish, assert_fields, tool};

use super::{Workshop, folder_with, text};

const DRAW: &str = "cat /proc/sys/kernel/random/uuid";

pub fn a_change_rebuilds_only_what_follows_it(shop: &Workshop) {
    let (base, tag) = (shop.busybox(), shop.tag("stepped"));
    let recipe = format!(
        r#"base = "{base}"
workdir = "/srv"
[[step]]
run = "{DRAW} > first; rm /bin/nc; rm -r /home/app; mkdir /home/app; ln first linked; truncate -s 1M holes; echo x >> holes; echo drawn"
[[step]]
copy = "app"
to = "."
[[step]]
run = """
{DRAW} > last
test "$(cat 'a folder/nöte')" != broken || {{ echo cannot use it; exit 7; }}
"""
"#
    );
    let large = "0123456789abcde\n".repeat(40_000);
    let folder = folder_with(&[
        ("warmfork.toml", &recipe),
        ("app/a folder/nöte", "one"),
        ("app/large", &large),
        ("app/.env", "secret"),
        (".dockerignore", "**/.env"),
    ]);
    let (file, note) =
        (folder.path().join("warmfork.toml"), folder.path().join("app/a folder/nöte"));
    std::os::unix::fs::symlink("a folder/nöte", folder.path().join("app/link")).unwrap();
    let build = || shop.build(&tag, &["-f", text(&file)]);
    let cached = |log: &str| log.matches("(cached)").count();
    let contents = || {
        shop.api.fork(&tag).sh("cat first last link").lines().map(String::from).collect::<Vec<_>>()
    };

    let first = build();
    assert!(cached(&first.stderr) == 0 && first.stderr.contains("  | drawn"), "{first:?}");
    assert_eq!(first.ok().trim(), tag);
    let (before, digest) = (contents(), shop.info(&tag)["digest"].clone());
    let sum = tool("sha256sum", &[text(&folder.path().join("app/large"))]);
    let checks = "test ! -e /bin/nc; test ! -e .env; test first -ef linked; stat -c %s holes; stat -c %a /home/app; sha256sum < large";
    assert_eq!(shop.api.fork(&tag).sh(checks), format!("1048578\n755\n{}  -", &sum[..64]));

    // As Windows would save it, and with a file that is only newer.
    fs::write(&file, format!("\u{feff}{}", recipe.replace('\n', "\r\n"))).unwrap();
    fs::write(&note, "one").unwrap();
    let again = build();
    assert!(cached(&again.stderr) == 4 && again.status == Some(0), "{again:?}");
    assert_eq!(shop.info(&tag)["digest"], digest);

    fs::write(&note, "broken").unwrap();
    build().fails(
        1,
        &["warmfork.toml, line 9", "exited with status 7", "log ends:\n  | cannot use it"],
    );
    assert_eq!(shop.info(&tag)["digest"], digest);

    fs::write(&note, "two").unwrap();
    let changed = build();
    assert!(cached(&changed.stderr) == 1 && changed.status == Some(0), "{changed:?}");
    let after = contents();
    assert!(
        after[0] == before[0] && after[1] != before[1] && after[2] == "two",
        "{before:?} {after:?}"
    );

    // Its stages go with it.
    let info = shop.info(&tag);
    let (files, base_files) =
        (info["files"].as_array().unwrap(), shop.info(&base)["files"].to_string());
    let own =
        files.iter().filter(|file| ["edits", "disk"].iter().any(|role| file["role"] == *role));
    let own =
        own.map(|file| file["path"].as_str().unwrap()).find(|path| !base_files.contains(path));
    shop.delete(&[&tag]);
    warmfork_tests::eventually("its first step is gone", || !fs::exists(own.unwrap()).unwrap());
}

pub fn python_runs_as_the_recipes_user_with_its_modules(shop: &Workshop) {
    let (base, tag) = ((shop.python)(), shop.tag("as-user"));
    let recipe = format!(
        r#"base = "{base}"
user = "worker"
workdir = "/work"
preload = ["helper"]
start = "echo started >> /tmp/starts"
[env]
PATH = "/extra:${{PATH}}"
LEVEL = 3
[[step]]
run = "echo worker:x:4321:4321::/work:/bin/sh >> /etc/passwd"
[[step]]
copy = "helper.py"
to = "/work/"
user = "worker"
[[after_ready]]
run = "cp /tmp/starts /seen"
"#
    );
    let helper = "import os\nLEVEL = os.environ['LEVEL']\n";
    let folder = folder_with(&[
        ("warmfork.toml", &recipe),
        ("helper.py", helper),
        ("script.py", "print(__name__)"),
    ]);
    shop.build(&tag, &["-f", text(folder.path())]).ok();

    let sandbox = shop.api.fork_with(json!({"snapshot_tag": tag, "env": {"LEVEL": "4"}})).remove(0);
    let facts = "import os; os.getuid(), os.stat('helper.py').st_uid, os.getcwd(), helper.LEVEL, os.environ['LEVEL']";
    assert_eq!(sandbox.python(facts), "(4321, 4321, '/work', '3', '4')");
    assert_eq!(
        sandbox.sh("echo ${PATH%%/sbin*}; cat /seen /tmp/starts"),
        "/extra:/usr/local\nstarted\nstarted"
    );
    let script = folder.path().join("script.py");
    assert_eq!(shop.command(&["run", "--tag", &tag, text(&script)]).finish().ok(), "__main__\n");

    // Naming them again loads what a step has replaced.
    let (newer, change) = (shop.tag("reloaded"), "echo 'LEVEL = 50' > helper.py; rm /tmp/starts");
    let again = ["--preload", "helper", "--start", "echo started >> /tmp/starts"];
    shop.build(&newer, &[&["--base", &tag, "--run", change], &again[..]].concat()).ok();
    let facts = "helper.LEVEL, open('/tmp/starts').read()";
    assert_eq!(shop.api.fork(&newer).python(facts), r"(50, 'started\n')");
    drop(sandbox);
    shop.delete(&[&tag, &newer]);
}

pub fn rest_follows_equal_builds_which_run_once(shop: &Workshop) {
    let (base, tags) = (shop.busybox(), ["equal-a", "equal-b"].map(|name| shop.tag(name)));
    let start = |tag: &str, script: &str| {
        let recipe = format!("base = '{base}'\n[[step]]\nrun = '{script}'");
        let started = shop.api.post("/v1/builds", json!({"tag": tag, "recipe": recipe})).json(202);
        assert_fields!(started, {"tag": tag, "status": "running"});
        format!("/v1/builds/{}", started["id"].as_str().unwrap())
    };
    let follow = |path: &String| shop.api.get(&format!("{path}/log?follow=true")).text;
    let paths = tags.each_ref().map(|tag| start(tag, &format!("{DRAW} > /drawn; echo it ran")));
    let logs = paths.each_ref().map(follow);
    assert_eq!(logs.concat().matches("  | it ran").count(), 1, "{logs:?}");
    for (path, tag) in paths.iter().zip(&tags) {
        let build = shop.api.get(path).json(200);
        assert_fields!(build, {"status": "succeeded"});
        assert_fields!(build["snapshot"], {"tag": tag, "based_on": base, "rung": shop.rung});
    }
    let [a, b] = tags.each_ref().map(|tag| shop.api.fork(tag).sh("cat /drawn"));
    assert_eq!(a, b);

    let failed = start(&shop.tag("failed"), "echo oh no; exit 2");
    assert!(follow(&failed).contains("failed: cannot build"));
    assert_fields!(shop.api.get(&failed).json(200), {"status": "failed", "code": "build_failed"});

    // A line arrives while its step still runs.
    let endless = start(&shop.tag("endless"), "echo begun; sleep 6000");
    let stream = shop.api.begin("GET", &format!("{endless}/log?follow=true"), &[], "");
    let mut lines = BufReader::new(stream).lines().map(Result::unwrap);
    assert!(lines.any(|line| line == "  | begun"));
    assert_fields!(shop.api.get(&endless).json(200), {"status": "running"});
    assert_eq!(shop.api.delete(&endless).json(204), Value::Null);
    assert!(lines.any(|line| line == "cancelled"));
    assert_fields!(shop.api.get(&endless).json(200), {"status": "cancelled"});
    shop.delete(&[&tags[0], &tags[1]]);
}

pub fn a_build_killed_in_a_step_leaves_the_cache_whole(shop: &Workshop) {
    let (base, tag) = (shop.busybox(), shop.tag("killed"));
    // Any write to the image would change this.
    let stamp = || {
        let files = shop.info(&base)["files"].as_array().unwrap().clone();
        let time = |file: &Value| fs::metadata(file["path"].as_str().unwrap()).unwrap().modified();
        files.iter().filter(|file| file["role"] == "image").map(|it| time(it).unwrap()).next()
    };
    let (before, first) = (stamp().unwrap(), ["--base", &base, "--run", "echo whole > /first"]);
    let endless = "echo half > /first; sync; echo writing; while :; do cp /bin/busybox /junk; done";
    let mut command =
        shop.command(&[&["build", "--tag", &tag], &first[..], &["--run", endless]].concat());
    let mut doomed = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(doomed.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.ends_with("  | writing")));
    doomed.kill().unwrap();
    doomed.wait().unwrap();

    let second = shop.build(&tag, &first);
    assert!(second.stderr.contains("/first` (cached)") && second.status == Some(0), "{second:?}");
    assert_eq!(shop.api.fork(&tag).sh("test ! -e /junk; cat /first"), "whole");
    assert_eq!(stamp().unwrap(), before);
    shop.delete(&[&tag]);
}
