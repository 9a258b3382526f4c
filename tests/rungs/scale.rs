//! Many sandboxes, one after another and all at once.

use warmfork_tests::{Daemon, scratch, size};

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
