//! The event loop.

mod requests;

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::Pid;
use warmfork_protocol::Ending;

use crate::background::Background;
use crate::commands::Commands;
use crate::edits::Written;
use crate::environment::Environment;
use crate::evaluator::Evaluator;
use crate::host::Host;
use crate::identity::Identity;
use crate::interpreter::Interpreter;
use crate::network::Network;
use crate::pipes::Pipes;
use crate::process;
use crate::quiet::Gathered;
use crate::service::Service;
use crate::volumes::Volumes;
use crate::workload::Workload;

pub struct Agent {
    host: Host,
    exits: OwnedFd,
    identity: Identity,
    workload: Workload,
    commands: Commands,
    background: Background,
    pipes: Pipes,
    network: Network,
    volumes: Volumes,
    interpreter: Interpreter,
    /// Takes the evals, where there is one.
    evaluator: Option<Evaluator>,
    service: Option<Service>,
    environment: Environment,
    /// In a build's sandbox that has no VM.
    pub written: Option<Written>,
    /// From a build's end until a child's first user code, which gets every CPU.
    gathered: Option<Gathered>,
    /// The agent's and the interpreter's, when the snapshot was built.
    settled_threads: Vec<Pid>,
    expires_at: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Listener,
    Connection,
    Exits,
    Commands,
    Interpreter,
    Evaluator,
    Service,
    /// Those two try all that they wait for, on every turn.
    PipesOrBackground,
}

impl Agent {
    pub fn in_guest() -> Result<Self> {
        process::take_priority()?;
        crate::quiet::stay_on_first_cpu();
        let environment = Environment { has_many_users: true, ..Environment::default() };
        let workload = Workload::in_cgroups()?;
        let host = Host::listen().context("listening on vsock (the kernel needs virtio-vsock)")?;
        let agent = Self::new(host, environment, workload, Interpreter::default())?;
        // The host waits for this line, and so need not wait for its next poll.
        println!("{}", warmfork_protocol::READY_LINE);
        Ok(agent)
    }

    pub fn new(
        host: Host,
        environment: Environment,
        workload: Workload,
        interpreter: Interpreter,
    ) -> Result<Self> {
        let (exits, commands) = (process::watch_exits()?, Commands::default());
        Ok(Self {
            host,
            exits,
            identity: Identity::new(environment.has_many_users)?,
            workload,
            commands,
            background: Background::default(),
            pipes: Pipes::default(),
            network: Network::default(),
            volumes: Volumes::default(),
            interpreter,
            evaluator: None,
            service: None,
            environment,
            written: None,
            gathered: None,
            settled_threads: Vec::new(),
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
            if ready.contains(&Source::Service) {
                self.service.iter_mut().for_each(Service::keep_output);
            }
            if ready.contains(&Source::Exits) {
                self.reap();
            }
            if ready.contains(&Source::Listener) {
                self.host.accept();
            }
            if ready.contains(&Source::Listener) || ready.contains(&Source::Connection) {
                let calls = self.host.receive();
                self.pipes.follow_session(&self.host);
                for (caller, request) in calls {
                    self.serve(caller, request);
                }
                self.interpreter.disconnect_orphans(&self.host);
            }
            let now = Instant::now();
            ensure!(!self.host.is_gone(), "the host is gone");
            if self.expires_at.is_some_and(|at| now >= at) {
                // Code that has starved the agent this long must not pass for a fault of ours.
                self.interpreter.end_calls(&Ending::TimedOut, &mut self.host);
                bail!("the sandbox has outlived its run");
            }
            if let Some(evaluator) = &mut self.evaluator {
                evaluator.advance(&self.environment, &mut self.workload, &mut self.host);
            }
            self.pipes.advance(&mut self.host);
            self.background.advance(now, &mut self.host);
            let is_busy = self.call_deadline().is_some() || self.background.is_running();
            self.workload.patrol(now, is_busy);
            self.commands.enforce_deadlines(now, &mut self.workload, &mut self.host);
            self.interpreter.enforce_deadlines(now, &mut self.host);
            self.host.flush();
        }
    }

    fn call_deadline(&self) -> Option<Instant> {
        let evaluator = self.evaluator.as_ref().and_then(Evaluator::next_deadline);
        let calls = [self.commands.next_deadline(), self.interpreter.next_deadline(), evaluator];
        calls.into_iter().flatten().min()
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
        let pipes = self.evaluator.iter().flat_map(Evaluator::descriptors);
        watched.extend(pipes.map(|(pipe, writes)| (Source::Evaluator, pipe, writes)));
        let pipes = self.service.iter().flat_map(Service::descriptors);
        watched.extend(pipes.map(|pipe| (Source::Service, pipe, false)));

        let interest = |writes| if writes { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        let with_flags = |(source, descriptor, writes)| (source, descriptor, interest(writes));
        let mut watched: Vec<_> = watched.into_iter().map(with_flags).collect();
        let streams = self.pipes.descriptors().chain(self.background.descriptors());
        watched.extend(streams.map(|(stream, flags)| (Source::PipesOrBackground, stream, flags)));
        let mut polled: Vec<_> =
            watched.iter().map(|(_, descriptor, flags)| PollFd::new(descriptor, *flags)).collect();
        let deadlines = [
            self.call_deadline(),
            self.background.next_deadline(),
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
            self.service.iter_mut().for_each(|service| service.reaped(pid, status));
            self.background.reaped(pid, status);
            self.pipes.reaped(pid, status, workload);
            self.network.reaped(pid);
            self.volumes.reaped(pid);
            let left = self.interpreter.reaped(pid, status, workload, host);
            match left.or_else(|| self.evaluator.as_mut()?.reaped(pid, status, workload, host)) {
                Some(pipes) => self.commands.abandon(pipes),
                None => self.commands.reaped(pid, status, workload, host),
            }
        }
    }
}
