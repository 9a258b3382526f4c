//! Kernel modules on demand. The agent is the guest's `modprobe`, so no image needs one.
//!
//! The initramfs holds the modules and their `index`. Each line of that is a name or an alias, with
//! `_` for `-` and perhaps a last `*`, and then the files to load, in order.

use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;

const IN_INITRAMFS: &str = "/on-demand";
const FOLDER: &str = "/dev/.modules";
const MODPROBE: &str = "/dev/.modules/modprobe";
const IMAGES_MODPROBE: &str = "/sbin/modprobe";
const MODULE_INIT_COMPRESSED_FILE: libc::c_int = 4;
const MISC_MAJOR: u32 = 10;
/// With their minor numbers and modes. Opening one is what makes the kernel ask for its driver.
const DEVICES: [(&str, u32, u32); 3] =
    [("/dev/net/tun", 200, 0o666), ("/dev/fuse", 229, 0o666), ("/dev/loop-control", 237, 0o660)];

/// Loads a module, by its name or an alias, unless it is loaded already or built in.
/// A kernel that came with no modules is taken to have everything built in.
pub fn load(name: &str) -> io::Result<()> {
    let name = name.replace('-', "_");
    if is_live(&name) {
        return Ok(());
    }
    let index = match fs::read_to_string(Path::new(FOLDER).join("index")) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        index => index?,
    };
    let files = files_for(&index, &name).ok_or_else(|| {
        io::Error::new(io::ErrorKind::NotFound, format!("this guest has no kernel module {name}"))
    })?;
    files.into_iter().filter(|file| !is_live(file)).try_for_each(|file| {
        insert(&Path::new(FOLDER).join(file)).map_err(|error| {
            io::Error::new(error.kind(), format!("loading the kernel module {file}: {error}"))
        })
    })
}

/// Hands one file to the kernel, which waits if another process is loading the same.
pub fn insert(path: &Path) -> io::Result<()> {
    let (file, mut magic) = (File::open(path)?, [0; 4]);
    file.read_exact_at(&mut magic, 0)?;
    let flags = if &magic == b"\x7fELF" { 0 } else { MODULE_INIT_COMPRESSED_FILE };
    match rustix::system::finit_module(file, c"", flags) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn is_live(name: &str) -> bool {
    fs::read(format!("/sys/module/{name}/initstate")).is_ok_and(|state| state == b"live\n")
}

/// `None` if the index does not know `name`. Several modules may answer to one alias.
fn files_for<'a>(index: &'a str, name: &str) -> Option<Vec<&'a str>> {
    let mut files = None;
    for mut words in index.lines().map(|line| line.split(' ')) {
        let pattern = words.next()?;
        if pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start)) {
            files.get_or_insert_with(Vec::new).extend(words);
        }
    }
    files
}

/// Keeps the modules within reach, under `/dev`. Call it while the initramfs is still the root.
pub fn keep() -> io::Result<()> {
    if Path::new(IN_INITRAMFS).exists() {
        fs::create_dir(FOLDER)?;
        fs::hard_link("/init", Path::new(IN_INITRAMFS).join("modprobe"))?;
        rustix::mount::mount_bind(IN_INITRAMFS, FOLDER)?;
    }
    Ok(())
}

/// Has the kernel ask this program for the modules that it misses. It needs `/proc`.
pub fn offer() -> io::Result<()> {
    fs::create_dir_all("/dev/net")?;
    for (path, minor, mode) in DEVICES {
        let device = makedev(MISC_MAJOR, minor);
        match mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), device) {
            // A driver that is built in has made its own.
            Ok(()) | Err(Errno::EXIST) => fs::set_permissions(path, Permissions::from_mode(mode))?,
            Err(error) => return Err(error.into()),
        }
    }
    if Path::new(MODPROBE).exists() {
        // A kernel that cannot load modules has no such setting, and never asks.
        let _ = fs::write("/proc/sys/kernel/modprobe", MODPROBE);
    }
    Ok(())
}

pub fn is_modprobe(program: &str) -> bool {
    Path::new(program).ends_with("modprobe")
}

/// The whole life of this program under that name.
pub fn modprobe(program: &str) -> Result<Infallible> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    for name in names_among(&arguments)? {
        match load(name) {
            // An image may bring further modules, and its own program to load them.
            Err(error) if error.kind() == io::ErrorKind::NotFound && program == MODPROBE => {
                let _ = Command::new(IMAGES_MODPROBE).args(&arguments).exec();
                bail!(error)
            }
            loaded => loaded.context("modprobe")?,
        }
    }
    std::process::exit(0)
}

/// Options that change only what is printed are accepted, as is `-a`: every word is a name.
fn names_among(arguments: &[String]) -> Result<Vec<&str>> {
    let (options, names): (Vec<_>, Vec<_>) =
        arguments.iter().map(String::as_str).partition(|word| word.starts_with('-'));
    for option in options {
        let is_harmless = option[1..].chars().all(|letter| "abqsv".contains(letter));
        ensure!(
            is_harmless || option == "--",
            "modprobe: this one only loads, and has no {option}"
        );
    }
    ensure!(!names.is_empty(), "usage: modprobe MODULE...");
    Ok(names)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_aliases_and_patterns_lead_to_files() {
        let index = "fuse\nbridge llc stp bridge\nblock_major_7_* loop\nsum fast\nsum slow\n";
        let files = |name| files_for(index, name).map(|files| files.join(" "));
        assert_eq!(files("fuse").unwrap(), "");
        assert_eq!(files("bridge").unwrap(), "llc stp bridge");
        assert_eq!(files("block_major_7_3").unwrap(), "loop");
        assert_eq!(files("sum").unwrap(), "fast slow");
        assert_eq!([files("bridges"), files("llc"), files("block_major_70_1")], [None, None, None]);
    }

    #[test]
    fn only_requests_to_load_are_taken() {
        let names = |line: &str| {
            let arguments: Vec<_> = line.split(' ').map(String::from).collect();
            names_among(&arguments).map(|names| names.join(" ")).map_err(|error| error.to_string())
        };
        assert_eq!(names("-q -- fs-overlay").unwrap(), "fs-overlay");
        assert_eq!(names("-va bridge br_netfilter").unwrap(), "bridge br_netfilter");
        assert!(names("-r bridge").unwrap_err().contains("no -r"));
        assert!(names("-q").unwrap_err().contains("usage"));
    }
}
