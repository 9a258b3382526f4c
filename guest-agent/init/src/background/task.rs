//! One background process: its input, its output, and those who wait for it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use warmfork_protocol::{Ending, Input, ProcessId, ProcessState, Reply, Start, Window};

use super::log::Log;
use crate::environment::Environment;
use crate::feed::Feed;
use crate::host::{Caller, Host, refusal};
use crate::output::OutputPipes;
use crate::process::Process;
use crate::workload::Workload;

/// How long output is held back for a reader who may have left.
const READER_PATIENCE: Duration = Duration::from_secs(5);
/// So that a list of all processes fits in one reply.
const MAX_SHOWN_ARGV_BYTES: usize = 2048;
/// A terminal hands over 4 KiB at a time, of up to 64 KiB that it holds.
const LAST_READS: usize = 32;
const END_OF_INPUT: u8 = 4;

pub struct Task {
    id: ProcessId,
    pub process: Process,
    argv: Vec<String>,
    pub ending: Option<Ending>,
    pub log: Log,
    /// A pipe, or the terminal's master.
    input: Option<OwnedFd>,
    has_terminal: bool,
    is_in_mid_line: bool,
    feed: Feed,
    /// Waits for the feed to empty.
    closer: Option<Caller>,
    deadline: Option<Instant>,
    has_timed_out: bool,
    watchers: Vec<Watcher>,
    /// Where the latest reader is, and until when it is waited for.
    reader: Option<(u64, Instant)>,
    /// From where output is kept, however long it takes a reader to come.
    held: Option<u64>,
}

struct Watcher {
    caller: Caller,
    offset: Option<u64>,
    until: Instant,
}

impl Task {
    pub fn start(
        id: ProcessId,
        start: &Start,
        environment: &Environment,
        workload: &mut Workload,
    ) -> io::Result<Self> {
        let (argv, mut surroundings) = (&start.argv, environment.surroundings(&start.setting)?);
        let (process, input) = match start.input {
            Input::Empty => (Process::spawn(argv, &surroundings, (None, &[]), workload)?, None),
            Input::Open => {
                let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
                ioctl_fionbio(&writer, true)?;
                (Process::spawn(argv, &surroundings, (Some(reader), &[]), workload)?, Some(writer))
            }
            Input::Terminal(window) => {
                surroundings.variables.entry("TERM".into()).or_insert("xterm-256color".into());
                let (master, terminal) = open_terminal(window)?;
                let pipes = OutputPipes::of_terminal(master.try_clone()?);
                let mut process =
                    Process::spawn_on_terminal(argv, &surroundings, terminal, workload)?;
                process.pipes = pipes;
                (process, Some(master))
            }
        };
        let mut room = MAX_SHOWN_ARGV_BYTES;
        let shorten = |word: &String| {
            let shown = word[..word.floor_char_boundary(room.checked_sub(1)?)].to_owned();
            room -= shown.len() + 1;
            Some(shown)
        };
        Ok(Self {
            id,
            process,
            argv: argv.iter().map_while(shorten).collect(),
            ending: None,
            log: Log::new(start.kept_bytes as usize),
            input,
            has_terminal: matches!(start.input, Input::Terminal(_)),
            is_in_mid_line: false,
            feed: Feed::default(),
            closer: None,
            deadline: start.timeout.map(|timeout| Instant::now() + timeout),
            has_timed_out: false,
            watchers: Vec::new(),
            reader: None,
            held: start.holds_output.then_some(0),
        })
    }

    pub fn state(&self) -> ProcessState {
        ProcessState {
            id: self.id,
            pid: self.process.pid.as_raw_pid() as u32,
            argv: self.argv.clone(),
            has_terminal: self.has_terminal,
            ending: self.ending.clone(),
            cpu_time: self.process.job.cpu_time(),
            output: self.log.kept(),
        }
    }

    /// Nothing of it runs, and nobody waits for it.
    pub fn is_spent(&self) -> bool {
        self.ending.is_some() && self.watchers.is_empty() && self.process.job.is_empty()
    }

    pub fn watch(&mut self, caller: Caller, offset: Option<u64>, wait: Duration) {
        let now = Instant::now();
        if let Some(offset) = offset.filter(|_| !wait.is_zero()) {
            self.reader = Some((offset, now + wait + READER_PATIENCE));
        }
        let read = offset.unwrap_or(0).min(self.log.kept().end);
        self.held = self.held.map(|held| held.max(read));
        self.watchers.push(Watcher { caller, offset, until: now + wait });
    }

    pub fn write(&mut self, caller: Caller, bytes: Vec<u8>) -> io::Result<()> {
        self.input.as_ref().filter(|_| self.closer.is_none()).ok_or(Errno::PIPE)?;
        (!self.feed.is_full()).then_some(()).ok_or(Errno::AGAIN)?;
        self.is_in_mid_line = !matches!(bytes.last(), Some(b'\n' | b'\r' | &END_OF_INPUT));
        self.feed.push(caller, bytes);
        Ok(())
    }

    pub fn close_input(&mut self, caller: Caller) {
        match self.has_terminal && self.input.is_some() {
            true => {
                // In the middle of a line, the first only hands that line over.
                let count = if std::mem::take(&mut self.is_in_mid_line) { 2 } else { 1 };
                self.feed.push(caller, vec![END_OF_INPUT; count]);
            }
            false => self.closer = Some(caller),
        }
    }

    pub fn signal(&self, number: i32) -> io::Result<()> {
        match Signal::from_named_raw(number).ok_or(Errno::INVAL)? {
            Signal::KILL => self.process.job.kill(),
            // Its pid may be another's by now.
            signal if self.ending.is_some() => {
                let is_in_group = |pid| getpgid(Some(pid)) == Ok(self.process.pid);
                self.process.job.signal_those(signal, is_in_group);
            }
            // It has no group of its own until it has run.
            signal => kill_process_group(self.process.pid, signal)
                .or_else(|_| kill_process(self.process.pid, signal))?,
        }
        Ok(())
    }

    pub fn resize(&self, window: Window) -> io::Result<()> {
        self.has_terminal.then_some(()).ok_or(Errno::NOTTY)?;
        self.input.iter().try_for_each(|master| set_window(master, window))
    }

    pub fn forget(mut self, workload: &mut Workload, host: &mut Host) {
        self.feed.give_up(host);
        for caller in self.watchers.iter().map(|watcher| watcher.caller).chain(self.closer) {
            host.reply(caller, refusal(&Errno::SRCH.into()));
        }
        self.process.end(workload);
    }

    pub fn descriptors(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        let output = self.process.pipes.descriptors().filter(|_| !self.log.is_overfull());
        let input = self.input.iter().filter(|_| !self.feed.is_empty());
        let input = input.map(|input| (input.as_fd(), PollFlags::OUT));
        output.map(|pipe| (pipe, PollFlags::IN)).chain(input)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let waits = self.watchers.iter().map(|watcher| watcher.until);
        waits.chain(self.deadline).chain(self.reader.map(|(_, until)| until)).min()
    }

    pub fn reaped(&mut self, pid: Pid, status: ExitStatus) {
        if pid != self.process.pid || self.ending.is_some() {
            return;
        }
        for _ in 0..if self.has_terminal { LAST_READS } else { 1 } {
            self.keep_output();
        }
        let ending = self.process.ending(status);
        self.ending = Some(if self.has_timed_out { Ending::TimedOut } else { ending });
        (self.input, self.deadline) = (None, None);
    }

    pub fn advance(&mut self, now: Instant, host: &mut Host) {
        if self.deadline.take_if(|deadline| now >= *deadline).is_some() {
            self.has_timed_out = true;
            self.process.job.kill();
        }
        match &self.input {
            Some(input) => self.feed.advance(input.as_fd(), host),
            None => self.feed.give_up(host),
        }
        if let Some(closer) = self.closer.take_if(|_| self.feed.is_empty()) {
            self.input = None;
            host.reply(closer, Reply::Done);
        }
        self.reader.take_if(|(_, until)| now >= *until);
        let unread = self.reader.map_or(u64::MAX, |(offset, _)| offset);
        let unread = unread.min(self.held.unwrap_or(u64::MAX));
        self.log.trim(unread);
        if !self.log.is_overfull() {
            self.keep_output();
            self.log.trim(unread);
        }
        let (has_ended, end) = (self.ending.is_some(), self.log.kept().end);
        let is_due = |watcher: &mut Watcher| {
            has_ended || now >= watcher.until || watcher.offset.is_some_and(|offset| offset < end)
        };
        for Watcher { caller, offset, .. } in
            self.watchers.extract_if(.., is_due).collect::<Vec<_>>()
        {
            if let Some((_, until)) = self.reader.as_mut().filter(|(at, _)| Some(*at) == offset) {
                *until = now + READER_PATIENCE;
            }
            let pieces = offset.map(|offset| self.log.read(offset));
            host.reply(caller, Reply::Progress(self.state(), pieces.unwrap_or_default()));
        }
    }

    fn keep_output(&mut self) {
        self.process.pipes.drain(|stream, bytes| self.log.push(stream, bytes));
    }
}

/// The master, which does not block, and the terminal itself.
fn open_terminal(window: Window) -> io::Result<(OwnedFd, OwnedFd)> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags)?;
    unlockpt(&master).and_then(|()| ioctl_fionbio(&master, true))?;
    set_window(&master, window)?;
    let terminal = ioctl_tiocgptpeer(&master, flags)?;
    Ok((master, terminal))
}

fn set_window(master: &OwnedFd, Window { rows, columns }: Window) -> io::Result<()> {
    Ok(tcsetwinsize(master, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })?)
}
