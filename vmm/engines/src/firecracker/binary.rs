//! What a Firecracker executable is: its version, its libraries and its seccomp policy.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::Error;

type Version = [u32; 3];

const OLDEST: Version = [1, 16, 1];
const FIX: &str = "Fix: `warmfork setup firecracker`, or use `--engine builtin`";

#[derive(Debug, Clone)]
pub struct Binary {
    pub path: PathBuf,
    version: Version,
    /// The loader and libraries of a build that is not static.
    pub(super) libraries: Vec<PathBuf>,
    /// Upstream builds its policy into release builds for musl, and an empty one into all others.
    pub has_seccomp_policy: bool,
}

impl Binary {
    pub fn inspect(path: &Path) -> Result<Self, Error> {
        let unusable =
            |reason: String| Error::Unavailable(format!("{} {reason}. {FIX}", path.display()));
        let cannot_run = |error: std::io::Error| unusable(format!("cannot be run: {error}"));
        let path = path.canonicalize().map_err(cannot_run)?;
        let run = |environment: &[(&str, &str)]| {
            let mut command = Command::new(&path);
            command.arg("--version").env_clear().envs(environment.iter().copied());
            let output = command.stdin(Stdio::null()).output().map_err(cannot_run)?;
            Ok::<_, Error>(String::from_utf8_lossy(&output.stdout).into_owned())
        };
        let version = run(&[])?
            .strip_prefix("Firecracker v")
            .and_then(parse_version)
            .ok_or_else(|| unusable("is not Firecracker".into()))?;
        if version < OLDEST {
            let (found, oldest) = (format_version(version), format_version(OLDEST));
            return Err(unusable(format!(
                "is Firecracker {found}, and {oldest} is the oldest that works"
            )));
        }
        let mode = path.metadata().map_err(cannot_run)?.permissions().mode();
        if rustix::process::geteuid().is_root() && mode & 0o001 == 0 {
            return Err(unusable(
                "cannot be run by a jail's uid, as it would after `chmod a+rx`".into(),
            ));
        }
        // The dynamic loader, if there is one, answers in the program's place.
        let libraries = parse_libraries(&run(&[("LD_TRACE_LOADED_OBJECTS", "1")])?);
        let has_seccomp_policy = holds_seccomp_program(&std::fs::read(&path).map_err(cannot_run)?);
        Ok(Self { path, version, libraries, has_seccomp_policy })
    }

    pub fn version(&self) -> String {
        format_version(self.version)
    }

    /// Firecracker's snapshot format may change with each minor release.
    pub fn check_can_restore(&self, version: &str) -> Result<(), String> {
        match parse_version(version) {
            Some(needed) if needed[..2] == self.version[..2] => Ok(()),
            _ => {
                Err(format!("it needs Firecracker {version}, and this host has {}", self.version()))
            }
        }
    }
}

fn parse_version(text: &str) -> Option<Version> {
    let mut numbers = text.split(|character: char| !character.is_ascii_digit()).map(str::parse);
    Some([numbers.next()?.ok()?, numbers.next()?.ok()?, numbers.next()?.ok()?])
}

fn format_version([major, minor, patch]: Version) -> String {
    format!("{major}.{minor}.{patch}")
}

fn parse_libraries(trace: &str) -> Vec<PathBuf> {
    trace.split_whitespace().filter(|word| word.starts_with('/')).map(Into::into).collect()
}

/// Firecracker embeds its filters as plain BPF. A real policy has both `ret ALLOW` and `ret TRAP`;
/// the empty one only allows.
fn holds_seccomp_program(executable: &[u8]) -> bool {
    let trap = (u64::from(libc::SECCOMP_RET_TRAP) << 32 | 0x06).to_le_bytes();
    let allow = (u64::from(libc::SECCOMP_RET_ALLOW) << 32 | 0x06).to_le_bytes();
    let holds = |instruction: [u8; 8]| executable.windows(8).any(|window| window == instruction);
    holds(trap) && holds(allow)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_with_any_suffix() {
        assert_eq!(parse_version("1.16.1\n\n2026-01-01"), Some([1, 16, 1]));
        assert_eq!(parse_version("1.17.0-dev"), Some([1, 17, 0]));
        assert_eq!(parse_version("one"), None);
    }

    #[test]
    fn a_snapshot_of_another_minor_release_is_refused_by_name() {
        let binary = Binary {
            path: "fc".into(),
            version: [1, 16, 1],
            libraries: vec![],
            has_seccomp_policy: true,
        };
        assert_eq!(binary.check_can_restore("1.16.3"), Ok(()));
        assert!(
            binary.check_can_restore("1.17.0").unwrap_err().contains("needs Firecracker 1.17.0")
        );
    }

    #[test]
    fn another_program_is_refused_with_the_fix() {
        let error = Binary::inspect(Path::new("/bin/true")).unwrap_err().to_string();
        assert!(
            error.contains("is not Firecracker") && error.contains("setup firecracker"),
            "{error}"
        );
    }
}
