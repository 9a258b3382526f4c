//! A sandbox's background processes. The guest keeps them, so they live through branches and pauses.

use std::ops::Range;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::Signal;
use warmfork_protocol::{
    Input, MAX_KEPT_BYTES, MAX_PIECE_BYTES, MAX_PROCESSES, Piece, ProcessOrder, ProcessState,
    Reply, Request, Setting, Start, Window,
};

use super::Sandbox;
use crate::error::check_range;
use crate::execution::{MAX_TIMEOUT, check_command};
use crate::guest::wrong_answer;
use crate::{Error, ErrorCode, Outcome, Stream};

/// The longest that the guest holds a question, whose asker may have left.
const LONGEST_WATCH: Duration = Duration::from_secs(20);

/// A background process to start. It runs as a [`crate::Exec`] does, but has no time limit.
#[derive(Debug, Clone)]
pub struct Spawn(Start);

impl Spawn {
    /// A program and its arguments.
    pub fn new(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let (argv, setting) = (argv.into_iter().map(Into::into).collect(), Setting::default());
        let (input, kept_bytes) = (Input::Empty, 1 << 20);
        Self(Start { argv, setting, input, timeout: None, kept_bytes, holds_output: false })
    }

    /// Sets a variable, over the sandbox's and the image's.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.setting.env.insert(name.into(), value.into());
        self
    }

    /// See [`crate::Exec::user`].
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.0.setting.user = Some(user.into());
        self
    }

    /// See [`crate::Exec::workdir`].
    pub fn workdir(mut self, workdir: impl Into<String>) -> Self {
        self.0.setting.workdir = Some(workdir.into());
        self
    }

    /// Keeps its standard input open, for [`Process::write`].
    pub fn open_stdin(self) -> Self {
        Self(Start { input: Input::Open, ..self.0 })
    }

    /// Gives it a terminal, which is its input and all its output.
    pub fn terminal(self, rows: u16, columns: u16) -> Self {
        Self(Start { input: Input::Terminal(Window { rows, columns }), ..self.0 })
    }

    /// Kills all that it started, after this long.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(Start { timeout: Some(timeout.min(MAX_TIMEOUT)), ..self.0 })
    }

    /// How much of the end of its output is kept, up to 16 MiB. The default is 1 MiB.
    pub fn output_bytes(self, bytes: usize) -> Self {
        Self(Start { kept_bytes: bytes.try_into().unwrap_or(u32::MAX), ..self.0 })
    }

    /// Drops no output that has not been read. As at a pipe, it waits while too much is unread.
    pub fn hold_output(self, holds_output: bool) -> Self {
        Self(Start { holds_output, ..self.0 })
    }
}

/// A handle to a background process.
#[derive(Debug, Clone)]
pub struct Process {
    sandbox: Sandbox,
    id: u64,
}

/// How a background process stands.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ProcessInfo {
    /// For [`Sandbox::process`].
    pub id: u64,
    /// Its number in the guest.
    pub pid: u32,
    /// The first 2 KiB of its program and arguments.
    pub argv: Vec<String>,
    /// Whether it has a terminal.
    pub has_terminal: bool,
    /// `None` while it runs.
    pub outcome: Option<Outcome>,
    /// The CPU time that it has used.
    pub cpu_time: Duration,
    /// The offsets of the output that is kept. They count the bytes of both streams.
    pub output: Range<u64>,
}

/// Some of a background process's output.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// Where it was written.
    pub stream: Stream,
    /// That of its first byte.
    pub offset: u64,
    /// What was written.
    pub bytes: Vec<u8>,
}

impl Sandbox {
    /// Starts a process in the background.
    pub async fn spawn(&self, Spawn(start): Spawn) -> Result<ProcessInfo, Error> {
        check_command(&start.argv, &start.setting)?;
        check_range("the output limit", start.kept_bytes as usize, 0..=MAX_KEPT_BYTES)?;
        match self.call().await?.ask(Request::Start(start), Duration::ZERO).await? {
            Reply::Progress(state, _) => Ok(ProcessInfo::of(state)),
            Reply::Refused(errno, _) if errno == Errno::AGAIN.raw_os_error() => {
                let message =
                    format!("sandbox {} has {MAX_PROCESSES} processes running", self.id());
                Err(Error::new(ErrorCode::TooManyCalls, message))
            }
            Reply::Refused(_, reason) => Err(Error::new(ErrorCode::NotStarted, reason)),
            _ => Err(garbled()),
        }
    }

    /// Its background processes, by id, those that have ended included.
    pub async fn processes(&self) -> Result<Vec<ProcessInfo>, Error> {
        match self.call().await?.ask(Request::ListProcesses, Duration::ZERO).await? {
            Reply::Processes(states, _) => Ok(states.into_iter().map(ProcessInfo::of).collect()),
            _ => Err(garbled()),
        }
    }

    /// A handle to the process with this id, which is looked for only when it is used.
    pub fn process(&self, id: u64) -> Process {
        Process { sandbox: self.clone(), id }
    }
}

impl Process {
    /// How it stands, once it has ended or `limit` has passed.
    pub async fn wait(&self, limit: Duration) -> Result<ProcessInfo, Error> {
        Ok(self.watch(None, limit).await?.0)
    }

    /// Some of the output that is kept from `offset` on, and how it stands. Waits up to `limit` for
    /// any, or for its end. For 5 s after a read that may wait, what follows is not dropped.
    pub async fn read(
        &self,
        offset: u64,
        limit: Duration,
    ) -> Result<(ProcessInfo, Vec<Output>), Error> {
        self.watch(Some(offset), limit).await
    }

    /// Writes to its input, and waits until that has taken it.
    pub async fn write(&self, bytes: &[u8]) -> Result<(), Error> {
        for piece in bytes.chunks(MAX_PIECE_BYTES) {
            self.order(ProcessOrder::Write(piece.into()), MAX_TIMEOUT).await?;
        }
        Ok(())
    }

    /// Ends its input. To a terminal, this types Ctrl-D.
    pub async fn close_stdin(&self) -> Result<(), Error> {
        self.order(ProcessOrder::CloseInput, MAX_TIMEOUT).await.map(drop)
    }

    /// Sends a signal to its process group. `SIGKILL` reaches all that it started.
    pub async fn signal(&self, number: i32) -> Result<(), Error> {
        Signal::from_named_raw(number)
            .ok_or_else(|| Error::invalid(format!("{number} is not a signal from 1 to 31")))?;
        self.order(ProcessOrder::Signal(number), Duration::ZERO).await.map(drop)
    }

    /// Changes the size of its terminal.
    pub async fn resize(&self, rows: u16, columns: u16) -> Result<(), Error> {
        self.order(ProcessOrder::Resize(Window { rows, columns }), Duration::ZERO).await.map(drop)
    }

    /// Kills all that it started, and forgets it.
    pub async fn delete(&self) -> Result<(), Error> {
        self.order(ProcessOrder::Forget, Duration::ZERO).await.map(drop)
    }

    async fn watch(
        &self,
        offset: Option<u64>,
        mut limit: Duration,
    ) -> Result<(ProcessInfo, Vec<Output>), Error> {
        loop {
            let wait = limit.min(LONGEST_WATCH);
            limit -= wait;
            let reply = self.order(ProcessOrder::Watch { offset, wait }, wait).await?;
            let Reply::Progress(state, pieces) = reply else { return Err(garbled()) };
            if limit.is_zero() || state.ending.is_some() || !pieces.is_empty() {
                return Ok((ProcessInfo::of(state), pieces.into_iter().map(Output::of).collect()));
            }
        }
    }

    async fn order(&self, order: ProcessOrder, wait: Duration) -> Result<Reply, Error> {
        let reply = self.sandbox.call().await?.ask(Request::Process(self.id, order), wait).await?;
        let Reply::Refused(errno, reason) = reply else { return Ok(reply) };
        let (code, what) = [
            (Errno::SRCH, ErrorCode::ProcessNotFound, "is not found"),
            (Errno::PIPE, ErrorCode::InputClosed, "has no input that is open"),
            (Errno::NOTTY, ErrorCode::InvalidArgument, "has no terminal"),
            (Errno::AGAIN, ErrorCode::TooManyCalls, "has yet to read many earlier writes"),
        ]
        .into_iter()
        .find(|(known, ..)| known.raw_os_error() == errno)
        .map_or((ErrorCode::PermissionDenied, reason.as_str()), |(_, code, what)| (code, what));
        Err(Error::new(code, format!("process {} of {} {what}", self.id, self.sandbox.id())))
    }
}

impl ProcessInfo {
    fn of(
        ProcessState { id, pid, argv, has_terminal, ending, cpu_time, output }: ProcessState,
    ) -> Self {
        Self {
            id,
            pid,
            argv,
            has_terminal,
            outcome: ending.map(Outcome::of_ending),
            cpu_time,
            output,
        }
    }
}

impl Output {
    fn of(Piece { stream, offset, bytes }: Piece) -> Self {
        let is_stderr = stream == warmfork_protocol::Stream::Stderr;
        Self { stream: if is_stderr { Stream::Stderr } else { Stream::Stdout }, offset, bytes }
    }
}

fn garbled() -> Error {
    Error::new(ErrorCode::Internal, wrong_answer().to_string())
}
