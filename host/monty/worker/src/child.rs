//! A child's whole life: be confined, wait for one job, run it and report.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::time::Duration;

use warmfork_monty_wire::{FRAME_HEADER_BYTES, Job, Outcome, Report, decode, frame, frame_into};

use crate::confine::{self, Confinement};
use crate::interpreter;
use crate::stdout::Stdout;

/// Global, since the allocator too may have to report.
static HOST: OnceLock<UnixStream> = OnceLock::new();

pub fn live(confinement: &Confinement, host: UnixStream, stdout: OwnedFd) -> ! {
    HOST.get_or_init(|| host);
    let timer = confinement.enter();
    let body = receive();
    let Ok(job) = decode::<Job>(&body) else { exit() };
    let stdout = timer
        .and_then(|timer| confine::limit(&job, &timer))
        .and_then(|()| Stdout::map(&stdout, job.output_bytes));
    finish(match stdout {
        Ok(mut stdout) => interpreter::run(&job, &mut stdout),
        Err(error) => Outcome::Broken(format!("a child cannot be confined: {error}")),
    })
}

/// It allocates only for an outcome that holds much text.
pub fn finish(outcome: Outcome) -> ! {
    let report = Report::Finished { outcome, cpu_time: cpu_time() };
    match frame_into(&report, &mut [0; 256]) {
        Some(bytes) => send(bytes),
        None => send(&frame(&report)),
    }
    exit()
}

/// Not through rustix, whose first reading of a clock makes calls that the filter forbids.
fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call only writes to `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub fn send(frame: &[u8]) {
    with_host(|mut host| host.write_all(frame));
}

pub fn receive() -> Vec<u8> {
    let mut header = [0; FRAME_HEADER_BYTES];
    with_host(|mut host| host.read_exact(&mut header));
    let mut body = vec![0; u32::from_le_bytes(header) as usize];
    with_host(|mut host| host.read_exact(&mut body));
    body
}

fn with_host(action: impl FnOnce(&UnixStream) -> io::Result<()>) {
    if HOST.get().is_none_or(|host| action(host).is_err()) {
        exit()
    }
}

fn exit() -> ! {
    // SAFETY: it ends the process, and nothing is left to be flushed.
    unsafe { libc::_exit(0) }
}
