//! Running other programs.

use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const SHOWN_BYTES: usize = 4096;

pub trait Run {
    /// Runs to the end, and gives the status as a shell would.
    fn exit_code(&mut self) -> Result<u8>;
    /// Runs to the end, and fails unless the program succeeded.
    fn succeed(&mut self) -> Result<()>;
    /// As `succeed`, and gives the program's stdout.
    fn read(&mut self) -> Result<String>;
    /// As `succeed`, and shows the end of what the program wrote only if it failed.
    fn quietly(&mut self) -> Result<()>;
    /// Has the kernel kill the program when this process ends, however it ends.
    /// The signal follows the spawning thread, so spawn from the main one.
    fn die_with_us(&mut self) -> &mut Self;
}

impl Run for Command {
    fn exit_code(&mut self) -> Result<u8> {
        let status = self.status().with_context(|| format!("cannot start {}", name(self)))?;
        Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)) as u8)
    }

    fn succeed(&mut self) -> Result<()> {
        let code = self.exit_code()?;
        ensure!(code == 0, "{} exited with status {code}", name(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot start {}", name(self)))?;
        ensure!(output.status.success(), "{} failed ({})", name(self), output.status);
        Ok(String::from_utf8(output.stdout)?)
    }

    fn quietly(&mut self) -> Result<()> {
        let output = self.output().with_context(|| format!("cannot start {}", name(self)))?;
        let written = [output.stdout, output.stderr].concat();
        let end = String::from_utf8_lossy(&written[written.len().saturating_sub(SHOWN_BYTES)..]);
        ensure!(output.status.success(), "{} failed ({}):\n{end}", name(self), output.status);
        Ok(())
    }

    fn die_with_us(&mut self) -> &mut Self {
        let parent = std::process::id();
        let ask_for_signal = move || {
            // SAFETY: this prctl takes integers only.
            if unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) } != 0 {
                return Err(io::Error::last_os_error());
            }
            // No signal comes for a parent that died before the call.
            if std::os::unix::process::parent_id() != parent {
                return Err(io::ErrorKind::Interrupted.into());
            }
            Ok(())
        };
        // SAFETY: the closure makes two async-signal-safe system calls and does not allocate.
        unsafe { self.pre_exec(ask_for_signal) }
    }
}

fn name(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args().take(2));
    format!("`{}`", words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "))
}
