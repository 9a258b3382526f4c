//! Hands out jails, as strong as this host and user allow.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use warmfork_control::launcher::{self, Program, Walls};

use super::launcher::Launcher;
use super::{AsyncChannel, Cause, Exit, Jail, Shelter, Verdict, cgroups};
use crate::error::{During, Error};

/// Starts the name of a jailer's folder, and of its cgroup.
const PREFIX: &str = "warmfork-";
/// In a jailer's folder, the file that names its cgroup.
const CGROUP_NOTE: &str = ".cgroup";

#[derive(Debug, Clone)]
pub struct JailSpec {
    /// Unique among this jailer's jails, and fit to be a file name.
    pub name: String,
    pub memory_limit_bytes: Option<u64>,
}

pub(crate) struct Launch<'a> {
    pub spec: &'a JailSpec,
    pub program: Program,
    pub files: &'a [BorrowedFd<'a>],
    /// A pipe that the monitor logs to, if not its standard error: the reading and writing ends.
    pub log: Option<(OwnedFd, OwnedFd)>,
    pub judge: fn(&Exit) -> Verdict,
}

/// A protection that is missing here.
#[derive(Debug, Clone)]
pub struct Weakness {
    pub detail: String,
    pub fix: &'static str,
}

/// Each field is `None` when that part of the jail is at full strength.
#[derive(Debug, Clone, Default)]
pub struct Confinement {
    pub own_uid: Option<Weakness>,
    pub namespaces: Option<Weakness>,
    pub cgroup: Option<Weakness>,
    pub fuse: Option<Weakness>,
}

pub struct Jailer {
    launcher: Launcher,
    directory: PathBuf,
    cgroup: Option<PathBuf>,
    walls: Walls,
    confinement: Confinement,
}

impl Jailer {
    /// Starts a launcher from `monitor`, the bytes of that program, with its files under `run_dir`.
    pub async fn start(
        monitor: &'static [u8],
        run_dir: &Path,
        shelter: Option<Shelter>,
    ) -> Result<Self, Error> {
        raise_descriptor_limit();
        let (directory, claim) = claim_directory(run_dir).during("making the jails' folder")?;
        let name = directory.file_name().unwrap_or_default().to_string_lossy();
        let cgroup = cgroups::create_parent(&name, shelter.as_ref());
        let confinement =
            Confinement { cgroup: cgroup_weakness(&cgroup), ..Confinement::default() };
        let cgroup = cgroup.ok();
        if let Some(cgroup) = &cgroup {
            fs::write(directory.join(CGROUP_NOTE), cgroup.as_os_str().as_bytes())
                .during("writing to the jails' folder")?;
        }
        let launcher = Launcher::new(monitor, (directory.clone(), claim), cgroup.clone(), shelter);

        let is_root = rustix::process::geteuid().is_root();
        let walls = if is_root { Walls::OwnUid } else { Walls::UserNamespace };
        let mut jailer = Self { launcher, directory, cgroup, walls, confinement };
        if let Err(error) = jailer.find_limits().await {
            jailer.shut_down().await;
            return Err(error);
        }
        Ok(jailer)
    }

    pub fn confinement(&self) -> &Confinement {
        &self.confinement
    }

    /// Kills every jail, and waits until nothing of them is left.
    pub async fn shut_down(&self) {
        self.launcher.shut_down().await;
    }

    /// A file on the data folder's filesystem that has no name, and so cannot be left behind.
    pub(crate) fn scratch_file(&self) -> Result<File, Error> {
        tempfile::tempfile_in(&self.directory).during("making a scratch file")
    }

    /// Where the launcher expects, and later removes, the folder of the jail `name`.
    pub(crate) fn directory_of(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub(crate) async fn launch(&self, launch: Launch<'_>) -> Result<Jail, Error> {
        let pipe = || pipe_with(PipeFlags::CLOEXEC).during("making a pipe");
        let (console, console_writer) = pipe()?;
        let (log, log_writer) = launch.log.map_or_else(pipe, Ok)?;
        let (events, events_writer) = AsyncChannel::pair().during("making a channel")?;
        let request = launcher::Launch {
            name: launch.spec.name.clone(),
            program: launch.program,
            walls: self.walls,
            memory_limit_bytes: launch.spec.memory_limit_bytes,
        };
        let ours = [events_writer.as_fd(), console_writer.as_fd(), log_writer.as_fd()];
        let files = [&ours, launch.files].concat();
        self.launcher.send(request, &files).await.during("asking the launcher for a jail")?;
        drop(events_writer);
        let cgroup = self.cgroup.as_ref().map(|parent| parent.join(&launch.spec.name));
        Jail::await_start(
            events,
            [console, log],
            cgroup,
            launch.spec.memory_limit_bytes,
            launch.judge,
        )
        .await
    }

    /// Starts one of our own servers, none of which should end by itself.
    pub(crate) async fn launch_server(
        &self,
        name: String,
        program: Program,
        files: &[BorrowedFd<'_>],
    ) -> Result<Jail, Error> {
        let spec = &JailSpec { name, memory_limit_bytes: None };
        self.launch(Launch { spec, program, files, log: None, judge: |_| Verdict::Failed }).await
    }

    /// Builds real jails to learn what works. Root gets the whole jail or none.
    async fn find_limits(&mut self) -> Result<(), Error> {
        if self.walls != Walls::OwnUid {
            self.confinement.own_uid = Some(Weakness {
                detail: "monitors run under your uid, not one of their own".into(),
                fix: "run warmfork as root",
            });
        }
        let Err(without_fuse) = self.probe(true).await else { return Ok(()) };
        self.confinement.fuse = Some(Weakness {
            detail: format!(
                "each Firecracker fork copies its disk, and each branch's first fork its memory, \
                 unless the filesystem has reflinks ({without_fuse})"
            ),
            fix: "`sudo modprobe fuse` and allow namespaces, or use `--engine builtin`",
        });
        match self.probe(false).await {
            Ok(()) => Ok(()),
            Err(reason) if self.walls == Walls::OwnUid => Err(Error::Unavailable(format!(
                "{reason}. Fix: run on the host, or in a container that is privileged"
            ))),
            Err(reason) => {
                self.walls = Walls::SeccompOnly;
                self.confinement.namespaces = Some(Weakness {
                    detail: format!(
                        "monitors have no namespaces, so only seccomp keeps them from your files \
                         and the network ({reason})"
                    ),
                    fix: "run warmfork as root, or allow user namespaces with `sudo warmfork setup host`",
                });
                self.probe(false).await.map_err(Error::Unavailable)
            }
        }
    }

    async fn probe(&self, fuse: bool) -> Result<(), String> {
        let launch = Launch {
            spec: &JailSpec { name: "probe".into(), memory_limit_bytes: None },
            program: Program::Probe { fuse },
            files: &[],
            log: None,
            judge: |exit| if exit.code == 0 { Verdict::GuestStopped } else { Verdict::Failed },
        };
        let stop = self.launch(launch).await.map_err(|error| error.to_string())?.stopped().await;
        if stop.cause == Cause::GuestShutDown { Ok(()) } else { Err(stop.to_string()) }
    }
}

/// Each VM takes about ten descriptors, and services often start with 1,024.
pub fn raise_descriptor_limit() {
    let allowed = getrlimit(Resource::Nofile).maximum;
    let set = |count| setrlimit(Resource::Nofile, Rlimit { current: count, maximum: count });
    let _ = set(allowed.max(Some(1 << 18))).or_else(|_| set(allowed));
}

fn cgroup_weakness(cgroup: &Result<PathBuf, String>) -> Option<Weakness> {
    let reason = match cgroup {
        Ok(parent) if cgroups::limits_memory(parent) => return None,
        Ok(_) => "its cgroup has no memory controller",
        Err(reason) => reason,
    };
    Some(Weakness {
        detail: format!("a VM's memory limit holds only inside its guest ({reason})"),
        fix: "on a host with cgroup v2, run warmfork as root or under `systemd-run --user --scope`",
    })
}

/// Makes and locks a folder of our own, and clears away those whose owners were killed.
fn claim_directory(run_dir: &Path) -> io::Result<(PathBuf, File)> {
    DirBuilder::new().recursive(true).mode(0o700).create(run_dir)?;
    // Held until ours is locked, so that no one takes a new folder for an abandoned one.
    let parent = File::open(run_dir)?;
    parent.lock()?;
    for path in fs::read_dir(run_dir)?.flatten().map(|entry| entry.path()) {
        let is_ours =
            path.file_name().is_some_and(|name| name.as_bytes().starts_with(PREFIX.as_bytes()));
        if is_ours && File::open(&path).is_ok_and(|directory| directory.try_lock().is_ok()) {
            if let Ok(cgroup) = fs::read_to_string(path.join(CGROUP_NOTE)) {
                cgroups::remove_parent(cgroup.as_ref());
            }
            let _ = fs::remove_dir_all(path);
        }
    }
    let directory = tempfile::Builder::new().prefix(PREFIX).tempdir_in(run_dir)?.keep();
    let claim = File::open(&directory)?;
    claim.lock()?;
    Ok((directory, claim))
}
