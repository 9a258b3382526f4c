//! Supplies one guest's pages through userfaultfd, for memory that cannot be mapped.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use linux_raw_sys::general::{UFFD_EVENT_PAGEFAULT, uffd_msg, uffdio_copy};
use linux_raw_sys::ioctl::UFFDIO_COPY;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use warmfork_control::Channel;
use warmfork_control::servers::{MAX_WORKING_SET_PAGES, PageCommand, Region};
use warmfork_layers::{BLOCK_BYTES, Reader, Runs, Stack, sparse};

/// Where a fault's address is in a `uffd_msg`.
const ADDRESS_AT: usize = 16;

/// `files` are its control channel, the userfaultfd, a stack, and perhaps a working set.
pub fn run(files: Vec<OwnedFd>, regions: &[Region]) -> ! {
    super::become_server(c"warmfork-pages", files, |files| {
        super::install_filter(&[UFFDIO_COPY])?;
        let mut files = files.into_iter();
        let mut next = || files.next().context("a descriptor is missing");
        let (control, faults) = (Channel::from(next()?), next()?);
        let memory = Stack::receive(&mut files)?.into_reader();
        let (touched, waiting) = Default::default();
        let mut server = Server { faults, memory, regions, touched, waiting };
        if let Some(file) = files.next() {
            let working_set = Runs::decode(&sparse::read_whole(&file.into(), 1 << 20)?)?;
            let mut pages = working_set.chunks(BLOCK_BYTES).take(MAX_WORKING_SET_PAGES);
            pages.try_for_each(|page| server.supply(page.start))?;
        }
        server.serve(&control)
    })
}

struct Server<'a> {
    faults: OwnedFd,
    memory: Reader,
    regions: &'a [Region],
    touched: Vec<u32>,
    /// The addresses of faults that were read, and are not answered yet.
    waiting: VecDeque<u64>,
}

impl Server<'_> {
    fn serve(&mut self, control: &Channel) -> Result<()> {
        loop {
            while let Some(address) = self.waiting.pop_front() {
                self.answer(address)?;
            }
            let mut polled =
                [PollFd::new(control, PollFlags::IN), PollFd::new(&self.faults, PollFlags::IN)];
            retry_on_intr(|| poll(&mut polled, None))?;
            if !polled[0].revents().is_empty() {
                let answer: Result<&[u32], String> = match control.receive()? {
                    None => return Ok(()),
                    Some((PageCommand::Ping, _)) => Ok(&[]),
                    Some((PageCommand::Touched, _)) => Ok(&self.touched),
                    Some((PageCommand::Mark(text), _)) => Err(text),
                };
                control.send(&answer, &[])?;
            }
            self.read_event()?;
        }
    }

    fn read_event(&mut self) -> Result<()> {
        let mut message = [0; size_of::<uffd_msg>()];
        match rustix::io::read(&self.faults, &mut message) {
            Ok(_) if u32::from(message[0]) == UFFD_EVENT_PAGEFAULT => {
                let address = message[ADDRESS_AT..].first_chunk().expect("a whole message");
                self.waiting.push_back(u64::from_ne_bytes(*address) & !(BLOCK_BYTES - 1));
            }
            // A page that the balloon removes is free, so it may come back as the snapshot has it.
            Ok(_) | Err(Errno::AGAIN) => {}
            Err(error) => return Err(error).context("reading a page fault"),
        }
        Ok(())
    }

    fn answer(&mut self, address: u64) -> Result<()> {
        let offset = self.regions.iter().find_map(|region| {
            let within = address.checked_sub(region.address).filter(|within| *within < region.size);
            region.offset.checked_add(within?)
        });
        let offset = offset.context("a fault outside the guest's memory")?;
        if self.touched.len() < MAX_WORKING_SET_PAGES {
            self.touched.push((offset / BLOCK_BYTES) as u32);
        }
        self.supply(offset)
    }

    fn supply(&mut self, offset: u64) -> Result<()> {
        let address = self.regions.iter().find_map(|region| {
            let within = offset.checked_sub(region.offset).filter(|within| *within < region.size);
            region.address.checked_add(within?)
        });
        let dst = address.context("a page outside the guest's memory")?;
        let mut page = [0; BLOCK_BYTES as usize];
        self.memory.read_at(&mut page, offset).context("reading a page")?;
        let mut copy =
            uffdio_copy { dst, src: page.as_ptr() as u64, len: BLOCK_BYTES, mode: 0, copy: 0 };
        // SAFETY: this request reads `page` and writes `copy`; `dst` is in another process.
        while unsafe { libc::ioctl(self.faults.as_raw_fd(), UFFDIO_COPY.into(), &mut copy) } != 0 {
            match Errno::from_io_error(&io::Error::last_os_error()) {
                // The page is there already, or its monitor has gone.
                Some(Errno::EXIST | Errno::SRCH | Errno::NOENT) => break,
                // Firecracker is removing pages, and cannot finish until we have read of it.
                Some(Errno::AGAIN) => self.read_event().map(|()| std::thread::yield_now())?,
                _ => return Err(io::Error::last_os_error()).context("supplying a page"),
            }
        }
        Ok(())
    }
}
