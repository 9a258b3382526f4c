//! Images are judged by others: e2fsck, Linux through a loop mount, debugfs and `ext4-view`.
//! The comparisons with umoci need root, for it and for the mount. A plain user gets the rest.

mod disks;
mod faithful;
mod field;
mod folders;
mod judges;
mod layer;
mod random;
mod refusals;

use std::fs::Permissions;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::{env, thread};

use rustix::process::{Gid, Uid, geteuid};
use tempfile::TempDir;
use warmfork_ext4::{Error, Layer, Options, from_layers};

const MIB: u64 = 1 << 20;

fn scratch() -> TempDir {
    let parent = env::var_os("WARMFORK_TEST_DIR").unwrap_or("/var/tmp".into());
    let dir = tempfile::tempdir_in(parent).unwrap();
    std::fs::set_permissions(&dir, Permissions::from_mode(0o777)).unwrap();
    dir
}

fn size<T>(small: T, full: T) -> T {
    if env::var("WARMFORK_TEST_SIZE").is_ok_and(|size| size == "full") { full } else { small }
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|why| panic!("cannot run {command:?}: {why}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{stderr}");
    stdout.into()
}

/// They are named `layer number-1` and so on.
fn convert_streams<'a>(
    streams: impl IntoIterator<Item = impl Read + Send + 'a>,
    image: &Path,
    options: &Options,
) -> Result<(), Error> {
    let layers = streams.into_iter().zip(1..).map(|(stream, number)| Layer {
        name: format!("layer number-{number}"),
        open: Box::new(move || Ok(Box::new(stream))),
    });
    from_layers(layers.collect(), image, options)
}

fn convert(layers: &[Vec<u8>], image: &Path, options: &Options) -> Result<(), Error> {
    convert_streams(layers.iter().map(Vec::as_slice), image, options)
}

fn noise(seed: u64, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; length as usize];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// Linux keeps ids by thread, and a thread hands them to those that it starts.
fn unprivileged(work: impl FnOnce() + Send) {
    thread::scope(|scope| {
        scope.spawn(|| {
            if geteuid().is_root() {
                rustix::thread::set_thread_groups(&[]).unwrap();
                rustix::thread::set_thread_gid(Gid::from_raw(4321)).unwrap();
                rustix::thread::set_thread_uid(Uid::from_raw(4321)).unwrap();
            }
            work()
        });
    });
}
