//! Installs Debian into a tree with mmdebstrap, as root or as a plain user.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use super::tree::Tree;
use crate::debian::{ARCHITECTURE, ARCHIVE_KEYS, Index, Mirrors, PackageName, SUITE};
use crate::error::{During, Error};
use crate::tool::{DPKG_DEB, FAKECHROOT, FAKEROOT, MMDEBSTRAP, NEWUIDMAP};
use crate::{ErrorKind, MissingTool, Progress};

/// Merges `/usr` up front. Otherwise apt picks `usrmerge` to do it, which brings all of Perl.
const MERGE_USR: &str = r#"--setup-hook=set -e
for dir in bin sbin lib lib64; do mkdir -p "$1/usr/$dir"; ln -s "usr/$dir" "$1/$dir"; done
mkdir -p "$1/etc/apt/preferences.d"
printf 'Package: usrmerge\nPin: version *\nPin-Priority: -1\n' > "$1/etc/apt/preferences.d/usrmerge""#;

/// The start of a line of mmdebstrap's log, and what a person is told when it appears.
const STEPS: [(&str, &str); 4] = [
    ("I: downloading packages", "Downloading the base system"),
    ("I: installing essential packages", "Installing the base system"),
    ("I: installing remaining packages", "Installing Python, numpy and the other packages"),
    ("I: creating tarball", "Collecting the files"),
];

/// How the packages' scripts come to run as root in the new tree.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Root,
    Unshare,
    Fakechroot,
}

impl Mode {
    /// The modes worth trying for this user, best first.
    pub(super) fn available() -> Result<Vec<Self>, MissingTool> {
        if rustix::process::geteuid().is_root() {
            return Ok(vec![Self::Root]);
        }
        let can_fake = FAKECHROOT.missing().is_none() && FAKEROOT.missing().is_none();
        match (NEWUIDMAP.missing(), can_fake) {
            (None, true) => Ok(vec![Self::Unshare, Self::Fakechroot]),
            (None, false) => Ok(vec![Self::Unshare]),
            (Some(_), true) => Ok(vec![Self::Fakechroot]),
            (Some(missing), false) => Err(missing),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Root => "root",
            Self::Unshare => "unshare",
            Self::Fakechroot => "fakechroot",
        }
    }
}

/// Installs `packages`, a comma-separated list, into a new tree in `work`.
pub(super) fn install(
    packages: &str,
    (mirrors, index): (&Mirrors, &Index),
    work: &Path,
    progress: Progress,
) -> Result<Tree, Error> {
    // apt runs as another user, who can read nothing in the cache folder.
    let scratch = shared_temp_dir()?;
    let keys_dir = tempfile::TempDir::with_prefix_in("warmfork-keys-", &scratch);
    let keys_dir = keys_dir.during("write in", &scratch)?;
    let keys = keys_dir.path().join("debian.gpg");
    fs::write(&keys, ARCHIVE_KEYS).during("write", &keys)?;
    for (path, mode) in [(keys_dir.path(), 0o755), (&keys, 0o644)] {
        fs::set_permissions(path, Permissions::from_mode(mode)).during("share", path)?;
    }
    let sources = mirrors.sources_list(Some(&keys));
    let sources_file = work.join("sources.list");
    fs::write(&sources_file, sources).during("write", &sources_file)?;

    let program = find_mmdebstrap(index, keys_dir.path())?;
    let mut attempts = String::new();
    for mode in Mode::available().map_err(Error::MissingTool)? {
        let mut command = crate::tool::command(&program);
        command
            .args(["--verbose", "--variant=apt", "--format=tar"])
            .arg(format!("--architectures={ARCHITECTURE}"))
            .arg(format!("--mode={}", mode.name()))
            .arg(format!("--include={packages}"))
            // Given a file and a folder, mmdebstrap looks at none of the host's keys.
            .args([&keys, keys_dir.path()].map(|path| format!("--keyring={}", path.display())))
            .args([MERGE_USR, SUITE, "-", "-"])
            .stdin(fs::File::open(&sources_file).during("read", &sources_file)?)
            .env("TMPDIR", &scratch)
            .current_dir("/");
        if mode == Mode::Root {
            keep_mounts_private(&mut command);
        }
        match run(command, work.join(mode.name()), progress) {
            Err(Failure { error, installing: false })
                if mode != Mode::Root && error.kind() != ErrorKind::Download =>
            {
                progress(&format!("mmdebstrap's {} mode does not work here", mode.name()));
                attempts += &format!("\nIn {} mode, {error}", mode.name());
            }
            result => return result.map_err(|failure| failure.error),
        }
    }
    Err(Error::Unprivileged { attempts })
}

/// The host's own, or else Debian's, which is one Perl script.
fn find_mmdebstrap(index: &Index, shared: &Path) -> Result<PathBuf, Error> {
    if let Some(installed) = MMDEBSTRAP.find() {
        return Ok(installed);
    }
    let (package, root) =
        (index.download(&PackageName::parse("mmdebstrap")?)?, shared.join("tool"));
    DPKG_DEB.run(DPKG_DEB.command()?.arg("--extract").args([&package, &root]))?;
    Ok(root.join("usr/bin/mmdebstrap"))
}

struct Failure {
    error: Error,
    /// The base system was installed, so the mode works and another would fail the same way.
    installing: bool,
}

fn run(command: Command, root: PathBuf, progress: Progress) -> Result<Tree, Failure> {
    let log_path = root.with_extension("log");
    run_logged(command, root, &log_path, progress)
        .map_err(|error| Failure { error, installing: read_log(&log_path).contains(STEPS[2].0) })
}

/// The log is a file and not a pipe: when we are killed, a broken pipe would stop mmdebstrap from
/// removing its temporary tree.
fn run_logged(
    mut command: Command,
    root: PathBuf,
    log_path: &Path,
    progress: Progress,
) -> Result<Tree, Error> {
    let program = PathBuf::from(command.get_program());
    let log = fs::File::create(log_path).during("create", log_path)?;
    let mut child = command.stdout(Stdio::piped()).stderr(log).spawn().during("run", &program)?;
    let mut archive = child.stdout.take().expect("stdout is piped");
    let tree = thread::scope(|scope| {
        let unpacking = scope.spawn(|| {
            let tree = Tree::unpack(&mut archive, root);
            // Drained even after an error, so that mmdebstrap finishes and removes its own files.
            let _ = io::copy(&mut archive, &mut io::sink());
            tree
        });
        let mut steps = STEPS.iter().peekable();
        while !unpacking.is_finished() {
            let log = read_log(log_path);
            while let Some((_, step)) = steps.next_if(|(line, _)| log.contains(line)) {
                progress(step);
            }
            thread::sleep(Duration::from_millis(200));
        }
        unpacking.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    let status = child.wait().during("wait for", &program)?;
    if status.success() {
        return tree;
    }
    let log = read_log(log_path);
    match log.lines().find(|line| line.starts_with("E: Failed to fetch")) {
        Some(cause) => Err(Error::Archive(cause.to_owned())),
        None => Err(MMDEBSTRAP.failure(status, &log)),
    }
}

fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Gives the command a mount namespace, so that its mounts end with it however it ends.
fn keep_mounts_private(command: &mut Command) {
    let enter_namespace = || {
        // SAFETY: only the mount namespace is unshared, not the descriptor table.
        // A root who may not do this may not mount either, and mmdebstrap then goes without.
        if unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.is_ok() {
            // Fails inside a plain chroot, whose `/` is no mount. mmdebstrap still unmounts there.
            let _ = mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC);
        }
        Ok(())
    };
    // SAFETY: the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(enter_namespace) };
}

/// A temporary folder that any user can write, and in which programs and devices work.
fn shared_temp_dir() -> Result<PathBuf, Error> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/._-".contains(c);
    let mode = |dir: &Path| fs::metadata(dir).map_or(0, |metadata| metadata.permissions().mode());
    let lacks = |dir: &Path, flag| statvfs(dir).is_ok_and(|fs| !fs.f_flag.contains(flag));
    let candidates = [env::temp_dir(), "/var/tmp".into(), "/tmp".into()].into_iter();
    candidates
        .filter(|dir| dir.is_absolute() && dir.to_string_lossy().chars().all(is_plain))
        .filter(|dir| mode(dir) & 0o003 == 0o003 && dir.ancestors().all(|up| mode(up) & 1 == 1))
        .filter(|dir| lacks(dir, StatVfsMountFlags::NOEXEC))
        .min_by_key(|dir| !lacks(dir, StatVfsMountFlags::NODEV))
        .ok_or_else(|| {
            Error::BadSetting(
                "no temporary folder allows programs to run: set TMPDIR to a folder of mode 1777 \
                 that is not mounted noexec"
                    .into(),
            )
        })
}
