//! What the two sides say to each other.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    Edit, Piece, PipeId, PipeOrder, ProcessId, ProcessOrder, ProcessState, Start, VolumeOrder,
};

/// Chosen by the host, and unique within a session.
pub type CallId = u64;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub id: CallId,
    pub request: Request,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Reply::Status`].
    Ping,
    /// Starts the Python interpreter, if the image has one, and imports these modules into it.
    /// Answered by [`Reply::Status`].
    Warm {
        preload: Vec<String>,
    },
    /// Runs a command, with `setting` laid over the sandbox's. Answered by [`Reply::Finished`].
    Exec {
        argv: Vec<String>,
        limits: Limits,
        setting: Setting,
        #[serde(with = "serde_bytes")]
        stdin: Vec<u8>,
    },
    /// Answered by [`Reply::Finished`].
    Eval {
        program: Program,
        limits: Limits,
    },
    /// Stops all user code ahead of a snapshot, so that none runs in a child before its renewal.
    Freeze,
    /// Lets user code run on in the sandbox that the snapshot was taken from.
    Thaw,
    /// Makes a restored guest its own, and then thaws it.
    Renew(Renewal),
    /// Sets the wall clock to this time since the Unix epoch.
    SetClock(Duration),
    /// Waits for the guest kernel's deferred work, ahead of a snapshot with many children.
    Settle,
    /// For a [`Reply::Callback`] of the call whose id this bears. It has no reply.
    Answer {
        number: u64,
        #[serde(with = "serde_bytes")]
        reply: Vec<u8>,
    },
    /// Replaces the sandbox's setting. If that changes it, or if `is_afresh`, an interpreter that
    /// runs is ended.
    Configure {
        setting: Setting,
        is_afresh: bool,
    },
    /// Starts the process that takes evals in place of Python: the one that the image names in
    /// forkd's way, or else, if `wants_node`, Node with these modules. Answered by [`Reply::Status`].
    StartEvaluator {
        wants_node: bool,
        preload: Vec<String>,
    },
    /// Starts the one command that runs in the background, with its output kept.
    StartService {
        argv: Vec<String>,
    },
    /// Asks that command to end, or kills all that it started.
    StopService {
        is_forced: bool,
    },
    /// Answered by [`Reply::Service`].
    WatchService,
    /// Connects to a port of the guest's own, and gets `http_target` if there is one. Answered by
    /// [`Reply::Finished`], as if it were a command.
    Probe {
        port: u16,
        http_target: Option<String>,
        limits: Limits,
    },
    /// Changes files. What it makes belongs to `owner`, or else to root.
    Edit {
        edits: Vec<Edit>,
        owner: Option<String>,
    },
    /// Outside a VM, ends all user code, and tells of some more files that differ from the image.
    /// Answered by [`Reply::Edits`], which is empty at the end.
    NextEdits,
    Pipe(PipeId, PipeOrder),
    /// Answered by [`Reply::Progress`].
    Start(Start),
    Process(ProcessId, ProcessOrder),
    /// Answered by [`Reply::Processes`].
    ListProcesses,
    /// Raises `KeyboardInterrupt` in the evals that run.
    Interrupt,
    /// Adds to the sandbox's variables, also in its interpreter.
    SetVariables(BTreeMap<String, String>),
    /// Readies the guest for a network that is new to it: connections over any earlier one end.
    Connect,
    /// Takes away what [`Request::Connect`] made.
    Disconnect,
    /// Has programs trust this certificate, in PEM, beside the image's.
    Trust(String),
    /// Bounds what user code may yet write to the disk, and its processes.
    Restrict {
        disk_bytes: Option<u64>,
        processes: Option<u64>,
    },
    Volume(VolumeOrder),
}

/// How programs are started. The default is as root, in `/`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
    /// A name or a number, and perhaps `:` and a group's.
    pub user: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub timeout: Duration,
    /// How long interrupted Python code may take to stop before its interpreter is killed.
    pub grace: Duration,
    /// The most bytes kept of each stream.
    pub output_bytes: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub source: String,
    /// `None` for a cell, whose last expression gives its value. A script has a name and no value.
    pub file_name: Option<String>,
    /// Nothing, or JSON: `vars`, the globals to set first; `async` and `sync`, the names of
    /// callbacks; and the `token` that their requests must bear.
    pub context: String,
    /// Ends as a Python process does: waits for its threads, and runs its exit handlers.
    pub is_last: bool,
    /// Has its plots and tables sent as [`Stream::Display`].
    pub is_rich: bool,
    /// This long from now the agent ends its sandbox, with no help from the host.
    pub sandbox_expires_in: Option<Duration>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Renewal {
    pub kernel_entropy: [u8; 32],
    /// Seeds Python's and numpy's global generators. `None` keeps their state.
    pub interpreter_entropy: Option<[u8; 32]>,
    /// Also the hostname.
    pub sandbox_id: String,
    pub machine_id: String,
    /// Time since the Unix epoch.
    pub now: Duration,
    /// A bound on all user code together, below the guest's size.
    pub memory_limit_bytes: Option<u64>,
    /// Added to the sandbox's setting.
    pub env: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Response {
    pub id: CallId,
    pub reply: Reply,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// The agent could not do what was asked, for this reason.
    Failed(String),
    Status(Status),
    Output(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    Finished(Finished),
    /// The code calls a function of the caller's. Both this and its answer are JSON.
    Callback {
        number: u64,
        #[serde(with = "serde_bytes")]
        request: Vec<u8>,
    },
    Service(ServiceState),
    Edits(Vec<Edit>),
    Bytes(#[serde(with = "serde_bytes")] Vec<u8>),
    /// The guest's kernel, or the state of things, would not have it. It has an `errno`.
    Refused(i32, String),
    Progress(ProcessState, Vec<Piece>),
    /// With whether anything that a command started still runs.
    Processes(Vec<ProcessState>, bool),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ServiceState {
    /// How its first process ended.
    pub ending: Option<Ending>,
    /// Whether any of its processes is left.
    pub is_running: bool,
    pub cpu_time: Duration,
    /// The end of what it has printed since it was last asked.
    #[serde(with = "serde_bytes")]
    pub log: Vec<u8>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub python_version: Option<String>,
    pub numpy_version: Option<String>,
    /// Whether an evaluator takes the evals, which are then JavaScript.
    pub has_evaluator: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
    /// The `repr` of a cell's last expression.
    Value,
    /// Lines of JSON, each a `kind` and its fields.
    Display,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finished {
    pub ending: Ending,
    pub cpu_time: Duration,
    /// The streams that reached their limit.
    pub truncated: Vec<Stream>,
    /// The interpreter and its names were lost, during this call or since the last one.
    pub interpreter_restarted: bool,
    /// The value is an evaluator's JSON, and not a `repr`.
    pub is_value_json: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Exited(i32),
    Signaled(i32),
    /// The program could not be started, for this reason.
    NotStarted(String),
    Raised(Exception),
    TimedOut,
    OutOfMemory,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Exception {
    pub class: String,
    pub message: String,
    pub traceback: String,
    pub line: Option<u32>,
}
