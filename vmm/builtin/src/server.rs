//! The main thread: commands from the controller, and events on vsock streams.

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use warmfork_control::Channel;
use warmfork_control::builtin::{Answer, Command};
use warmfork_disk::CowDisk;

use crate::boot::Linux;
use crate::error::{During, Error, Result, die};
use crate::layout::Shape;
use crate::machine::{Host, Machine};

/// Every other event's token is the 32-bit port of a vsock stream.
const CONTROL_TOKEN: u64 = u64::MAX;

/// Serves [`Command`]s until the channel closes (status 0), the guest ends (the statuses in
/// [`warmfork_control::builtin`]) or the monitor fails (status 1, and a line on standard error).
///
/// This takes over the process: starting a guest puts every thread under a seccomp filter.
pub fn serve(control: Channel) -> ! {
    // The first process of a namespace ignores the signal that `abort` raises.
    std::panic::set_hook(Box::new(|panic| die(panic)));
    // An arena for each thread would cost pages, and glibc opens files in /proc to manage them.
    #[cfg(target_env = "gnu")]
    // SAFETY: this only sets a limit, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
    match serve_until_closed(&control) {
        Ok(()) => std::process::exit(0),
        Err(error) => die(error),
    }
}

fn serve_until_closed(control: &Channel) -> Result<()> {
    let poller = Arc::new(epoll::create(CreateFlags::CLOEXEC).during("epoll_create")?);
    epoll::add(&poller, control, EventData::new_u64(CONTROL_TOKEN), EventFlags::IN)
        .during("watching the control channel")?;
    let mut server = Server { poller, machine: None };
    let mut space = [MaybeUninit::uninit(); 16];
    loop {
        let events = match epoll::wait(&server.poller, &mut space, None) {
            Err(Errno::INTR) => continue,
            result => result.during("epoll_wait")?.0,
        };
        for &mut epoll::Event { data, flags, .. } in events {
            if let Ok(host_port) = u32::try_from(data.u64()) {
                server.machine()?.stream_changed(host_port, flags);
                continue;
            }
            let (command, files) = match control.receive().during("receiving a command")? {
                Some(message) => message,
                None => return Ok(()),
            };
            let answer: Answer = server.obey(command, files).map_err(|error| error.to_string());
            match control.send(&answer, &[]) {
                Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(()),
                result => result.during("answering a command")?,
            }
        }
    }
}

struct Server {
    poller: Arc<OwnedFd>,
    machine: Option<Machine>,
}

impl Server {
    fn obey(&mut self, command: Command, files: Vec<OwnedFd>) -> Result<()> {
        let mut files = files.into_iter();
        let mut next = |name| files.next().map(File::from).ok_or(Error::MissingDescriptor(name));
        match command {
            Command::Boot { .. } | Command::Restore if self.machine.is_some() => {
                Err(Error::WrongPhase("already started"))
            }
            Command::Boot { vcpus, memory_mib, kernel_args } => {
                let kvm = next("KVM")?;
                let (kernel, initramfs) = (next("the kernel")?, next("the initramfs")?);
                let linux = Linux { kernel, initramfs, arguments: kernel_args };
                let host = self.host(kvm, files)?;
                self.machine = Some(Machine::boot(host, Shape { vcpus, memory_mib }, linux)?);
                Ok(())
            }
            Command::Restore => {
                let kvm = next("KVM")?;
                let (state, memory) = (next("the state file")?, next("the memory file")?);
                self.machine = Some(Machine::restore(self.host(kvm, files)?, &state, memory)?);
                Ok(())
            }
            Command::Connect { port } => self.machine()?.connect(next("the stream")?.into(), port),
            Command::Pause => self.machine()?.pause(),
            Command::Save => {
                self.machine()?.save(&next("the state file")?, &next("the memory file")?)
            }
            Command::Resume => self.machine()?.resume(),
        }
    }

    fn host(&self, kvm: File, disk: impl Iterator<Item = OwnedFd>) -> Result<Host> {
        let disk = CowDisk::from_files(disk).during("opening the disk")?;
        Ok(Host { kvm: crate::cpu::adopt_kvm(kvm.into()), disk, poller: Arc::clone(&self.poller) })
    }

    fn machine(&mut self) -> Result<&mut Machine> {
        self.machine.as_mut().ok_or(Error::WrongPhase("not started"))
    }
}
