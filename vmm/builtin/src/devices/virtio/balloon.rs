//! virtio-balloon, for its free page reporting alone: it never asks to be inflated.
//!
//! The driver takes free pages out of use, offers them as buffers, and uses them again once they
//! are handed back. It expects nothing of what they then hold.

use std::ops::Range;

use warmfork_layers::Runs;

use super::Device;
use super::queue::Queue;

const FREE_PAGE_REPORTING: u64 = 1 << 5;
/// After those for inflating and deflating. Queues of features that are not offered have no number.
const REPORTS: usize = 2;
/// For one notification. Linux reports 128 MiB at a time, and the rest may lawfully be kept.
const MAX_DISCARDED_BYTES: u64 = 1 << 30;

pub struct Balloon {
    discard: Box<dyn FnMut(Range<u64>) + Send>,
}

impl Balloon {
    /// `discard` is given guest addresses that are memory, and that the guest has no use for.
    pub fn new(discard: impl FnMut(Range<u64>) + Send + 'static) -> Self {
        Self { discard: Box::new(discard) }
    }
}

impl Device for Balloon {
    const ID: u32 = 5;
    const QUEUES: usize = 3;
    const FEATURES: u64 = FREE_PAGE_REPORTING;

    /// The pages that it wants, and those that it has.
    fn config(&self) -> Vec<u8> {
        vec![0; 8]
    }

    fn notify(&mut self, index: usize, queues: &mut [Queue]) {
        let chains = queues[index].take_all();
        if index == REPORTS {
            let free: Runs = chains.iter().flat_map(|chain| chain.writable.addresses()).collect();
            let mut allowed = MAX_DISCARDED_BYTES;
            for run in free.iter() {
                let Some(left) = allowed.checked_sub(run.end - run.start) else { break };
                allowed = left;
                (self.discard)(run.clone());
            }
        }
        chains.into_iter().for_each(|chain| queues[index].finish(chain));
    }
}

#[cfg(test)]
mod tests;
