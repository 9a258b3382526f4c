//! Gives an ext4 file more room, in a copy that stays sparse.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

use crate::error::{During, Error};
use crate::ext4::filesystem_bytes;
use crate::fingerprint::{Fingerprint, key};
use crate::prune::RESIZED;
use crate::tool::{DUMPE2FS, E2FSCK, RESIZE2FS, Tool, edit_ext4};
use crate::{Cache, Progress};

const MIB: u64 = 1 << 20;
const BLOCK: usize = 4096;
const COPY: &str = "image.ext4";
/// A block group's flags, as dumpe2fs names them.
const GROUP_FLAGS: [(&str, u16); 2] = [("INODE_UNINIT", 1), ("BLOCK_UNINIT", 2)];
const ITABLE_ZEROED: u16 = 4;

impl Cache {
    /// A copy of `ext4` that has grown to `disk_bytes`, or `ext4` itself if that is its size.
    /// [`Cache::prune`] may remove the copy at any time; [`Cache::image`] gives one that it spares.
    pub fn resized(
        &self,
        ext4: &Path,
        disk_bytes: u64,
        progress: Progress,
    ) -> Result<PathBuf, Error> {
        let refuse = |why| Error::BadRootFilesystem { path: ext4.to_owned(), why };
        let present_bytes = filesystem_bytes(ext4)?;
        if disk_bytes == present_bytes {
            return Ok(ext4.to_owned());
        }
        if disk_bytes < present_bytes {
            return Err(refuse(format!(
                "a disk of {} MiB is too small for it, as a filesystem only grows. Give --disk {} \
                 or more",
                disk_bytes / MIB,
                present_bytes.div_ceil(MIB)
            )));
        }
        let fingerprint = Fingerprint::of(ext4)?;
        let name = format!("{RESIZED}/{}.ext4", key(&format!("{} {disk_bytes}", fingerprint.hex)));
        self.entry(&name, progress, |work| {
            progress(&format!("Growing the filesystem to {} MiB", disk_bytes / MIB));
            fingerprint.settle();
            let path = work.join(COPY);
            let copy = File::create_new(&path).during("create", &path)?;
            copy.set_len(disk_bytes).map_err(|cause| {
                refuse(format!("the cache holds no file of {} MiB: {cause}", disk_bytes / MIB))
            })?;
            let original = File::open(ext4).during("open", ext4)?;
            each_run_of_data(&original, present_bytes, |at, bytes| copy.write_all_at(bytes, at))
                .during("copy", ext4)?;
            grow(work).map_err(|error| match error {
                Error::ToolFailed { tool, output } => refuse(format!(
                    "it cannot grow to {} MiB. Check it with `e2fsck -f`. {tool} said:\n{output}",
                    disk_bytes / MIB
                )),
                other => other,
            })?;
            mark_inode_tables_zeroed(work)?;
            punch_zeros(&copy).during("shrink", &path)?;
            copy.set_permissions(Permissions::from_mode(0o444)).during("protect", &path)?;
            Ok(path)
        })
    }
}

fn on_copy(tool: Tool, work: &Path, flags: &[&str]) -> Result<std::process::Command, Error> {
    let mut command = tool.command()?;
    command.args(flags).arg(COPY).current_dir(work);
    Ok(command)
}

fn grow(work: &Path) -> Result<(), Error> {
    // The new inode tables are holes, so they need no writing.
    let mut resize2fs = on_copy(RESIZE2FS, work, &[])?;
    resize2fs.env("RESIZE2FS_FORCE_LAZY_ITABLE_INIT", "1");
    match RESIZE2FS.run(&mut resize2fs) {
        // So it answers for any filesystem that was mounted since its last check.
        Err(Error::ToolFailed { output, .. }) if output.contains("e2fsck") => {
            let check = on_copy(E2FSCK, work, &["-f", "-p"])?.output().during("check", work)?;
            // 1 and 2 mean that it repaired something.
            if !matches!(check.status.code(), Some(0..=3)) {
                let log = [check.stdout, check.stderr].concat();
                return Err(E2FSCK.failure(check.status, &String::from_utf8_lossy(&log)));
            }
            RESIZE2FS.run(&mut resize2fs).map(drop)
        }
        other => other.map(drop),
    }
}

/// Without the mark, each guest's kernel would write zeros over the tables.
fn mark_inode_tables_zeroed(work: &Path) -> Result<(), Error> {
    let layout = DUMPE2FS.run(&mut on_copy(DUMPE2FS, work, &[])?)?.stdout;
    let mut script = String::new();
    for line in String::from_utf8_lossy(&layout).lines() {
        let group = line.strip_prefix("Group ").and_then(|rest| rest.split_once(": (Blocks "));
        // Groups without a checksum have no flags, and their tables are zeroed when made.
        if let Some((group, about)) = group
            && about.contains("csum")
            && !about.contains("ITABLE_ZEROED")
        {
            let kept = GROUP_FLAGS.iter().filter(|(name, _)| about.contains(name));
            let flags = kept.fold(ITABLE_ZEROED, |flags, (_, flag)| flags | flag);
            script += &format!("set_bg {group} flags {flags}\nset_bg {group} checksum calc\n");
        }
    }
    edit_ext4(&work.join(COPY), script.as_bytes())
}

/// Frees the zeros that resize2fs wrote or reserved.
fn punch_zeros(file: &File) -> io::Result<()> {
    let punch = |from: u64, to: u64| {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        match (from < to).then(|| fallocate(file, flags, from, to - from)) {
            None | Some(Ok(()) | Err(Errno::OPNOTSUPP)) => Ok(()),
            Some(Err(cause)) => Err(cause.into()),
        }
    };
    let length = file.metadata()?.len();
    let mut end_of_data = 0;
    each_run_of_data(file, length, |at, bytes| {
        punch(std::mem::replace(&mut end_of_data, at + bytes.len() as u64), at)
    })?;
    punch(end_of_data, length)
}

/// Visits in order what is neither a hole nor a block of zeros.
fn each_run_of_data(
    file: &File,
    length: u64,
    mut visit: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; MIB as usize];
    let mut at = 0;
    loop {
        at = match seek(file, SeekFrom::Data(at)) {
            Ok(data) if data < length => data,
            Ok(_) | Err(Errno::NXIO) => return Ok(()),
            Err(cause) => return Err(cause.into()),
        };
        let chunk = &mut buffer[..(length - at).min(MIB) as usize];
        file.read_exact_at(chunk, at)?;
        let blocks: Vec<bool> =
            chunk.chunks(BLOCK).map(|it| *it != [0; BLOCK][..it.len()]).collect();
        let mut start = 0;
        for run in blocks.chunk_by(|a, b| a == b) {
            let end = chunk.len().min(start + run.len() * BLOCK);
            if run[0] {
                visit(at + start as u64, &chunk[start..end])?;
            }
            start = end;
        }
        at += chunk.len() as u64;
    }
}
