//! The launcher's process: started on first use, and again if it has been killed.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use tokio::sync::Mutex;
use warmfork_control::launcher::{LAUNCHER_ARGUMENT, Launch, Order, Setup};

use super::{AsyncChannel, Shelter, cgroups};

pub(super) struct Launcher {
    monitor: &'static [u8],
    directory: PathBuf,
    /// Locked for as long as the folder is in use, which may be for longer than we are.
    claim: File,
    cgroup: Option<PathBuf>,
    shelter: Option<Shelter>,
    state: Mutex<State>,
}

enum State {
    NotStarted,
    Running(AsyncChannel, Child),
    ShutDown,
}

impl Launcher {
    pub fn new(
        monitor: &'static [u8],
        (directory, claim): (PathBuf, File),
        cgroup: Option<PathBuf>,
        shelter: Option<Shelter>,
    ) -> Self {
        Self { monitor, directory, claim, cgroup, shelter, state: Mutex::new(State::NotStarted) }
    }

    pub async fn send(&self, launch: Launch, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut state = self.state.lock().await;
        let is_missing = match &mut *state {
            State::NotStarted => true,
            State::Running(_, process) => process.try_wait()?.is_some(),
            State::ShutDown => false,
        };
        if is_missing {
            self.cgroup.as_deref().inspect(|parent| cgroups::remove_children(parent));
            let (requests, process) = spawn(self.monitor)?;
            self.shelter.iter().try_for_each(|shelter| shelter.take_in(process.id()))?;
            let (directory, cgroup) =
                (self.directory.clone().into(), self.cgroup.clone().map(Into::into));
            requests.send(&Setup { directory, cgroup }, &[self.claim.as_fd()]).await?;
            *state = State::Running(requests, process);
        }
        match &*state {
            State::Running(requests, _) => requests.send(&Order::Launch(launch), files).await,
            _ => Err(io::Error::other("the controller has shut down")),
        }
    }

    /// Waits until it has ended every jail and cleared up.
    pub async fn shut_down(&self) {
        let state = std::mem::replace(&mut *self.state.lock().await, State::ShutDown);
        let _ = tokio::task::spawn_blocking(move || state.end()).await;
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if let state @ State::Running(..) = std::mem::replace(self.state.get_mut(), State::ShutDown)
        {
            std::thread::spawn(move || state.end());
        }
    }
}

impl State {
    fn end(self) {
        if let Self::Running(requests, mut process) = self {
            // Each order that it reads makes room.
            while requests
                .send_now(&Order::End, &[])
                .is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock)
            {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            let _ = process.wait();
        }
    }
}

/// A program in sealed memory, to be run as `/proc/self/fd/N`.
pub fn sealed_program(name: &str, bytes: &[u8]) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Kernels before 6.3 know no `EXEC`, and need none.
    let memory =
        memfd_create(name, flags | MemfdFlags::EXEC).or_else(|_| memfd_create(name, flags))?;
    let mut program = File::from(memory);
    program.write_all(bytes)?;
    fcntl_add_seals(&program, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW)?;
    Ok(program)
}

/// All of its jails share the one copy of the program.
fn spawn(monitor: &[u8]) -> io::Result<(AsyncChannel, Child)> {
    let program = sealed_program("warmfork-monitor", monitor)?;
    let (requests, far) = AsyncChannel::pair()?;
    let child = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
        .arg0("warmfork-monitor")
        .arg(LAUNCHER_ARGUMENT)
        .env_clear()
        // For the disk servers that it forks: a second arena reads /proc, which seccomp forbids.
        .env("MALLOC_ARENA_MAX", "1")
        .stdin(far.as_fd().try_clone_to_owned()?)
        .stdout(Stdio::null())
        .spawn()?;
    Ok((requests, child))
}
