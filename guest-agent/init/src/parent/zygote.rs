//! The Python process that runs `zygote.py`.

use std::fs::{self, File};
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::io::retry_on_intr;
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use seccompiler::BpfProgram;
use warmfork_protocol::{Channel, Status};

use crate::boot::AGENT_DIR;
use crate::environment::Surroundings;
use crate::lane::{self, Lane};
use crate::output::OutputPipes;
use crate::runner;

/// Descriptors: the agent's pidfd, the pipe for notices, and the runner's first five.
const FORK: u8 = 10;
/// Descriptor: where the copy takes its orders from.
const LAYER: u8 = 11;

pub struct Zygote(Channel);

/// A runner that is confined, and has run nothing yet.
pub struct Forked {
    pub pid: Pid,
    /// The zygote stays its parent, and writes here when it ends.
    pub notices: OwnedFd,
    pub pipes: OutputPipes,
    pub lanes: [Lane; 2],
}

impl Zygote {
    /// Each of its runners installs `filter`.
    pub fn spawn(filter: &BpfProgram, surroundings: &Surroundings) -> io::Result<Self> {
        let (python, script) = (runner::install(surroundings)?, format!("{AGENT_DIR}/zygote.py"));
        fs::write(&script, include_str!("../python/zygote.py"))?;
        let bytes = filter.iter().flat_map(|it| {
            [&it.code.to_ne_bytes()[..], &[it.jt, it.jf], &it.k.to_ne_bytes()].concat()
        });
        fs::write(format!("{AGENT_DIR}/filter.bpf"), bytes.collect::<Vec<_>>())?;
        let (orders, far_end) = Channel::pair()?;
        let Surroundings { variables, workdir, .. } = surroundings;
        let mut command = Command::new(python);
        command.args([&script, workdir]).stdin(far_end.as_fd().try_clone_to_owned()?);
        // Only a sandbox can make a working directory that the image lacks.
        command.current_dir(if Path::new(workdir).is_dir() { workdir } else { "/" });
        command.env_clear().envs(variables);
        let heed_children = || {
            super::set_child_signal(libc::SIG_DFL);
            Ok(())
        };
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(heed_children) };
        // Waiting for a child that failed to start needs it to be there.
        super::set_child_signal(libc::SIG_DFL);
        let spawned = command.spawn();
        super::set_child_signal(libc::SIG_IGN);
        spawned.map(|_| Self(orders))
    }

    pub fn warm(&self, preload: &[String]) -> Result<Status> {
        let mut reply = vec![0; 64 << 10];
        let stopped = "the Python interpreter stopped";
        self.order(lane::WARM, preload, &[]).context(stopped)?;
        let length = retry_on_intr(|| rustix::io::read(&self.0, &mut reply)).context(stopped)?;
        let message = lane::take_message(&mut &reply[..length]).map_err(|fault| anyhow!(fault))?;
        match message.context(stopped)? {
            failure if failure.kind == lane::RAISED => {
                bail!("{}: {}", failure.text(0), failure.text(1))
            }
            done => Ok(done.status()),
        }
    }

    pub fn layer(&self) -> io::Result<Self> {
        let (orders, far_end) = Channel::pair()?;
        self.order(LAYER, &[], &[far_end.as_fd()]).map(|()| Self(orders))
    }

    /// Forks it into the namespaces of this process, which is alone in them.
    pub fn fork(&self) -> Result<Forked> {
        let (notices, notifier) = pipe_with(PipeFlags::CLOEXEC)?;
        let (pipes, [stdout, stderr]) = OutputPipes::new()?;
        let ((main, main_end), (side, side_end)) = (Lane::new()?, Lane::new()?);
        let (agent, stdin) =
            (pidfd_open(Pid::INIT, PidfdFlags::empty())?, File::open("/dev/null")?);
        let files = [agent, notifier, stdin.into(), stdout, stderr, main_end, side_end];
        self.order(FORK, &[], &files.each_ref().map(AsFd::as_fd))?;
        drop(files);
        // It says that it is confined with one byte. A notice of its end is longer.
        let said = retry_on_intr(|| rustix::io::read(&notices, &mut [0; 16]))?;
        ensure!(said == 1, "the warm interpreter could not be forked and confined");
        let pid = Pid::from_raw(2).context("2 is a pid")?;
        Ok(Forked { pid, notices, pipes, lanes: [main, side] })
    }

    fn order(&self, kind: u8, fields: &[String], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut message = Vec::new();
        lane::encode(&mut message, kind, 0, fields);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(8))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(files));
        let parts = [IoSlice::new(&message)];
        retry_on_intr(|| net::sendmsg(&self.0, &parts, &mut ancillary, SendFlags::NOSIGNAL))?;
        Ok(())
    }
}

impl AsFd for Zygote {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
