//! What each request does.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use rustix::process::{Pid, getpid};
use warmfork_protocol::{Edit, Limits, Program, Renewal, Reply, Request, Setting, VolumeOrder};

use super::Agent;
use crate::evaluator::{self, Evaluator};
use crate::files::limit_disk;
use crate::host::{Caller, refusal};
use crate::identity::set_clock;
use crate::network::trust;
use crate::process::{Process, input_file};
use crate::quiet::{self, Gathered};
use crate::service::Service;
use crate::user::User;
use crate::{edits, probe};

impl Agent {
    pub(super) fn serve(&mut self, caller: Caller, request: Request) {
        match self.begin(caller, request) {
            Ok(None) => {}
            Ok(Some(reply)) => self.host.reply(caller, reply),
            Err(error) => self.host.reply(caller, Reply::Failed(format!("{error:#}"))),
        }
    }

    /// Returns the reply, unless that comes later.
    fn begin(&mut self, caller: Caller, request: Request) -> Result<Option<Reply>> {
        let done = |result: Result<()>| result.map(|()| Some(Reply::Done));
        match request {
            Request::Ping => return Ok(Some(self.status())),
            Request::Warm { preload } => {
                self.gathered = None;
                let (workload, host) = (&mut self.workload, &mut self.host);
                self.interpreter.warm(caller, preload, &self.environment, workload, host);
            }
            Request::Exec { argv, limits, setting, stdin } => {
                let (program, started) =
                    (argv.first().map_or("", String::as_str), self.spawn(&argv, &setting, &stdin));
                self.commands.watch(caller, (program, started), limits, &mut self.host);
            }
            Request::Probe { port, http_target, limits } => {
                let started = probe::start(port, http_target.as_deref(), &mut self.workload);
                self.commands.watch(caller, ("the ready check", started), limits, &mut self.host);
            }
            Request::Answer { number, reply } => self.interpreter.answer(caller, number, &reply),
            Request::Eval { program, limits } => self.eval(caller, program, limits),
            Request::Freeze => {
                self.workload.tidy();
                self.gather_if_at_rest();
                return done(self.workload.set_frozen(true));
            }
            Request::Thaw => {
                self.gathered = None;
                return done(self.workload.set_frozen(false));
            }
            Request::SetClock(now) => return done(set_clock(now)),
            Request::Settle => {
                self.gathered = None;
                self.workload.tidy();
                self.settled_threads = self.own_threads();
                self.gathered = Some(Gathered::new(&self.settled_threads));
                quiet::settle();
                return Ok(Some(Reply::Done));
            }
            Request::Renew(renewal) => self.renew(caller, &renewal)?,
            Request::Configure { setting, is_afresh } => {
                return done(self.configure(setting, is_afresh));
            }
            Request::StartEvaluator { wants_node, preload } => {
                self.gathered = None;
                let argv = evaluator::choose(wants_node, preload)?;
                let is_wanted = |old: &Evaluator| argv.as_ref().is_some_and(|argv| old.runs(argv));
                let old = self.evaluator.take_if(|old| !is_wanted(old));
                self.commands.abandon(old.and_then(|old| old.end(&mut self.workload)));
                let Some(argv) = argv else { return Ok(Some(self.status())) };
                self.evaluator.get_or_insert(Evaluator::new(argv)).warm(caller);
            }
            Request::StartService { argv } => return done(self.start_service(&argv)),
            Request::StopService { is_forced } => {
                self.service.iter().for_each(|service| service.stop(is_forced));
                return Ok(Some(Reply::Done));
            }
            Request::WatchService => {
                let state = self.service.as_mut().map(Service::report);
                return Ok(Some(Reply::Service(state.unwrap_or_default())));
            }
            Request::Edit { edits, owner } => return done(self.edit(&edits, owner)),
            Request::NextEdits => {
                let written = self.written.as_mut().context("this is no build's sandbox")?;
                return Ok(Some(Reply::Edits(written.next_edits()?)));
            }
            Request::Pipe(id, order) => {
                let means = (&self.environment, &mut self.workload, &mut self.host);
                self.pipes.obey(caller, id, order, means);
            }
            Request::Start(start) => {
                self.gathered = None;
                let started = self.background.start(start, &self.environment, &mut self.workload);
                return Ok(Some(started.unwrap_or_else(|error| refusal(&error))));
            }
            Request::Process(id, order) => {
                let obeyed =
                    self.background.obey(caller, id, order, &mut self.workload, &mut self.host);
                return Ok(obeyed.unwrap_or_else(|error| Some(refusal(&error))));
            }
            Request::ListProcesses => {
                let is_working = self.background.has_work()
                    || !self.commands.is_idle()
                    || self.workload.has_stragglers();
                return Ok(Some(Reply::Processes(self.background.list(), is_working)));
            }
            Request::Interrupt => {
                self.interpreter.interrupt();
                return Ok(Some(Reply::Done));
            }
            Request::SetVariables(variables) => self.set_variables(caller, variables),
            Request::Connect => {
                self.gathered = None;
                return done(self.network.connect(self.environment.has_many_users));
            }
            Request::Disconnect => return done(self.network.disconnect()),
            Request::Trust(certificate) => self.set_variables(caller, trust(&certificate)?),
            Request::Restrict { disk_bytes, processes } => {
                disk_bytes.map(limit_disk).transpose()?;
                return done(
                    processes.map_or(Ok(()), |count| self.workload.limit_processes(count)),
                );
            }
            Request::Volume(VolumeOrder::Plug { slot, token, bytes }) => {
                self.gathered = None;
                return done(self.volumes.plug(slot, token, bytes));
            }
            Request::Volume(VolumeOrder::Mount { slot, path }) => {
                return done(self.mount(slot, path.as_ref()));
            }
            Request::Volume(VolumeOrder::Sync(limits)) => {
                let started = self.volumes.sync(&mut self.workload);
                self.commands.watch(caller, ("sync", started), limits, &mut self.host);
            }
        }
        Ok(None)
    }

    fn mount(&mut self, slot: u8, path: &Path) -> Result<()> {
        let surroundings = self.environment.surroundings(&Setting::default())?;
        let is_new = self.volumes.mount(slot, path, surroundings.user)?;
        if is_new && Path::new(&surroundings.workdir).starts_with(path) {
            // The interpreter is in a folder that the volume now hides.
            self.environment.make_workdir()?;
            self.interpreter.enter(&surroundings.workdir, &mut self.host);
        }
        Ok(())
    }

    fn own_threads(&self) -> Vec<Pid> {
        quiet::threads_of([getpid()].into_iter().chain(self.interpreter.pid()))
    }

    /// So that a branch's children wake as a build's do. A thread that is at work, or is the user's,
    /// could hand its one CPU down to all that it starts.
    fn gather_if_at_rest(&mut self) {
        let is_idle = self.call_deadline().is_none() && !self.background.is_running();
        let threads = self.own_threads();
        let are_settled = threads.iter().all(|thread| self.settled_threads.contains(thread));
        if is_idle && are_settled && self.gathered.is_none() {
            self.gathered = Some(Gathered::new(&threads));
        }
    }

    fn status(&self) -> Reply {
        let evaluator = self.evaluator.as_ref().map(|_| Evaluator::status());
        Reply::Status(evaluator.unwrap_or_else(|| self.interpreter.status()))
    }

    fn spawn(&mut self, argv: &[String], own: &Setting, stdin: &[u8]) -> std::io::Result<Process> {
        self.gathered = None;
        let stdin = (!stdin.is_empty()).then(|| input_file(stdin)).transpose()?;
        Process::spawn(argv, &self.environment.surroundings(own)?, (stdin, &[]), &mut self.workload)
    }

    fn set_variables(&mut self, caller: Caller, variables: BTreeMap<String, String>) {
        self.environment.setting.env.extend(variables.clone());
        let variables = Vec::from_iter(variables);
        match &mut self.evaluator {
            Some(evaluator) => evaluator.renew(caller, (None, &variables), &mut self.host),
            None => self.interpreter.set_variables(caller, &variables, &mut self.host),
        }
    }

    fn eval(&mut self, caller: Caller, program: Program, limits: Limits) {
        let expiry = program.sandbox_expires_in.map(|lifetime| Instant::now() + lifetime);
        self.expires_at = self.expires_at.or(expiry);
        // A new interpreter would inherit the agent's one CPU.
        self.gathered.take_if(|_| self.interpreter.pid().is_none());
        let (workload, host) = (&mut self.workload, &mut self.host);
        match &mut self.evaluator {
            Some(evaluator) => evaluator.eval(caller, program.source, limits),
            None => {
                self.interpreter.eval(caller, (program, limits), &self.environment, workload, host)
            }
        }
        // Only now, so that the interpreter wakes where it is. It has yet to run.
        self.gathered = None;
    }

    fn renew(&mut self, caller: Caller, renewal: &Renewal) -> Result<()> {
        self.identity.renew(renewal)?;
        self.volumes.abandon_all();
        self.workload.limit_memory(renewal.memory_limit_bytes)?;
        self.workload.set_frozen(false)?;
        let variables = self.environment.renew(&renewal.sandbox_id, &renewal.env);
        let news = (renewal.interpreter_entropy, &variables[..]);
        match &mut self.evaluator {
            Some(evaluator) => evaluator.renew(caller, news, &mut self.host),
            None => self.interpreter.renew(caller, news, &mut self.host),
        }
        Ok(())
    }

    fn configure(&mut self, setting: Setting, is_afresh: bool) -> Result<()> {
        if std::mem::replace(&mut self.environment.setting, setting) != self.environment.setting
            || is_afresh
        {
            let (interpreter, workload) =
                (std::mem::take(&mut self.interpreter), &mut self.workload);
            self.commands.abandon(interpreter.end(workload));
            self.commands.abandon(self.evaluator.take().and_then(|old| old.end(workload)));
        }
        Ok(self.environment.make_workdir()?)
    }

    fn start_service(&mut self, argv: &[String]) -> Result<()> {
        let old = self.service.take().map(|old| old.process.end(&mut self.workload));
        self.commands.abandon(old);
        self.service = Some(Service::new(self.spawn(argv, &Setting::default(), &[])?));
        Ok(())
    }

    fn edit(&mut self, edits: &[Edit], owner: Option<String>) -> Result<()> {
        let owner = owner.as_deref().map(User::find).transpose()?;
        edits::apply(edits, owner.as_ref().filter(|_| self.environment.has_many_users))
    }
}
