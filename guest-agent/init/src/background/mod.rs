//! The processes that belong to the sandbox, by id.

mod log;
mod task;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::BorrowedFd;
use std::process::ExitStatus;
use std::time::Instant;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::Pid;
use warmfork_protocol::{
    MAX_KEPT_BYTES, MAX_PROCESSES, ProcessId, ProcessOrder, ProcessState, Reply, Start,
};

use self::task::Task;
use crate::environment::Environment;
use crate::host::{Caller, Host};
use crate::process::cannot_run;
use crate::workload::Workload;

#[derive(Default)]
pub struct Background {
    tasks: BTreeMap<ProcessId, Task>,
    last_id: ProcessId,
}

impl Background {
    pub fn start(
        &mut self,
        start: Start,
        environment: &Environment,
        workload: &mut Workload,
    ) -> io::Result<Reply> {
        self.make_room(workload)?;
        self.last_id += 1;
        Ok(match Task::start(self.last_id, &start, environment, workload) {
            Ok(task) => {
                Reply::Progress(self.tasks.entry(self.last_id).or_insert(task).state(), Vec::new())
            }
            Err(error) => {
                let program = start.argv.first().map_or("", String::as_str);
                Reply::Refused(libc::ENOEXEC, cannot_run(program, &error))
            }
        })
    }

    /// Returns the reply, unless that comes later.
    pub fn obey(
        &mut self,
        caller: Caller,
        id: ProcessId,
        order: ProcessOrder,
        workload: &mut Workload,
        host: &mut Host,
    ) -> io::Result<Option<Reply>> {
        let task = self.tasks.get_mut(&id).ok_or(Errno::SRCH)?;
        match order {
            ProcessOrder::Watch { offset, wait } => task.watch(caller, offset, wait),
            ProcessOrder::Write(bytes) => task.write(caller, bytes)?,
            ProcessOrder::CloseInput => task.close_input(caller),
            ProcessOrder::Signal(number) => return task.signal(number).map(|()| Some(Reply::Done)),
            ProcessOrder::Resize(window) => return task.resize(window).map(|()| Some(Reply::Done)),
            ProcessOrder::Forget => {
                self.tasks.remove(&id).into_iter().for_each(|task| task.forget(workload, host));
                return Ok(Some(Reply::Done));
            }
        }
        Ok(None)
    }

    pub fn list(&self) -> Vec<ProcessState> {
        self.tasks.values().map(Task::state).collect()
    }

    pub fn is_running(&self) -> bool {
        self.tasks.values().any(|task| task.ending.is_none())
    }

    /// Also what a process left behind when it ended.
    pub fn has_work(&self) -> bool {
        self.tasks.values().any(|task| !task.process.job.is_empty())
    }

    pub fn descriptors(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.tasks.values().flat_map(Task::descriptors)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.tasks.values().filter_map(Task::next_deadline).min()
    }

    pub fn advance(&mut self, now: Instant, host: &mut Host) {
        self.tasks.values_mut().for_each(|task| task.advance(now, host));
    }

    pub fn reaped(&mut self, pid: Pid, status: ExitStatus) {
        self.tasks.values_mut().for_each(|task| task.reaped(pid, status));
    }

    /// Forgets the oldest of those that have wholly ended.
    fn make_room(&mut self, workload: &mut Workload) -> io::Result<()> {
        let ended = self.tasks.iter().filter(|(_, task)| task.is_spent());
        let ended: Vec<_> = ended.map(|(id, task)| (*id, task.log.cost())).collect();
        let mut kept: usize = ended.iter().map(|(_, cost)| cost).sum();
        for (id, cost) in ended {
            if self.tasks.len() >= MAX_PROCESSES || kept > MAX_KEPT_BYTES {
                kept -= cost;
                self.tasks
                    .remove(&id)
                    .into_iter()
                    .for_each(|task| workload.retire(task.process.job));
            }
        }
        if self.tasks.len() < MAX_PROCESSES { Ok(()) } else { Err(Errno::AGAIN.into()) }
    }
}
