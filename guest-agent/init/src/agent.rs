//! The event loop, and what each request does.

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::getpid;
use warmfork_protocol::{Renewal, Reply, Request};

use crate::commands::Commands;
use crate::host::{Caller, Host};
use crate::identity::{Identity, set_clock};
use crate::interpreter::Interpreter;
use crate::process;
use crate::quiet::{self, Gathered};
use crate::workload::Workload;

pub struct Agent {
    host: Host,
    exits: OwnedFd,
    identity: Identity,
    workload: Workload,
    commands: Commands,
    interpreter: Interpreter,
    /// From a build's end until a child's first user code, which gets every CPU.
    gathered: Option<Gathered>,
    expires_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Listener,
    Connection,
    Exits,
    Commands,
    Interpreter,
}

impl Agent {
    pub fn in_guest() -> Result<Self> {
        process::take_priority()?;
        let (identity, workload) = (Identity::new(true)?, Workload::in_cgroups()?);
        let host = Host::listen().context("listening on vsock (the kernel needs virtio-vsock)")?;
        let agent = Self::new(host, identity, workload, Interpreter::default())?;
        // The host waits for this line, and so never has to poll for a guest that is booting.
        println!("{}", warmfork_protocol::READY_LINE);
        Ok(agent)
    }

    pub fn new(
        host: Host,
        identity: Identity,
        workload: Workload,
        interpreter: Interpreter,
    ) -> Result<Self> {
        let (exits, commands) = (process::watch_exits()?, Commands::default());
        Ok(Self {
            host,
            exits,
            identity,
            workload,
            commands,
            interpreter,
            gathered: None,
            expires_at: None,
        })
    }

    pub fn run(mut self) -> Result<Infallible> {
        loop {
            let ready = self.wait()?;
            if ready.contains(&Source::Commands) {
                self.commands.forward_output(&mut self.host);
            }
            if ready.contains(&Source::Interpreter) {
                self.interpreter.pump(&mut self.host);
            }
            if ready.contains(&Source::Exits) {
                self.reap();
            }
            if ready.contains(&Source::Listener) {
                self.host.accept();
            }
            if ready.contains(&Source::Listener) || ready.contains(&Source::Connection) {
                for (caller, request) in self.host.receive() {
                    self.serve(caller, request);
                }
                self.interpreter.disconnect_orphans(&self.host);
            }
            let now = Instant::now();
            ensure!(!self.host.is_gone(), "the host is gone");
            ensure!(self.expires_at.is_none_or(|at| now < at), "the sandbox has outlived its run");
            let is_busy =
                self.commands.next_deadline().or(self.interpreter.next_deadline()).is_some();
            self.workload.patrol(now, is_busy);
            self.commands.enforce_deadlines(now, &mut self.workload, &mut self.host);
            self.interpreter.enforce_deadlines(now, &mut self.host);
            self.host.flush();
        }
    }

    /// Sleeps until something is ready or a deadline is due.
    fn wait(&self) -> Result<Vec<Source>> {
        let mut watched: Vec<(Source, BorrowedFd<'_>, bool)> =
            vec![(Source::Exits, self.exits.as_fd(), false)];
        watched.extend(self.workload.exit_notices().map(|notices| (Source::Exits, notices, false)));
        watched.extend(self.host.listener().map(|socket| (Source::Listener, socket, false)));
        let writes = self.host.has_output();
        watched.extend(self.host.connection().map(|socket| (Source::Connection, socket, writes)));
        watched.extend(self.commands.descriptors().map(|pipe| (Source::Commands, pipe, false)));
        let lanes = self.interpreter.descriptors();
        watched.extend(lanes.map(|(lane, writes)| (Source::Interpreter, lane, writes)));

        let interest = |writes| if writes { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let mut polled: Vec<_> = watched
            .iter()
            .map(|(_, descriptor, writes)| PollFd::new(descriptor, interest(*writes)))
            .collect();
        let deadlines = [
            self.commands.next_deadline(),
            self.interpreter.next_deadline(),
            self.workload.next_patrol(),
            self.expires_at,
        ];
        let remaining = deadlines.into_iter().flatten().min().map(|at| at - Instant::now());
        match poll(&mut polled, remaining.map(Timespec::try_from).transpose()?.as_ref()) {
            Ok(_) | Err(Errno::INTR | Errno::NOMEM) => {}
            Err(error) => return Err(error).context("polling"),
        }
        let ready = watched.iter().zip(&polled).filter(|(_, entry)| !entry.revents().is_empty());
        Ok(ready.map(|((source, ..), _)| *source).collect())
    }

    /// Collects every child that has exited, orphans included.
    fn reap(&mut self) {
        let _ = rustix::io::read(&self.exits, &mut [0; 128]);
        while let Some((pid, status)) = self.workload.reap() {
            let (workload, host) = (&mut self.workload, &mut self.host);
            match self.interpreter.reaped(pid, status, workload, host) {
                Some(pipes) => self.commands.abandon(pipes),
                None => self.commands.reaped(pid, status, workload, host),
            }
        }
    }

    fn serve(&mut self, caller: Caller, request: Request) {
        let (id, workload, host) = (self.identity.sandbox_id(), &mut self.workload, &mut self.host);
        match request {
            Request::Ping => host.reply(caller, Reply::Status(self.interpreter.status())),
            Request::Warm { preload } => self.interpreter.warm(caller, preload, id, workload, host),
            Request::Exec { argv, limits } => {
                self.gathered = None;
                self.commands.start(caller, &argv, limits, id, workload, host);
            }
            Request::Answer { number, reply } => self.interpreter.answer(caller, number, &reply),
            Request::Eval { program, limits } => {
                let expiry = program.sandbox_expires_in.map(|lifetime| Instant::now() + lifetime);
                self.expires_at = self.expires_at.or(expiry);
                // A new interpreter would inherit the agent's one CPU.
                self.gathered.take_if(|_| self.interpreter.pid().is_none());
                self.interpreter.eval(caller, (program, limits), id, workload, host);
                // Only now, so that the interpreter wakes where it is. It has yet to run.
                self.gathered = None;
            }
            Request::Freeze => host.reply(caller, done(workload.set_frozen(true))),
            Request::Thaw => host.reply(caller, done(workload.set_frozen(false))),
            Request::SetClock(now) => host.reply(caller, done(set_clock(now))),
            Request::Settle => {
                self.gathered = None;
                let processes = [getpid()].into_iter().chain(self.interpreter.pid());
                self.gathered = Some(Gathered::threads_of(processes));
                quiet::settle();
                host.reply(caller, Reply::Done);
            }
            Request::Renew(renewal) => match self.renew_guest(&renewal) {
                Ok(()) => self.interpreter.renew(caller, &renewal, &mut self.host),
                failure => self.host.reply(caller, done(failure)),
            },
        }
    }

    fn renew_guest(&mut self, renewal: &Renewal) -> Result<()> {
        self.identity.renew(renewal)?;
        self.workload.limit_memory(renewal.memory_limit_bytes)?;
        self.workload.set_frozen(false)
    }
}

fn done(result: Result<()>) -> Reply {
    result.map_or_else(|error| Reply::Failed(format!("{error:#}")), |()| Reply::Done)
}
