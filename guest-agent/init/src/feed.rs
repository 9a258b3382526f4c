//! Bytes on their way into a descriptor that does not block. Each caller is answered when its own
//! have been taken, which is what holds the host back.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use warmfork_protocol::Reply;

use crate::host::{Caller, Host, refusal};

/// A caller who leaves does not take its bytes back.
const MAX_WAITING: usize = 16;

#[derive(Default)]
pub struct Feed {
    queue: VecDeque<(Caller, Vec<u8>)>,
    /// How much of the first has been taken.
    taken: usize,
}

impl Feed {
    pub fn push(&mut self, caller: Caller, bytes: Vec<u8>) {
        self.queue.push_back((caller, bytes));
    }

    pub fn is_full(&self) -> bool {
        self.queue.len() >= MAX_WAITING
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn advance(&mut self, target: BorrowedFd<'_>, host: &mut Host) {
        while let Some((caller, bytes)) = self.queue.front() {
            let reply = match rustix::io::write(target, &bytes[self.taken..]) {
                Ok(count) if self.taken + count < bytes.len() => {
                    self.taken += count;
                    continue;
                }
                Ok(_) => Reply::Done,
                Err(Errno::AGAIN) => return,
                Err(_) => return self.give_up(host),
            };
            host.reply(*caller, reply);
            self.queue.pop_front();
            self.taken = 0;
        }
    }

    pub fn give_up(&mut self, host: &mut Host) {
        for (caller, _) in std::mem::take(self).queue {
            host.reply(caller, refusal(&Errno::PIPE.into()));
        }
    }
}
