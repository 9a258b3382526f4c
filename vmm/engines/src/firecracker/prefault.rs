//! Making a guest's private copies of pages from outside Firecracker.
//!
//! A page that is read and then written would otherwise cost two exits, and a flush between them.
//! All of it is advice: whatever fails here is copied when the guest writes it.

use std::{fs, io, ptr};

use warmfork_control::builtin::Pages;
use warmfork_control::launcher::MEMORY_FILE;
use warmfork_control::servers::Region;

/// Where a Firecracker has mapped its snapshot's memory.
pub(super) fn regions(pid: u32) -> io::Result<Vec<Region>> {
    Ok(fs::read_to_string(format!("/proc/{pid}/maps"))?.lines().filter_map(region).collect())
}

fn region(line: &str) -> Option<Region> {
    let (_, name) = line.trim_end_matches(" (deleted)").rsplit_once('/')?;
    let mut words = (name == MEMORY_FILE).then(|| line.split([' ', '-']))?;
    let mut number = |skipped| u64::from_str_radix(words.nth(skipped)?, 16).ok();
    // The permissions, `rw-p`, are two words here.
    let (address, end, offset) = (number(0)?, number(0)?, number(2)?);
    Some(Region { address, offset, size: end - address })
}

/// Changes no byte, so it cannot undo what one of Firecracker's devices writes meanwhile.
pub(super) fn copy(pid: u32, regions: &[Region], written: &Pages) -> io::Result<()> {
    for (run, region) in
        written.offsets().flat_map(|run| regions.iter().map(move |it| (run.clone(), it)))
    {
        let (start, end) = (run.start.max(region.offset), run.end.min(region.offset + region.size));
        if start < end {
            pin_for_writing(pid, region.address + start - region.offset, end - start)?;
        }
    }
    Ok(())
}

/// Linux pins the pages of a write to another process before it finds that there is nothing to read.
fn pin_for_writing(pid: u32, address: u64, length: u64) -> io::Result<()> {
    let nothing = libc::iovec { iov_base: ptr::null_mut(), iov_len: 1 };
    let pages = libc::iovec { iov_base: address as _, iov_len: length as _ };
    // SAFETY: the source is the null page, so the call fails before it writes a byte.
    unsafe { libc::process_vm_writev(pid as _, &nothing, 1, &pages, 1, 0) };
    let error = io::Error::last_os_error();
    if error.raw_os_error() == Some(libc::EFAULT) { Ok(()) } else { Err(error) }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use rustix::mm::{MapFlags, ProtFlags, mmap};
    use warmfork_layers::Runs;

    use super::*;

    #[test]
    fn pages_become_private_and_keep_their_bytes() {
        let folder = tempfile::tempdir().unwrap();
        let file = fs::File::create_new(folder.path().join(MEMORY_FILE)).unwrap();
        file.write_all_at(&[7; 8 << 12], 0).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the place.
        let start =
            unsafe { mmap(ptr::null_mut(), 6 << 12, access, MapFlags::PRIVATE, &file, 2 << 12) };
        let pid = std::process::id();
        copy(pid, &regions(pid).unwrap(), &Pages::of(&Runs::of_blocks([1, 2, 4, 5, 9]))).unwrap();
        // Only a page that is shared shows a change to the file.
        file.write_all_at(&[9; 8 << 12], 0).unwrap();
        // SAFETY: each page is within the mapping.
        let first_of = |page: usize| unsafe {
            start.unwrap().cast::<u8>().wrapping_add(page << 12).read_volatile()
        };
        assert_eq!([0, 1, 2, 3, 4, 5].map(first_of), [7, 9, 7, 7, 9, 9]);
    }
}
