//! What the rungs are compared with: Python started cold, in a cold container, by its own
//! unconfined forkserver, and by a bare fork.

use std::ffi::CStr;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::ptr;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use warmfork_rootfs::Cache;

use super::{ANSWER, CYCLES_IN_A_RUN, SCIENCE, Subject};
use crate::api::Client;
use crate::measures::timed;
use crate::target::Target;

pub const COLD_PLAIN: &str = "cold python -c pass";
pub const COLD_SCIENCE: &str = "cold python with the imports";
pub const COLD_CONTAINER: &str = "cold crun run";
pub const MULTIPROCESSING: &str = "multiprocessing's forkserver";
pub const BARE_FORKS: &str = "a loop of os.fork()";

pub(super) fn subject(name: &str, python: &Path, daemon: &Target) -> Result<Subject<'static>> {
    let mut command = Command::new(python);
    let (runs_in_a_turn, run): (_, Box<dyn FnMut() -> _>) = match name {
        COLD_PLAIN => (
            40,
            Box::new(move || time(Command::new(command.get_program()).args(["-c", "pass"]), "")),
        ),
        COLD_SCIENCE => (
            2,
            Box::new(move || {
                time(Command::new(command.get_program()).args(["-c", SCIENCE]), ANSWER)
            }),
        ),
        COLD_CONTAINER => {
            let bundle = bundle(&image_folder(daemon)?)?;
            let run = move || {
                let mut crun = Command::new("crun");
                crun.args(["--root=state", "--cgroup-manager=disabled", "run", "cold"]);
                // SAFETY: the function makes only system calls, and neither allocates nor locks.
                unsafe { crun.pre_exec(hide_cgroups) };
                time(crun.current_dir(bundle.path()), ANSWER)
            };
            (2, Box::new(run))
        }
        BARE_FORKS => {
            let count = CYCLES_IN_A_RUN.to_string();
            command.args(["-c", include_str!("bare_fork.py"), SCIENCE, &count]);
            let mut ask = converse(&mut command)?;
            let run = move || {
                let mut lines = ask(CYCLES_IN_A_RUN + 1)?;
                let ms = lines.split_off(CYCLES_IN_A_RUN).concat();
                ensure!(lines.iter().all(|line| line == ANSWER.trim()), "forks gave {lines:?}");
                Ok(ms.parse()?)
            };
            (1, Box::new(run))
        }
        _ => {
            command.args(["-c", include_str!("multiprocessing_forkserver.py"), SCIENCE]);
            let mut ask = converse(&mut command)?;
            let run = move || {
                let line = ask(1)?.concat();
                let (ms, answer) = line.split_once(' ').unwrap_or_default();
                ensure!(answer == ANSWER.trim(), "multiprocessing's forkserver gave {line}");
                Ok(ms.parse()?)
            };
            (40, Box::new(run))
        }
    };
    Ok(Subject { name: name.into(), runs_in_a_turn, run })
}

/// Gives a function that sends the program a line, and reads so many back. Dropping that ends it.
fn converse(command: &mut Command) -> Result<impl FnMut(usize) -> Result<Vec<String>> + use<>> {
    let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(server.stdout.take().context("it is piped")?).lines();
    Ok(move |count| {
        server.stdin.as_mut().context("it is piped")?.write_all(b"\n")?;
        (0..count).map(|_| Ok(lines.next().context("Python stopped")??)).collect()
    })
}

fn time(command: &mut Command, answer: &str) -> Result<f64> {
    let (output, ms) =
        timed(|| command.output().with_context(|| format!("cannot start {command:?}")))?;
    ensure!(
        output.status.success() && output.stdout == answer.as_bytes(),
        "{command:?} gave {output:?}"
    );
    Ok(ms)
}

/// crun refuses a host that mounts both versions of cgroups, even when it is to use none.
fn hide_cgroups() -> std::io::Result<()> {
    let mount = |kind: &CStr, target: &CStr, flags| {
        // SAFETY: every pointer is null or a C string that outlives the call.
        unsafe {
            libc::mount(kind.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, ptr::null()) == 0
        }
    };
    // SAFETY: a new mount namespace takes no descriptor or memory from anything in this process.
    let _is_hidden = unsafe { libc::unshare(libc::CLONE_NEWNS) } == 0
        && mount(c"none", c"/", libc::MS_PRIVATE | libc::MS_REC)
        && mount(c"tmpfs", c"/sys/fs/cgroup", 0);
    Ok(())
}

/// The very files that the `container` rung runs on.
fn image_folder(daemon: &Target) -> Result<PathBuf> {
    let image = PathBuf::from(Client::connect(daemon)?.files("container", &["image"])?.concat());
    let digest = image.file_name().context("the image has no name")?.to_string_lossy();
    let folders = fs::read_dir(Cache::default_dir()?.join("folders"))?.flatten();
    let mut ours =
        folders.filter(|entry| entry.file_name().to_string_lossy().starts_with(&digest[..32]));
    Ok(ours.next().context("the image has not been unpacked")?.path())
}

fn bundle(root: &Path) -> Result<tempfile::TempDir> {
    // SAFETY: it takes no argument, and cannot fail.
    let uid = unsafe { libc::geteuid() };
    // SAFETY: it takes no argument, and cannot fail.
    let gid = unsafe { libc::getegid() };
    let kinds =
        ["pid", "mount", "network", "ipc", "uts"].into_iter().chain((uid != 0).then_some("user"));
    let mut linux =
        json!({"namespaces": kinds.map(|kind| json!({"type": kind})).collect::<Vec<_>>()});
    if uid != 0 {
        linux["uidMappings"] = json!([{"containerID": 0, "hostID": uid, "size": 1}]);
        linux["gidMappings"] = json!([{"containerID": 0, "hostID": gid, "size": 1}]);
    }
    let config = json!({
        "ociVersion": "1.0.2",
        "root": {"path": root, "readonly": true},
        "process": {"args": ["/usr/bin/python3", "-c", SCIENCE], "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
        ],
        "linux": linux,
    });
    let bundle = tempfile::tempdir()?;
    fs::write(bundle.path().join("config.json"), config.to_string())?;
    Ok(bundle)
}
