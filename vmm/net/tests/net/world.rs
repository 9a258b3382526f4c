//! The made-up host.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, thread};

use tempfile::TempDir;
use tokio::runtime::Runtime;
use warmfork_net::{Authority, Network, Networks, Policy};

use crate::guest::Guest;

pub const A: &str = "203.0.113.10";
pub const B: &str = "203.0.113.20";
pub const REFUSED: &str = "ECONNREFUSED";
pub const RESET: &str = "ECONNRESET";
const OUTSIDE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/clients/outside.py");
const QUERIES: &str = "OUTSIDE_QUERIES";

pub struct World {
    pub networks: Networks,
    pub authority: Arc<Authority>,
    pub runtime: Runtime,
    pub folder: TempDir,
}

pub fn outside(test: impl FnOnce(&World)) {
    outside_after("true", test);
}

/// Starts the calling test again on the made-up host, whose root first runs `setup`.
pub fn outside_after<T: FnOnce(&World)>(setup: &str, test: T) {
    if env::var_os(QUERIES).is_some() {
        return test(&World::new());
    }
    let closure = std::any::type_name::<T>();
    let name = closure.strip_prefix("net::").and_then(|it| it.strip_suffix("::{{closure}}"));
    for user in [None, Some("--plain-user")] {
        let mut command = Command::new("python3");
        command.args([OUTSIDE, "--setup", setup]).args(user).arg("--");
        command.arg(env::current_exe().unwrap()).args(["--exact", name.unwrap()]);
        let output = command.current_dir("/").output().unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success() && said.contains(" 1 passed"), "{user:?}: {said}");
    }
}

pub fn allow(rules: &[&str]) -> Policy {
    Policy { allow: rules.iter().map(|rule| rule.parse().unwrap()).collect(), ..Policy::default() }
}

/// For what happens in the background. It gives up only so that a fault does not hang the test.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    for _ in 0..3000 {
        if holds() {
            return;
        }
        thread::sleep(Duration::from_millis(20));
    }
    panic!("it never came to hold");
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl World {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let authority = Authority::open(folder.path()).unwrap();
        let roots = fs::read_to_string(env::var_os("SSL_CERT_FILE").unwrap()).unwrap();
        fs::write(folder.path().join("roots.pem"), roots + authority.certificate_pem()).unwrap();
        fs::write(folder.path().join("resolv.conf"), "nameserver 10.42.0.1\n").unwrap();
        let runtime = Runtime::new().unwrap();
        Self { networks: Networks::new(0), authority: authority.into(), runtime, folder }
    }

    pub fn network(&self, policy: Policy) -> Network {
        self.runtime.block_on(self.networks.take(policy, self.authority.clone())).unwrap()
    }

    /// A sandbox without a VM.
    pub fn sandbox(&self, policy: Policy) -> (Network, Guest) {
        let (network, guest) = (self.network(policy), Guest::start(self));
        self.runtime.block_on(network.join(guest.pidfd())).unwrap();
        (network, guest)
    }

    /// The names that the host's resolver has been asked for.
    pub fn queries(&self) -> Vec<String> {
        let log = fs::read_to_string(env::var_os(QUERIES).unwrap()).unwrap();
        log.lines().map(Into::into).collect()
    }
}
