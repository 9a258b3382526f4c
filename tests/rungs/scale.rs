//! Many sandboxes, one after another and all at once.

use serde_json::json;
use warmfork_tests::{Daemon, scratch, size};

use crate::churn::Churn;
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
    let request = json!({"snapshot_tag": default_tag(&daemon, "forkserver"), "n": size(50, 1000)});
    let crowd = daemon.fork_with(request);
    assert_eq!(daemon.get("/v1/sandboxes").json(200).as_array().unwrap().len(), size(50, 1000));
    for sandbox in &crowd {
        assert_eq!(sandbox.python("import os; os.uname().nodename"), format!("'{}'", sandbox.id()));
    }
}
