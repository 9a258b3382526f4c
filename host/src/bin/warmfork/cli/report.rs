//! Showing a result as a shell user expects, and turning it into an exit status.

use std::io::{self, Write};

use warmfork::Stream;

use crate::rest::wire::{Ending, EvalReply, ExecReply, Outcome};
use crate::text;

/// Writes the code's own bytes, with `label` before each line. Returns whether anyone still reads.
pub fn write(stream: Stream, bytes: &[u8], label: &str) -> bool {
    if !bytes.is_empty() {
        crate::progress::end();
    }
    let mut target: Box<dyn Write> = match stream {
        Stream::Stdout => Box::new(io::stdout().lock()),
        Stream::Stderr => Box::new(io::stderr().lock()),
    };
    let written = match label {
        "" => target.write_all(bytes),
        _ => bytes.split_inclusive(|byte| *byte == b'\n').try_for_each(|line| {
            target.write_all(
                &[label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat(),
            )
        }),
    };
    written.and_then(|()| target.flush()).is_ok()
}

pub fn value(reply: &EvalReply, label: &str) {
    let nothing = if reply.result_json.is_some() { "null" } else { "None" };
    if let Some(value) = reply.result.as_deref().filter(|value| *value != nothing) {
        write(Stream::Stdout, format!("{value}\n").as_bytes(), label);
    }
}

pub fn exec_ending(reply: &ExecReply, label: &str) -> u8 {
    ending(&reply.ending, reply.exit_code, reply.error.as_deref(), label)
}

pub fn eval_ending(reply: &EvalReply, label: &str) -> u8 {
    if let Some(traceback) = &reply.traceback {
        write(Stream::Stderr, traceback.as_bytes(), label);
    }
    if reply.interpreter_restarted
        && reply.ending.outcome == Outcome::Exited
        && reply.exit_code == 0
    {
        text::note(format_args!("{label}the interpreter has restarted, and its names are gone"));
    }
    let unexplained = reply.error.as_deref().filter(|_| reply.traceback.is_none());
    ending(&reply.ending, reply.exit_code, unexplained, label)
}

fn ending(ending: &Ending, exit_code: i32, error: Option<&str>, label: &str) -> u8 {
    if ending.truncated {
        text::note(format_args!("{label}the output was cut at its limit; see --max-output-bytes"));
    }
    if let Some(error) = error.filter(|_| ending.outcome != Outcome::Exited) {
        text::note(format_args!("{label}{error}"));
    }
    // The statuses of `timeout`, of a shell, and of a process that the kernel killed.
    match ending.outcome {
        Outcome::Timeout => 124,
        Outcome::NotStarted => 127,
        Outcome::OutOfMemory => 137,
        Outcome::Signaled => 128 + exit_code.unsigned_abs().min(127) as u8,
        Outcome::Exited => exit_code as u8,
        Outcome::Exception | Outcome::GuestCrashed | Outcome::GuestShutDown => 1,
    }
}
