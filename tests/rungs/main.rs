//! The four lower rungs, the router and what stands on them. These run on a host without KVM.

#[path = "../building/mod.rs"]
mod building;
#[path = "../churn/mod.rs"]
mod churn;
#[path = "../conformance/mod.rs"]
mod conformance;
#[path = "../recovery/mod.rs"]
mod recovery;
#[path = "../soak/mod.rs"]
mod soak;
#[path = "../working/mod.rs"]
mod working;

mod builds;
mod cli;
mod clients;
mod kv;
mod library;
mod lifetimes;
mod manual;
mod observing;
mod operator;
mod page;
mod routing;
mod sandboxes;
mod scale;
mod sdks;
mod tenants;
mod walls;

use std::path::PathBuf;
use std::process::Command;

use conformance::{SECRET_VARIABLE, Subject};
use warmfork_tests::{Daemon, variable};

const LINUX_RUNGS: [&str; 2] = ["forkserver", "container"];

/// One for all the tests, so that the default image is imported once.
fn shared_data_dir() -> PathBuf {
    PathBuf::from(variable("WARMFORK_TEST_DIR")).join("rungs")
}

fn command(data_dir: &std::path::Path) -> Command {
    let mut command = Daemon::command(data_dir);
    command.env("WARMFORK_MIN_ISOLATION", "process").env(SECRET_VARIABLE.0, SECRET_VARIABLE.1);
    command
}

fn daemon() -> Daemon {
    Daemon::start(&mut command(&shared_data_dir()))
}

/// Builds a rung's default snapshot, unless another test has.
fn default_tag(daemon: &Daemon, rung: &str) -> String {
    daemon.post("/graph/sandbox", serde_json::json!({"action": "warm", "rung": rung})).json(200);
    format!("default-{rung}")
}

macro_rules! on_rung {
    ($rung:ident, $($module:ident::$test:ident,)+) => {
        mod $rung {
            $(#[test]
            fn $test() {
                let daemon = crate::daemon();
                crate::conformance::$module::$test(&crate::Subject { api: &daemon, rung: stringify!($rung), tag: None });
            })+
        }
    };
}

conformance_tests!(on_rung, monty);
conformance_tests!(on_rung, wasm);
conformance_tests!(on_rung, forkserver);
conformance_tests!(on_rung, container);

macro_rules! in_workshop {
    ($rung:ident, $($module:ident::$test:ident,)+) => {
        mod $rung {
            $(#[test]
            fn $test() {
                let (daemon, rung) = (crate::daemon(), stringify!($rung));
                let (data_dir, python) = (&crate::shared_data_dir(), &|| crate::default_tag(&daemon, rung));
                super::suite::$module::$test(&crate::building::Workshop { api: &daemon, data_dir, rung, engine: None, python });
            })+
        }
    };
}

mod built_on {
    use crate::building as suite;

    crate::building_tests!(in_workshop, forkserver);
    crate::building_tests!(in_workshop, container);
}

mod working_on {
    use crate::working as suite;

    crate::working_tests!(in_workshop, forkserver);
    crate::working_tests!(in_workshop, container);
}

macro_rules! at_site {
    ($rung:ident, $($module:ident::$test:ident,)+) => {
        mod $rung {
            $(#[test]
            fn $test() {
                let folder = warmfork_tests::scratch();
                let tag = &crate::default_tag(&crate::Daemon::start(&mut crate::command(folder.path())), stringify!($rung));
                crate::recovery::$module::$test(&crate::recovery::Site { data_dir: folder.path(), tag, is_microvm: false });
            })+
        }
    };
}

mod recovery_on {
    crate::recovery_tests!(at_site, forkserver);
    crate::recovery_tests!(at_site, container);
}
