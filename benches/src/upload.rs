//! A large upload to a `forkserver` sandbox, by `warmfork cp`, beside `cp` on the host.
//!
//! A sandbox's files are in memory, so `cp` is timed to tmpfs as well as to a disk. The source is
//! in the page cache, nothing is synced, and the three take turns.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::api::Client;
use crate::measures::timed;
use crate::report::median;
use crate::target::Target;

const BYTES: u64 = 1 << 30;
const ROUNDS: usize = 5;

pub fn run(warmfork: &Path, data_parent: &Path) -> Result<String> {
    let (disk, memory) = (tempfile::tempdir_in("/var/tmp")?, tempfile::tempdir_in("/dev/shm")?);
    let source = disk.path().join("source");
    io::copy(&mut File::open("/dev/urandom")?.take(BYTES), &mut File::create(&source)?)?;
    File::open(&source)?.sync_all()?;
    let digest = Command::new("md5sum").stdin(File::open(&source)?).output()?.stdout;

    let target = Target::serve("forkserver", warmfork, data_parent)?;
    let mut client = Client::connect(&target)?;
    let snapshot = json!({"tag": "upload", "rung": "forkserver", "memory_mib": 2048});
    client.call("POST", "/v1/snapshots", Some(snapshot))?;
    let copy = |command: &mut Command| {
        let (status, milliseconds) = timed(|| Ok(command.status()?))?;
        ensure!(status.success(), "{command:?} failed");
        Ok(milliseconds)
    };
    let (mut samples, mut growth_kib) = ([Vec::new(), Vec::new(), Vec::new()], 0);
    for _ in 0..ROUNDS {
        for (folder, samples) in [&disk, &memory].into_iter().zip(&mut samples) {
            let copied = folder.path().join("copy");
            samples
                .push(copy(Command::new("cp").arg("--reflink=never").arg(&source).arg(&copied))?);
            fs::remove_file(copied)?;
        }
        let id = client.create("upload", 1)?.remove(0);
        let status = Path::new("/proc").join(target.pid().context("no daemon")?.to_string());
        // It sets the peak back to what is resident now.
        fs::write(status.join("clear_refs"), "5")?;
        let before = peak_kib(&status)?;
        let mut upload = Command::new(warmfork);
        upload.args(["cp", "--url", &format!("http://{}", target.address)]);
        samples[2].push(copy(upload.arg(&source).arg(format!("{id}:/copy")))?);
        growth_kib = growth_kib.max(peak_kib(&status)?.saturating_sub(before));
        let check = json!({"args": ["sh", "-c", "md5sum < /copy"], "timeout_secs": 300});
        let checked = client.call("POST", &format!("/v1/sandboxes/{id}/exec"), Some(check))?;
        ensure!(
            checked["stdout"] == *String::from_utf8_lossy(&digest),
            "the copy differs: {checked}"
        );
        client.delete(&id)?;
    }
    let [to_disk, to_memory, upload] = samples.map(|values| median(&values));
    Ok(format!(
        "1 GiB, the median of {ROUNDS}:\n  upload: {upload:.0} ms\n  \
         cp to a disk: {to_disk:.0} ms, ratio {:.2} (goal: at most 3)\n  \
         cp to tmpfs: {to_memory:.0} ms, ratio {:.2}\n  \
         the daemon's greatest growth: {:.1} MiB (goal: under 64)",
        upload / to_disk,
        upload / to_memory,
        growth_kib as f64 / 1024.0
    ))
}

fn peak_kib(process: &Path) -> Result<u64> {
    let status = fs::read_to_string(process.join("status"))?;
    let peak = status.split_whitespace().skip_while(|word| *word != "VmHWM:").nth(1);
    Ok(peak.context("the kernel tells no peak of memory")?.parse()?)
}
