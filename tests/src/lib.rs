//! Drives the `warmfork` binary as a user would: by its command line, and over REST.

mod conversation;
mod daemon;
mod host;
mod http;
mod manual;
mod release;
mod sandbox;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub use conversation::Conversation;
pub use daemon::Daemon;
pub use host::{
    Footprint, children_of, idle_monitors, is_alive, limit_descriptors, memory_limit, parents,
    private_kib, servers, signal, stored_bytes, watch_growth,
};
pub use http::{Api, Reply, output_of};
pub use manual::{example, shell_with_warmfork};
pub use release::Release;
pub use sandbox::Sandbox;

pub const JSON: &str = "Content-Type: application/json";

pub fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run `cargo xtask test`"))
}

/// A new folder that other users can enter.
pub fn scratch() -> tempfile::TempDir {
    let open = std::os::unix::fs::PermissionsExt::from_mode(0o755);
    tempfile::Builder::new().permissions(open).tempdir_in(variable("WARMFORK_TEST_DIR")).unwrap()
}

/// `full` under `cargo xtask test --full`, and else `small`.
pub fn size<T>(small: T, full: T) -> T {
    if variable("WARMFORK_TEST_SIZE") == "full" { full } else { small }
}

/// A time limit that is this many seconds on real hardware.
pub fn scaled(seconds: u64) -> u64 {
    seconds * std::env::var("WARMFORK_TIME_SCALE").map_or(1, |scale| scale.parse().unwrap())
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(scaled(30));
    while !holds() {
        assert!(Instant::now() < deadline, "still not so: {what}");
        std::thread::sleep(Duration::from_millis(scaled(20)));
    }
}

/// The binary under test, on the data folder `data_dir`.
pub fn warmfork(data_dir: &Path, arguments: &[&str]) -> Command {
    let mut command = Command::new(PathBuf::from(variable("WARMFORK_BIN")));
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("FORKD_")) {
        command.env_remove(name);
    }
    for name in ["WARMFORK_URL", "WARMFORK_TOKEN", "WARMFORK_ENGINE", "WARMFORK_TAG", "RUST_LOG"] {
        command.env_remove(name);
    }
    command.env("WARMFORK_DATA_DIR", data_dir).args(arguments).stdin(Stdio::null());
    command
}

/// Runs another program, which must succeed, and returns what it printed.
#[track_caller]
pub fn tool(program: impl AsRef<OsStr>, arguments: &[&str]) -> String {
    Command::new(program).args(arguments).finish().ok()
}

#[derive(Debug)]
pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Its standard output, if it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, Some(0), "{}\n{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn fails(&self, status: i32, words: &[&str]) {
        assert_eq!(self.status, Some(status), "{self:?}");
        words
            .iter()
            .for_each(|word| assert!(self.stderr.contains(word), "no {word:?} in {self:?}"));
    }
}

pub trait Finish {
    fn finish(&mut self) -> Finished;
}

impl Finish for Command {
    fn finish(&mut self) -> Finished {
        let output = self.output().unwrap_or_else(|error| panic!("{self:?}: {error}"));
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Finished {
            status: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

/// Asserts that a JSON object has these fields with these values, among others.
#[macro_export]
macro_rules! assert_fields {
    ($object:expr, $($expected:tt)+) => {{
        let object: &serde_json::Value = &$object;
        for (name, value) in serde_json::json!($($expected)+).as_object().unwrap() {
            assert_eq!(object.get(name), Some(value), "{name} in {object}");
        }
    }};
}
