//! Finds and runs the host's programs.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Output, Stdio};

use rustix::fs::{Access, access};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::error::{During, Error};

/// Something that the host lacks, and how to get it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MissingTool {
    pub name: String,
    pub fix: String,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Tool {
    name: &'static str,
    package: &'static str,
}

pub(crate) const APT_CACHE: Tool = Tool { name: "apt-cache", package: "apt" };
pub(crate) const APT_GET: Tool = Tool { name: "apt-get", package: "apt" };
pub(crate) const DEBUGFS: Tool = Tool { name: "debugfs", package: "e2fsprogs" };
pub(crate) const DPKG_DEB: Tool = Tool { name: "dpkg-deb", package: "dpkg" };
pub(crate) const DUMPE2FS: Tool = Tool { name: "dumpe2fs", package: "e2fsprogs" };
pub(crate) const E2FSCK: Tool = Tool { name: "e2fsck", package: "e2fsprogs" };
pub(crate) const FAKECHROOT: Tool = Tool { name: "fakechroot", package: "fakechroot" };
pub(crate) const FAKEROOT: Tool = Tool { name: "fakeroot", package: "fakeroot" };
pub(crate) const MKE2FS: Tool = Tool { name: "mke2fs", package: "e2fsprogs" };
pub(crate) const MMDEBSTRAP: Tool = Tool { name: "mmdebstrap", package: "mmdebstrap" };
/// Unlike `perl`, this comes only with the modules that mmdebstrap needs.
pub(crate) const POD2USAGE: Tool = Tool { name: "pod2usage", package: "perl" };
pub(crate) const NEWUIDMAP: Tool = Tool { name: "newuidmap", package: "uidmap" };
pub(crate) const RESIZE2FS: Tool = Tool { name: "resize2fs", package: "e2fsprogs" };

/// A plain user's `PATH` lacks the `sbin` folders, where e2fsprogs lives. These come first, so
/// that a version manager's `perl` or `python3` does not stand in for the distribution's.
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

impl Tool {
    pub(crate) fn find(self) -> Option<PathBuf> {
        env::split_paths(&search_path())
            .map(|dir| dir.join(self.name))
            .find(|path| path.is_absolute() && access(path, Access::EXEC_OK).is_ok())
    }

    pub(crate) fn missing(self) -> Option<MissingTool> {
        self.find().is_none().then(|| self.how_to_install())
    }

    fn how_to_install(self) -> MissingTool {
        let fix = format!("run `sudo apt-get install {}`", self.package);
        MissingTool { name: self.name.to_owned(), fix }
    }

    pub(crate) fn command(self) -> Result<Command, Error> {
        Ok(command(&self.find().ok_or_else(|| Error::MissingTool(self.how_to_install()))?))
    }

    /// Runs one of this tool's commands, which must succeed.
    pub(crate) fn run(self, command: &mut Command) -> Result<Output, Error> {
        let output = command.output().during("run", Path::new(self.name))?;
        if output.status.success() {
            return Ok(output);
        }
        Err(self.failure(output.status, &String::from_utf8_lossy(&output.stderr)))
    }

    /// An error with the end of the tool's log, which is where the cause is.
    pub(crate) fn failure(self, status: ExitStatus, log: &str) -> Error {
        const SHOWN_LINES: usize = 20;
        let lines: Vec<&str> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(SHOWN_LINES)..].join("\n");
        let output = if tail.is_empty() { status.to_string() } else { tail };
        Error::ToolFailed { tool: self.name, output }
    }
}

/// Runs `commands` on `image`. debugfs reads `?` in a path as the start of options, so it gets only
/// the image's name.
pub(crate) fn edit_ext4(image: &Path, commands: &[u8]) -> Result<(), Error> {
    let script = image.with_extension("debugfs");
    std::fs::write(&script, commands).during("write", &script)?;
    let mut debugfs = DEBUGFS.command()?;
    debugfs.args(["-w", "-f"]).arg(&script).args(image.file_name());
    let output = DEBUGFS.run(debugfs.current_dir(image.parent().unwrap_or(Path::new("."))))?;
    // debugfs exits with 0 whatever happens. Any line after its banner is a complaint.
    let log = String::from_utf8_lossy(&output.stderr);
    if log.lines().count() > 1 { Err(DEBUGFS.failure(output.status, &log)) } else { Ok(()) }
}

/// A command that is told to stop if we die. Of our environment it gets only the proxy
/// settings: variables such as `PYTHONDONTWRITEBYTECODE` would change the image.
pub(crate) fn command(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", search_path()).env("LC_ALL", "C").stdin(Stdio::null());
    for name in ["http_proxy", "https_proxy", "no_proxy"] {
        if let Some(value) = env::var_os(name).or_else(|| env::var_os(name.to_uppercase())) {
            command.env(name, value);
        }
    }
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::TERM))?)) };
    command
}

fn search_path() -> String {
    match env::var("PATH") {
        Ok(path) if !path.is_empty() => format!("{SYSTEM_PATH}:{path}"),
        _ => SYSTEM_PATH.to_owned(),
    }
}

/// Fails on the first of `missing`, before any slow work has begun.
pub(crate) fn require(missing: Vec<MissingTool>) -> Result<(), Error> {
    missing.into_iter().next().map_or(Ok(()), |tool| Err(Error::MissingTool(tool)))
}
