//! Starts the embedded worker program.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

const NAME: &str = "warmfork-monty";
static PROGRAM: &[u8] = include_bytes!(env!("WARMFORK_MONTY_WORKER_PATH"));

pub fn spawn(control: OwnedFd, expires_at: Duration) -> io::Result<Child> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Kernels before 6.3 know no `EXEC`, and need none.
    let memory =
        memfd_create(NAME, flags | MemfdFlags::EXEC).or_else(|_| memfd_create(NAME, flags))?;
    let mut program = File::from(memory);
    program.write_all(PROGRAM)?;
    fcntl_add_seals(&program, SealFlags::WRITE | SealFlags::SHRINK | SealFlags::GROW)?;
    Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
        .arg0(NAME)
        .arg(u64::try_from(expires_at.as_nanos()).unwrap_or(u64::MAX).to_string())
        .env_clear()
        .current_dir("/")
        // A terminal's Ctrl-C is for the host, which may want to let running snippets finish.
        .process_group(0)
        .stdin(control)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
}
