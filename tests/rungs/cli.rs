//! The command line, on a host without KVM.

use serde_json::Value;
use warmfork_tests::{Finish, Finished, assert_fields, parents, scratch, warmfork};

use crate::{daemon, shared_data_dir};

fn run(arguments: &[&str]) -> Finished {
    warmfork(&shared_data_dir(), arguments).env("WARMFORK_MIN_ISOLATION", "process").finish()
}

#[test]
fn run_takes_the_cheapest_rung_and_behaves_alike_on_each() {
    let rung_of = |arguments: &[&str]| {
        serde_json::from_str::<Value>(&run(&[&["run", "--json"], arguments].concat()).ok()).unwrap()
            [0]["rung"]
            .clone()
    };
    assert_eq!(rung_of(&["-c", "print(6*7)"]), "monty");
    assert_eq!(rung_of(&["-c", "class A: pass"]), "wasm");
    assert_eq!(rung_of(&["-c", "np.pi"]), "forkserver");
    assert_eq!(rung_of(&["--min-isolation", "container", "-c", "1"]), "container");
    for rung in ["monty", "wasm", "forkserver", "container"] {
        assert_eq!(
            run(&["run", "--rung", rung, "-n", "2", "-c", "print(6*7); 'last'"]).ok(),
            "42\n'last'\n".repeat(2)
        );
        run(&["run", "--rung", rung, "-c", "1 / 0"]).fails(1, &["Traceback", "ZeroDivisionError"]);
        run(&["run", "--rung", rung, "--timeout", "1", "-c", "while True: pass"])
            .fails(124, &["TimeoutError"]);
    }
    // Two rungs pass this on, and what they printed is not shown.
    assert_eq!(
        run(&["run", "-c", "print('once'); print(open('/etc/passwd').read(4))"]).ok(),
        "once\nroot\n"
    );
    assert_eq!(run(&["run", "--", "sh", "-c", "exit 3"]).status, Some(3));
    run(&["run", "--rung", "wasm", "--", "true"]).fails(125, &["only code given with -c"]);
    run(&["build", "--tag", "t", "--rung", "monty"]).fails(1, &["has no snapshots"]);
}

#[test]
fn run_leaves_no_parent_behind() {
    let folder = scratch();
    for code in ["1", "np.pi"] {
        warmfork(folder.path(), &["run", "--min-isolation", "process", "-c", code]).finish().ok();
        assert_eq!(parents(folder.path()), []);
    }
}

#[test]
fn doctor_says_how_each_rung_stands() {
    let folder = scratch();
    let mut doctor = warmfork(folder.path(), &["doctor", "--json", "--min-isolation", "process"]);
    let report: Value =
        serde_json::from_str(&doctor.env("WARMFORK_OCI_RUNTIME", "/no/crun").finish().ok())
            .unwrap();
    let check = report["checks"]
        .as_array()
        .unwrap()
        .iter()
        .find(|check| check["name"] == "warm_fork")
        .unwrap();
    assert_fields!(check, {"status": "ok", "remediation": null});
    for (rung, rank) in [("monty", 0), ("wasm", 10), ("forkserver", 15)] {
        assert_fields!(check["data"]["rungs"][rung], {"available": true, "isolated": true, "warm_fork": true, "rank": rank});
    }
    let reason = check["data"]["rungs"]["container"]["reason"].as_str().unwrap();
    assert!(reason.contains("/no/crun") && reason.contains("Fix:"), "{reason}");
    if check["data"]["rungs"]["microvm"]["available"] == false {
        let mut doctor = warmfork(folder.path(), &["doctor", "--min-isolation", "container"]);
        let report = doctor.env("WARMFORK_OCI_RUNTIME", "/no/crun").finish();
        assert!(
            report.status == Some(1) && report.stdout.contains("warn  warm_fork"),
            "{report:?}"
        );
    }
}

#[test]
fn the_operators_verbs_drive_a_daemon() {
    let daemon = daemon();
    let verb = |arguments: &[&str]| run(&[arguments, &["--url", &daemon.url()]].concat()).ok();
    assert_eq!(
        [verb(&["warm", "monty"]), verb(&["warm", "monty"])],
        ["monty is warm\n", "monty was warm already\n"]
    );
    assert!(verb(&["status"]).starts_with(
        "monty       available, warm parents: 1\nwasm        available, warm parents: 0\n"
    ));
    assert!(verb(&["reap"]).starts_with("parents closed: 0, "));
}

#[test]
fn doctor_names_a_route_in_the_guests_subnet() {
    let (folder, mut command) = (warmfork_tests::scratch(), std::process::Command::new("python3"));
    command.args(["clients/outside.py", "--setup", "ip route add 10.42.0.0/16 dev lo", "--"]);
    command.arg(warmfork_tests::variable("WARMFORK_BIN")).args(["doctor", "--data-dir"]);
    let report = command.arg(folder.path()).finish().ok();
    assert!(report.contains("overlaps the route to 10.42.0.0/16"), "{report}");
}
