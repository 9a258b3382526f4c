use std::sync::mpsc::{Receiver, channel};

use super::super::test_driver::{Driver, NEXT, WRITABLE};
use super::*;

const MIB: u32 = 1 << 20;

fn balloon() -> (Balloon, Receiver<(u64, u64)>) {
    let (sender, discarded) = channel();
    let note = move |run: Range<u64>| sender.send((run.start >> 20, run.end >> 20)).unwrap();
    (Balloon::new(note), discarded)
}

#[test]
fn reported_pages_are_discarded_in_runs_and_handed_back() {
    let (balloon, discarded) = balloon();
    let mut driver = Driver::new(balloon);
    let more = WRITABLE | NEXT;
    let report =
        [(12 << 20, 2 * MIB, more, 1), (32 << 20, MIB, more, 2), (8 << 20, 4 * MIB, WRITABLE, 0)];
    driver.offer_raw(REPORTS, &report);
    assert_eq!(Vec::from_iter(discarded.try_iter()), [(8, 14), (32, 33)]);
    assert_eq!(driver.collect(REPORTS, true), Some(Vec::new()));
    assert_eq!(driver.interrupts.try_iter().count(), 1);
}

#[test]
fn nothing_else_is_discarded() {
    let (balloon, discarded) = balloon();
    let mut driver = Driver::new(balloon);
    let (free, past_the_end) = ((8 << 20, MIB, WRITABLE, 0), (63 << 20, 2 * MIB, WRITABLE, 0));
    let to_be_read = (8 << 20, MIB, 0, 0);
    for (queue, buffer) in [(0, free), (1, free), (REPORTS, past_the_end), (REPORTS, to_be_read)] {
        driver.offer_raw(queue, &[buffer]);
        assert_eq!(driver.collect(queue, true), Some(Vec::new()));
    }
    assert_eq!(discarded.try_iter().count(), 0);
}

#[test]
fn noise_discards_nothing_outside_the_memory() {
    let check = |run: Range<u64>| assert!(run.end <= 64 << 20, "{run:?}");
    let mut driver = Driver::new(Balloon::new(check));
    driver.misbehave();
    driver.restore_with(Balloon::new(check));
}
