//! virtio-balloon discards what was reported as free, and nothing outside the guest's memory.

use std::ops::Range;
use std::sync::mpsc::{Receiver, channel};

use serde::{Deserialize, Serialize};
use warmfork_builtin::fuzzing::{Balloon, Driver, MEMORY_BYTES, NEXT, WRITABLE};
use warmfork_layers::Runs;

use super::{Mischief, recover};
use crate::script;

const REPORTS: u8 = 2;

#[derive(Serialize, Deserialize)]
enum Step {
    /// The address and length of each buffer.
    Offer {
        queue: u8,
        buffers: [(u64, u32); 3],
    },
    Mischief(Mischief),
}

pub fn check(input: &[u8]) -> bool {
    let (sender, discarded) = channel();
    let mut driver = Driver::new(Balloon::new(move |run| {
        assert!(run.start < run.end && run.end <= MEMORY_BYTES, "{run:?} is not memory");
        sender.send(run).unwrap();
    }));
    let (mut is_modelled, mut is_any_served) = (true, false);
    for step in script::steps(input) {
        match step {
            Step::Offer { queue, buffers } => {
                let found = offer(&mut driver, queue % 3, buffers, &discarded);
                assert!(!is_modelled || found == expected(queue % 3, buffers), "{found:?}");
                is_any_served |= !found.is_empty();
            }
            Step::Mischief(mischief) => {
                is_modelled = false;
                mischief.commit(&mut driver);
                discarded.try_iter().for_each(drop);
            }
        }
    }
    recover(&mut driver, Balloon::new(drop));
    assert_eq!(offer(&mut driver, REPORTS, [(0, 4096); 3], &discarded), Runs::of_blocks([0]));
    is_any_served
}

fn offer(
    driver: &mut Driver<Balloon>,
    queue: u8,
    buffers: [(u64, u32); 3],
    discarded: &Receiver<Range<u64>>,
) -> Runs {
    let descriptor = |((address, length), next)| {
        (address, length, if next < 3 { WRITABLE | NEXT } else { WRITABLE }, next)
    };
    driver.offer_raw(queue.into(), &Vec::from_iter(buffers.into_iter().zip(1..).map(descriptor)));
    discarded.try_iter().collect()
}

/// A chain with one buffer outside the memory counts for nothing.
fn expected(queue: u8, buffers: [(u64, u32); 3]) -> Runs {
    let is_memory = |&(start, length): &(u64, u32)| {
        length == 0 || start.saturating_add(length.into()) <= MEMORY_BYTES
    };
    match queue == REPORTS && buffers.iter().all(is_memory) {
        true => buffers.iter().map(|&(start, length)| start..start + u64::from(length)).collect(),
        false => Runs::default(),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let buffers = [(8 << 20, 4 << 20), (10 << 20, 4096), (MEMORY_BYTES - 4096, 4096)];
    let honest = || [REPORTS, 0].map(|queue| Step::Offer { queue, buffers }).into_iter();
    let mixed = honest().chain(Mischief::samples(REPORTS).map(Step::Mischief)).chain(honest());
    vec![script::encode(&Vec::from_iter(honest())), script::encode(&Vec::from_iter(mixed))]
}
