//! Many sandboxes, one after another and all at once.

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{Daemon, limit_descriptors, scratch, size};

use crate::churn::{Churn, a_crowd_answers};
use crate::recovery::Site;
use crate::{command, daemon, default_tag};

#[test]
fn churn_with_faults_leaves_nothing() {
    let folder = scratch();
    let daemon = Daemon::start(&mut command(folder.path()));
    let tag = &default_tag(&daemon, "forkserver");
    Churn { daemon: &daemon, data_dir: folder.path(), tag }.leaves_nothing(size(200, 5000));
}

#[test]
fn a_crowd_all_answers() {
    let daemon = daemon();
    a_crowd_answers(&daemon, &default_tag(&daemon, "forkserver"), size(50, 1000));
}

#[test]
fn a_soak_loses_and_leaks_nothing() {
    let folder = scratch();
    let tag = &default_tag(&Daemon::start(&mut command(folder.path())), "forkserver");
    crate::soak::run(&Site { data_dir: folder.path(), tag, is_microvm: false });
}

#[test]
fn as_many_as_the_limit_on_descriptors_admits_are_adopted() {
    let (folder, count) = (scratch(), size(48, 1000));
    let start = || {
        let mut command = command(folder.path());
        limit_descriptors(&mut command, 128 + 8 * count);
        Daemon::start(&mut command)
    };
    let mut daemon = start();
    let tag = default_tag(&daemon, "forkserver");
    let crowd = daemon.fork_many(&tag, count as usize);
    let one_more = daemon.post("/v1/sandboxes", json!({"snapshot_tag": tag}));
    one_more.refuses(429, "overloaded", "descriptors");
    for how in [Signal::KILL, Signal::TERM] {
        daemon.stop(how);
        daemon = start();
        for sandbox in &crowd {
            daemon.post(&format!("{}/ping", sandbox.path()), json!({})).json(200);
        }
    }
}
