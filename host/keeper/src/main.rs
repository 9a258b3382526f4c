//! The keeper. It ends, and so ends all that it holds, when no controller has come in time or its
//! working directory has been deleted.

mod confinement;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{PidfdFlags, getpid, pidfd_open};
use warmfork_keeper::{Assembly, Batch, Greeting, VERSION, pieces};
use warmfork_protocol::Channel;

const LOOK_EVERY: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

struct Keeper {
    pid: u32,
    pidfd: OwnedFd,
    folder: File,
    held: Batch,
    wait: Duration,
}

fn main() -> Result<()> {
    let _ = rustix::thread::set_name(c"warmfork-keeper");
    // Out of the terminal's reach.
    rustix::process::setsid()?;
    let mut keeper = Keeper {
        pid: std::process::id(),
        pidfd: pidfd_open(getpid(), PidfdFlags::empty())?,
        folder: File::open(".")?,
        held: Batch::new(),
        wait: Duration::ZERO,
    };
    confinement::confine()?;
    loop {
        let controller = accept_with(rustix::stdio::stdin(), SocketFlags::CLOEXEC)?;
        match keeper.serve(&controller.into()) {
            Err(error)
                if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {}
            // After a lost change its records would be wrong, which is worse than none.
            served => served?,
        }
        if keeper.held.is_empty() || !keeper.await_controller()? {
            return Ok(());
        }
    }
}

impl Keeper {
    fn serve(&mut self, controller: &Channel) -> io::Result<()> {
        controller.send(&Greeting { version: VERSION, pid: self.pid }, &[self.pidfd.as_fd()])?;
        pieces(&self.held, true)
            .iter()
            .try_for_each(|(piece, files)| controller.send(piece, files))?;
        let Some((wait, _)) = controller.receive()? else { return Ok(()) };
        self.wait = wait;
        let mut assembly = Assembly::default();
        while let Some(piece) = controller.receive()? {
            assembly.add(piece, &mut self.held);
        }
        Ok(())
    }

    fn await_controller(&self) -> io::Result<bool> {
        let (since, listener) = (Instant::now(), rustix::stdio::stdin());
        while since.elapsed() < self.wait && rustix::fs::fstat(&self.folder)?.st_nlink > 0 {
            let mut polled = [PollFd::new(&listener, PollFlags::IN)];
            if retry_on_intr(|| poll(&mut polled, Some(&LOOK_EVERY)))? > 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
