//! The command line, with real guests.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use warmfork_tests::{Finish, Release, assert_fields, scratch, size, warmfork};

use crate::world::{World, assert_all_differ, bare_rootfs, firecracker, skip_unless, text};

pub fn run_prints_each_childs_answer(world: &World) {
    world.python();
    let (before, count) = (world.footprint(), size(3, 8));
    let code = "import os; print(os.uname().nodename, end=' '); np.random.random()";
    let answers = world.warmfork(&["run", "-n", &count.to_string(), "-c", code]).finish().ok();
    assert_eq!(answers.lines().count(), count);
    for field in 0..2 {
        assert_all_differ(answers.lines().map(|line| line.split(' ').nth(field).unwrap()));
    }
    let replies = world.warmfork(&["run", "--json", "--", "echo", "hi"]).finish().ok();
    assert_fields!(serde_json::from_str::<Value>(&replies).unwrap()[0], {"stdout": "hi\n", "exit_code": 0});
    world.assert_nothing_since(&before);
}

pub fn run_passes_on_the_exit_status(world: &World) {
    let (tag, folder) = (world.python(), scratch());
    let run = |arguments: &[&str]| world.warmfork(&["run", "--tag", &tag]).args(arguments).finish();
    run(&["--", "sh", "-c", "echo oops >&2; exit 7"]).fails(7, &["oops"]);
    run(&["--", "nonesuch"]).fails(127, &["nonesuch"]);
    run(&["-c", "raise SystemExit(3)"]).fails(3, &[]);
    run(&["--timeout", "1", "-c", "while True: pass"]).fails(124, &["time limit"]);

    let late = "import atexit, threading; atexit.register(print, 'bye'); threading.Timer(0.5, print, ['late']).start()";
    assert_eq!(run(&["-c", late]).ok(), "late\nbye\n");

    // As a Windows editor saves it.
    let script = folder.path().join("script.py");
    std::fs::write(
        &script,
        "\u{feff}if __name__ == '__main__':\r\n    print('é')\r\n    1 / 0\r\n",
    )
    .unwrap();
    let failed = run(&[text(&script)]);
    failed.fails(1, &["script.py\", line 3", "1 / 0", "ZeroDivisionError"]);
    assert_eq!(failed.stdout, "é\n");
}

pub fn ctrl_c_leaves_nothing_behind(world: &World) {
    world.python();
    let before = world.footprint();
    let running = ["run", "-c", "print('ready'); __import__('time').sleep(6000)"];
    let building = ["build", "--no-cache", "--tag", "interrupted"];
    for (arguments, cue) in [(&running[..], "ready"), (&building[..], "booting")] {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut command = world.warmfork(arguments);
        command.process_group(0).stdout(writer.try_clone().unwrap()).stderr(Stdio::from(writer));
        let mut process = command.spawn().unwrap();
        drop(command);
        let mut lines = BufReader::new(reader).lines();
        assert!(lines.any(|line| line.unwrap().contains(cue)), "{arguments:?} never said {cue}");
        assert!(!world.footprint().since(&before).is_empty());
        // A terminal signals the whole group.
        kill_process_group(Pid::from_child(&process), Signal::INT).unwrap();
        assert_eq!(process.wait().unwrap().code(), Some(130));
        world.assert_nothing_since(&before);
    }
}

pub fn build_adds_packages_and_preloads(world: &World) {
    let tag = world.small();
    assert_fields!(world.info(&tag), {"memory_mib": 256, "vcpus": 1, "preload": ["ssl", "xml.dom"], "engine": world.engine});
    let sandbox = world.daemon().fork(&tag);
    assert_eq!(sandbox.sh("echo '[6]' | jq '.[0] * 7'; nproc"), "42\n1");
    assert_eq!(sandbox.python("xml.dom.__name__"), "'xml.dom'");
    assert_fields!(world.sandbox().exec(&["jq"]), {"outcome": "not_started"});
    world.warmfork(&["build", "--tag", &tag]).finish().fails(1, &[&tag, "already exists"]);
}

pub fn commands_drive_a_daemon(world: &World) {
    let children = world.daemon().fork_many(&world.python(), 2);
    let (id, other) = (children[0].id(), children[1].id());
    let command = |arguments: &[&str]| {
        world.warmfork(arguments).env("FORKD_URL", world.daemon().url()).finish()
    };
    let listed: Value = serde_json::from_str(&command(&["ls", "--json"]).ok()).unwrap();
    assert_eq!(listed, json!([children[0].info, children[1].info]));
    assert!(command(&["ls"]).ok().lines().nth(1).unwrap().starts_with(id));
    assert_eq!(command(&["exec", id, "--", "echo", "-n", "hi"]).ok(), "hi");
    command(&["exec", id, "--", "sh", "-c", "kill -9 $$"]).fails(137, &["signal 9"]);
    assert_eq!(command(&["eval", id, "x = 6; print('set')"]).ok(), "set\n");
    assert_eq!(command(&["eval", id, "x * 7"]).ok(), "42\n");
    command(&["eval", other, "x"]).fails(1, &["NameError"]);
    command(&["kill", "../snapshots/x", id]).fails(1, &["sandbox ../snapshots/x not found"]);
    assert_eq!(command(&["kill", "--all"]).ok(), format!("{other}\n"));

    let tag = world.daemon().fork(&world.small()).branch();
    assert!(world.warmfork(&["snapshots"]).finish().ok().contains(&tag));
    assert_eq!(world.warmfork(&["rmi", &tag]).finish().ok(), format!("{tag}\n"));
    assert!(!command(&["snapshots", "--json"]).ok().contains(&tag));
}

pub fn setup_installs_a_firecracker_that_works(world: &World) {
    skip_unless(firecracker().is_some(), "there is no Firecracker to serve");
    let (folder, tag) = (scratch(), world.small());
    let data_dir = folder.path().join("data");
    let release = Release::serve(&firecracker().unwrap());
    let command = |arguments: &[&str]| {
        warmfork(&data_dir, arguments).env("PATH", "").env_remove("WARMFORK_FIRECRACKER").finish()
    };
    let installed =
        command(&["setup", "firecracker", "--url", &release.url, "--sha256", &release.sha256]).ok();
    assert!(command(&["doctor"]).stdout.contains(installed.trim()));
    if world.engine == "firecracker" {
        world.copy_snapshot(&tag, &folder.path().join("copy"));
        std::fs::rename(data_dir.join("bin"), folder.path().join("copy/bin")).unwrap();
        let copy = folder.path().join("copy");
        assert_eq!(
            command(&["--data-dir", text(&copy), "run", "--tag", &tag, "-c", "6 * 7"]).ok(),
            "42\n"
        );
    }
}

/// The later release is this one, with another number written into it.
pub fn an_older_firecracker_is_kept_for_its_snapshots(world: &World) {
    skip_unless(world.engine == "firecracker", "the built-in engine comes with warmfork");
    let (folder, tag) = (scratch(), crate::workers::busybox(world));
    let (data_dir, later) = (folder.path().join("data"), folder.path().join("later"));
    world.copy_snapshot(&tag, &data_dir);
    let version = world.info(&tag)["engine_version"].as_str().unwrap().to_owned();
    let renumber = format!("s/{}/9{}/g", version.replace('.', "[.]"), &version[1..]);
    std::fs::copy(firecracker().unwrap(), &later).unwrap();
    warmfork_tests::tool("env", &["LC_ALL=C", "sed", "-i", &renumber, text(&later)]);
    let command = |arguments: &[&str]| {
        warmfork(&data_dir, arguments).env_remove("WARMFORK_FIRECRACKER").finish()
    };
    for release in [&firecracker().unwrap(), &later].map(|it| Release::serve(it)) {
        command(&["setup", "firecracker", "--url", &release.url, "--sha256", &release.sha256]).ok();
    }
    let run = ["run", "--tag", &tag, "--", "echo", "kept"];
    assert_eq!(command(&run).ok(), "kept\n");
    std::fs::remove_file(data_dir.join(format!("bin/firecracker-{version}"))).unwrap();
    command(&run)
        .fails(125, &[&format!("needs Firecracker {version}"), "has 9.", "keep that release"]);
}

pub fn a_build_needs_no_word_from_the_console(world: &World) {
    let (folder, tag) = (scratch(), world.tag("unheard"));
    let rootfs = bare_rootfs(folder.path(), &["/usr/bin/cat"]);
    let mut build = world.warmfork(&["build", "--tag", &tag, "--rootfs", text(&rootfs)]);
    build.args(["--memory", "128", "--vcpus", "1", "--kernel-arg", "console=tty0"]).finish().ok();
    let consoles = world.daemon().fork(&tag).exec(&["cat", "/sys/class/tty/console/active"]);
    assert_fields!(consoles, {"stdout": "ttyS0 tty0\n"});
    world.delete_snapshots(&[&tag]);
}

pub fn selftest_passes_and_leaves_nothing(world: &World) {
    let (tag, before) = (world.python(), world.footprint());
    let report = world.warmfork(&["selftest", "--tag", &tag]).finish().ok();
    print!("{report}");
    assert!(report.contains(world.engine) && report.matches("\nok ").count() == 4, "{report}");
    assert!(!world.warmfork(&["snapshots"]).finish().ok().contains("selftest"));
    world.await_nothing_since(&before);

    let bare = crate::workers::busybox(world);
    let failed = world.warmfork(&["selftest", "--json", "--tag", &bare]).finish();
    assert!(failed.status == Some(1) && failed.stdout.contains("no Python"), "{failed:?}");
}

pub fn bench_measures_this_host(world: &World) {
    let (folder, fan) = (warmfork_tests::scratch(), warmfork_tests::size("fan25", "fan100"));
    let mut bench = world.warmfork(&[
        "bench",
        "--json",
        "--engines",
        world.engine,
        "--measures",
        fan,
        "--measures",
        "first",
    ]);
    // Its own daemons must not take an operator's settings.
    bench.arg("--data-parent").arg(folder.path()).env("WARMFORK_TOKEN_FILE", "/nowhere");
    let report: serde_json::Value = serde_json::from_str(&bench.finish().ok()).unwrap();
    assert!(report["figures"][fan][world.engine]["median"].as_f64().unwrap() > 0.0, "{report}");
    let median = |figure: &str| report["figures"][figure][world.engine]["median"].as_f64().unwrap();
    assert!(0.0 < median("restore") && median("restore") < median("first"), "{report}");
    assert!(median("firstcold") > 0.0, "{report}");
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);

    let limit = std::process::Command::new("sh").args(["-c", "ulimit -n"]).output().unwrap().stdout;
    let peer = ["--peer-url", "http://127.0.0.1:1", "--peer-tag", "none", "--peer-start"];
    let mut bench = world.warmfork(&["bench", "--engines", world.engine]);
    bench.args(peer).arg("echo the peer may open $(ulimit -n); false");
    bench.finish().fails(1, &[&format!("the peer may open {}", String::from_utf8_lossy(&limit))]);
}
