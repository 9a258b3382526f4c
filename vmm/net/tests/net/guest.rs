//! Python in a network namespace of its own, with the functions of `guest.py`.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Arc;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use serde_json::Value;
use tokio::sync::Mutex;
use warmfork_net::Network;

use crate::world::World;

const PYTHON: [&str; 4] = ["python3", "-I", "-c", include_str!("guest.py")];

pub struct Guest {
    process: Child,
    replies: BufReader<ChildStdout>,
    pidfd: OwnedFd,
}

impl Guest {
    /// As on the rungs without a VM, its user namespace lies below the owner of its network.
    pub fn start(world: &World) -> Self {
        Self::confined(world, &["unshare", "--user"])
    }

    /// One on the host itself, to show what can be reached from there.
    pub fn on_host() -> Self {
        Self::spawn(Command::new(PYTHON[0]).args(&PYTHON[1..]))
    }

    /// One that pumps its own frames, as a microVM does.
    pub fn with_agent(world: &World) -> (Self, Cable) {
        let (near, far) = UnixStream::pair().unwrap();
        fcntl_setfd(&far, FdFlags::empty()).unwrap();
        let mut guest = Self::confined(world, &[]);
        guest.eval(&format!("plug({})", far.as_raw_fd()));
        (guest, Cable { end: Mutex::new(asynchronous(world, near)).into(), task: None })
    }

    fn confined(world: &World, wrapper: &[&str]) -> Self {
        let script = r#"mount --bind resolv.conf /etc/resolv.conf; exec "$@""#;
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net", "--mount", "sh", "-ec", script, "sh"]);
        command.args(wrapper).args(PYTHON).current_dir(&world.folder);
        Self::spawn(command.env("SSL_CERT_FILE", "roots.pem"))
    }

    fn spawn(command: &mut Command) -> Self {
        // Root's own Python may be where no other user can read it.
        command.env("PATH", "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin");
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let pidfd = pidfd_open(Pid::from_child(&process), PidfdFlags::empty()).unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut guest = Self { process, replies, pidfd };
        guest.eval("'ready'");
        guest
    }

    pub fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// The value of the last expression, "ok" for an object, or the name of an `OSError`.
    #[track_caller]
    pub fn eval(&mut self, code: &str) -> Value {
        writeln!(self.process.stdin.as_ref().unwrap(), "{}", Value::from(code)).unwrap();
        let mut reply = String::new();
        self.replies.read_line(&mut reply).unwrap();
        assert!(!reply.is_empty(), "the guest died of {code}");
        serde_json::from_str(&reply).unwrap()
    }

    #[track_caller]
    pub fn expect(&mut self, code: &str, value: impl Into<Value>) {
        assert_eq!(self.eval(code), value.into(), "{code}");
    }

    #[track_caller]
    pub fn dials(&mut self, host: &str, port: u16, outcome: &str) {
        self.expect(&format!("dial('{host}', {port})"), outcome);
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A guest's stream of frames, which can be moved while it is idle.
pub struct Cable {
    end: Arc<Mutex<tokio::net::UnixStream>>,
    task: Option<tokio::task::JoinHandle<()>>,
}

impl Cable {
    pub fn plug_into(&mut self, world: &World, network: &Network) {
        self.task.take().inspect(|task| task.abort());
        let mut end = self.end.clone().blocking_lock_owned();
        let mut near = asynchronous(world, raw_link(world, network));
        self.task = Some(world.runtime.spawn(async move {
            let _ = tokio::io::copy_bidirectional(&mut *end, &mut near).await;
        }));
    }
}

/// The guest's end of a new stream that `network` carries.
pub fn raw_link(world: &World, network: &Network) -> UnixStream {
    let (near, far) = UnixStream::pair().unwrap();
    network.carry(asynchronous(world, far));
    near
}

fn asynchronous(world: &World, stream: UnixStream) -> tokio::net::UnixStream {
    let _entered = world.runtime.enter();
    stream.set_nonblocking(true).unwrap();
    tokio::net::UnixStream::from_std(stream).unwrap()
}
