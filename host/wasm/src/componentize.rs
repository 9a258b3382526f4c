//! Makes the component: CPython with our runner loaded, snapshotted by componentize-py.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use warmfork_rootfs::Progress;
use warmfork_snippet::Failure;

use crate::stop::broken;

macro_rules! embed {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("../guest/", $name)))),*] };
}

pub const SOURCES: &[(&str, &str)] = embed![
    "componentize.py",
    "world.wit",
    "_warmfork/__init__.py",
    "_warmfork/callbacks.py",
    "_warmfork/event_loop.py",
    "_warmfork/foresight.py",
    "_warmfork/gaps.py",
    "_warmfork/image.py",
    "_warmfork/library.py",
    "_warmfork/runner.py",
    "_warmfork/streams.py",
];

const MIRROR_VARIABLE: &str = "WARMFORK_WASM_WHEEL_URL";

#[derive(Hash)]
pub struct Wheel {
    url: &'static str,
    sha256: &'static str,
}

pub struct Made {
    pub component: PathBuf,
    /// The standard library's archive. Only this very component has its index.
    pub library: PathBuf,
}

pub fn wheel() -> Result<Wheel, Failure> {
    match env::consts::ARCH {
        "x86_64" => Ok(Wheel {
            url: "https://files.pythonhosted.org/packages/ed/c6/\
                  ad1431751ff1969a132323f6e2797ec38ccdf9d0a53aabb45d79221092a4/\
                  componentize_py-0.25.1-cp39-abi3-manylinux_2_28_x86_64.whl",
            sha256: "8623cd8cab8453cb0cd8bf03f3c7103420d06f2f3d360186a280a70a1ca5e89f",
        }),
        "aarch64" => Ok(Wheel {
            url: "https://files.pythonhosted.org/packages/56/66/\
                  24a9671f1d9c608e53a8d5ae4873d1fc480f0603488a2f46132e70cc6839/\
                  componentize_py-0.25.1-cp39-abi3-manylinux_2_28_aarch64.whl",
            sha256: "7b6a87c520358166843af0daa86d2312d7af4cbcbbf1e598951085cf7f2991ca",
        }),
        other => Err(Failure::Broken(format!(
            "componentize-py has no wheel for {other}. Fix: use another rung, or an x86-64 or \
             AArch64 host"
        ))),
    }
}

/// The interpreter behind `python3`, which may be a shim that needs the environment.
pub fn host_python() -> Result<PathBuf, Failure> {
    const PROBE: &str = "import os, sys, zipfile, zlib
glibc = tuple(map(int, os.confstr('CS_GNU_LIBC_VERSION').split()[1].split('.')[:2]))
assert sys.version_info >= (3, 9) and glibc >= (2, 28)
sys.stdout.buffer.write(os.fsencode(sys.executable))";
    match Command::new("python3").args(["-I", "-S", "-c", PROBE]).output() {
        Ok(output) if output.status.success() => Ok(OsString::from_vec(output.stdout).into()),
        _ => Err(Failure::Broken(
            "making the wasm payload takes python3, 3.9 or later, on glibc 2.28 or later. Fix: \
             install python3 (on Debian: apt install python3)"
                .into(),
        )),
    }
}

/// Works in the empty folder `work`, where the results are too.
pub fn make(work: &Path, progress: Progress) -> Result<Made, Failure> {
    let (wheel, python) = (wheel()?, host_python()?);
    let mirror = env::var(MIRROR_VARIABLE).ok().filter(|url| !url.is_empty());
    let url = mirror.as_deref().unwrap_or(wheel.url);
    warmfork_rootfs::download(url, wheel.sha256, &work.join("tool.whl"), progress).map_err(
        |error| {
            Failure::Broken(format!(
                "{error}. Fix: let this host reach PyPI once, or set {MIRROR_VARIABLE} to the URL \
                 of a copy of the wheel"
            ))
        },
    )?;

    let guest = work.join("guest");
    fs::create_dir_all(guest.join("_warmfork"))
        .and_then(|()| {
            SOURCES.iter().try_for_each(|(name, text)| fs::write(guest.join(name), text))
        })
        .map_err(broken("cannot write the wasm runner's sources"))?;

    progress("Starting CPython for WASI, and taking its snapshot");
    let output = Command::new(python)
        .args(["-I", "-S", "guest/componentize.py", "tool.whl"])
        .args(["--wit-path", "guest/world.wit", "--world", "sandbox", "componentize"])
        .args(["--python-path", "guest", "--output", "component.wasm", "_warmfork.image"])
        .current_dir(work)
        .env_clear()
        .env("TMPDIR", work)
        // Given no virtual environment, the tool would mount the host's site-packages.
        .env("VIRTUAL_ENV", work)
        .output()
        .map_err(broken("cannot start python3"))?;
    if !output.status.success() {
        let said = &output.stderr[output.stderr.len().saturating_sub(4096)..];
        return Err(Failure::Broken(format!(
            "componentize-py failed ({}): {}. Fix: give the cache a folder with 400 MB free, from \
             which programs may run",
            output.status,
            String::from_utf8_lossy(said).trim()
        )));
    }
    Ok(Made { component: work.join("component.wasm"), library: guest.join("library") })
}
