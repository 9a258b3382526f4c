//! The main thread: commands from the controller, events on vsock streams, and the disk's timer.

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use warmfork_control::Channel;
use warmfork_control::builtin::{Answer, Command, DiskRates, Prefault, Reply};
use warmfork_layers::{CowDisk, Stack};

use crate::boot::Linux;
use crate::devices::Limiter;
use crate::error::{During, Error, Result, die};
use crate::layout::Shape;
use crate::machine::{Host, Machine};
use crate::memory::{self, Memory};
use crate::paging;

/// Every other event's token is the 32-bit port of a vsock stream.
const CONTROL_TOKEN: u64 = u64::MAX;
const DISK_TOKEN: u64 = u64::MAX - 1;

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
    // SAFETY: ignoring a signal installs no code. The kernel then reaps a capture's fork.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    match serve_until_closed(&control) {
        Ok(()) => std::process::exit(0),
        Err(error) => die(error),
    }
}

fn serve_until_closed(control: &Channel) -> Result<()> {
    let poller = Arc::new(epoll::create(CreateFlags::CLOEXEC).during("epoll_create")?);
    epoll::add(&poller, control, EventData::new_u64(CONTROL_TOKEN), EventFlags::IN)
        .during("watching the control channel")?;
    let mut server = Server { poller, machine: None, paged: None, mapped: None, _watched: None };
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
            if data.u64() == DISK_TOKEN {
                server.machine()?.serve_disk();
                continue;
            }
            let (command, files) = match control.receive().during("receiving a command")? {
                Some(message) => message,
                None => return Ok(()),
            };
            let hands_over_faults = matches!(command, Command::PageMemory { .. });
            let answer: Answer = server.obey(command, files).map_err(|error| error.to_string());
            let faults = server.paged.as_ref().map(|(_, faults)| faults.as_fd());
            let faults = faults.filter(|_| hands_over_faults);
            match control.send(&answer, faults.as_slice()) {
                Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => return Ok(()),
                result => result.during("answering a command")?,
            }
        }
    }
}

struct Server {
    poller: Arc<OwnedFd>,
    machine: Option<Machine>,
    /// Memory, and its userfaultfd. Were that closed, missing pages would read as zeros.
    paged: Option<(Arc<Memory>, OwnedFd)>,
    /// Or else memory, and the layers that it maps, until it is trimmed.
    mapped: Option<(Arc<Memory>, Stack)>,
    _watched: Option<OwnedFd>,
}

impl Server {
    fn obey(&mut self, command: Command, files: Vec<OwnedFd>) -> Result<Reply> {
        let mut files = files.into_iter().map(File::from);
        let mut next = |name| files.next().ok_or(Error::MissingDescriptor(name));
        match command {
            Command::Boot { .. } | Command::PageMemory { .. } | Command::Restore(_)
                if self.machine.is_some() =>
            {
                return Err(Error::WrongPhase("already started"));
            }
            Command::Boot { vcpus, memory_mib, kernel_args, cpu_features } => {
                let kvm = next("KVM")?;
                let (kernel, initramfs) = (next("the kernel")?, next("the initramfs")?);
                let linux = Linux { kernel, initramfs, arguments: kernel_args };
                let host = self.host(kvm, &mut files)?;
                self.machine = Some(Machine::boot(
                    host,
                    Shape { vcpus, memory_mib },
                    cpu_features.as_deref(),
                    linux,
                )?);
            }
            Command::PageMemory { memory_mib } => {
                let memory = memory::blank(Shape { vcpus: 1, memory_mib })?;
                let (regions, faults) =
                    (paging::regions(&memory), paging::register(&memory, files.next())?);
                self.paged = Some((memory, faults));
                return Ok(Reply::Regions(regions));
            }
            Command::Restore(prefault) => {
                let (kvm, state) = (next("KVM")?, next("the state file")?);
                let host = self.host(kvm, &mut files)?;
                let memory = match &self.paged {
                    Some((memory, _)) => Arc::clone(memory),
                    None => {
                        let stack = receive_stack(&mut files)?;
                        self.mapped.insert((memory::copy_on_write(&stack)?, stack)).0.clone()
                    }
                };
                if let Prefault::Watched = prefault {
                    self._watched = paging::stop_faulting_around(&memory).ok();
                }
                let regions = paging::regions(&memory);
                self.machine = Some(Machine::restore(host, &state, memory, &prefault)?);
                return Ok(Reply::Regions(regions));
            }
            Command::Start => self.machine()?.start()?,
            Command::Trim => {
                if let Some((memory, mapped)) = self.mapped.take() {
                    self.machine()?.trim(&memory, mapped)?;
                }
            }
            Command::Connect { port } => {
                self.machine()?.connect(next("the stream")?.into(), port)?
            }
            Command::Ping => {}
            Command::Precopy { is_first } => {
                // A commit needs room for the descriptors of a second disk.
                self.mapped = None;
                let changed = self.machine()?.changes().precopy(is_first, &next("the pipe")?)?;
                return Ok(changed.map_or(Reply::Done, Reply::RoundEnded));
            }
            Command::Save => {
                let (state, overlay) = (next("the state file")?, next("the overlay")?);
                return self.machine()?.save(&state, overlay, next("the pipe")?).map(Reply::Paused);
            }
            Command::Flush => self.machine()?.changes().flush()?,
            Command::Commit => self.machine()?.commit(receive_stack(&mut files)?)?,
            Command::LimitDisk(rates) => self.limit_disk(rates)?,
            Command::Mark(text) => return Err(Error::Mark(text)),
        }
        Ok(Reply::Done)
    }

    fn limit_disk(&mut self, rates: DiskRates) -> Result<()> {
        let limiter = Limiter::new(rates)?;
        if let Some(limiter) = &limiter {
            // Each expiry is an edge, so the timer is never read.
            let (token, events) = (EventData::new_u64(DISK_TOKEN), EventFlags::IN | EventFlags::ET);
            epoll::add(&self.poller, limiter.timer(), token, events)
                .during("watching the disk's timer")?;
        }
        self.machine().map(|machine| machine.limit_disk(limiter))
    }

    fn host(&self, kvm: File, files: &mut impl Iterator<Item = File>) -> Result<Host> {
        let disk = CowDisk::receive(files).during("opening the disk")?;
        Ok(Host { kvm: crate::cpu::adopt_kvm(kvm.into()), disk, poller: Arc::clone(&self.poller) })
    }

    fn machine(&mut self) -> Result<&mut Machine> {
        self.machine.as_mut().ok_or(Error::WrongPhase("not started"))
    }
}

fn receive_stack(files: &mut impl Iterator<Item = File>) -> Result<Stack> {
    Stack::receive(files).during("opening a stack of layers")
}
