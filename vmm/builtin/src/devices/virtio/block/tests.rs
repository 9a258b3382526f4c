use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use warmfork_control::builtin::DiskRates;

use super::super::mmio::register;
use super::super::test_driver::{Driver, INDIRECT, NEXT, WRITABLE, areas};
use super::*;

const SECTORS: u64 = 32 * 1024;

/// Its first sector is all sevens.
fn block() -> Block {
    let [overlay, image] = [(); 2].map(|()| tempfile::tempfile().unwrap());
    image.set_len(SECTORS * SECTOR_BYTES).unwrap();
    image.write_all_at(&[7; 512], 0).unwrap();
    warmfork_layers::Overlay::create(&overlay, SECTORS * SECTOR_BYTES).unwrap();
    Block::new(CowDisk::open(overlay, warmfork_layers::Stack::flat(image.into()).unwrap()).unwrap())
}

fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind), sector].map(u64::to_le_bytes).concat()
}

/// The data, then the status.
fn request(driver: &mut Driver<Block>, readable: &[&[u8]], writable: &[usize]) -> (Vec<u8>, u8) {
    driver.offer(0, readable, writable);
    let mut bytes = driver.collect(0, false).unwrap();
    let status = bytes.pop().unwrap();
    (bytes, status)
}

fn assert_works(driver: &mut Driver<Block>) {
    assert_eq!(request(driver, &[&header(READ, 0)], &[512, 1]), (vec![7; 512], OK));
}

#[test]
fn data_reads_back_however_it_is_split() {
    let mut driver = Driver::new(block());
    let data: Vec<u8> = (0..150 * 1024).map(|index: u32| (index % 251) as u8).collect();
    let start = header(WRITE, 1);
    let pieces = [&start[..5], &start[5..], &data[..1000], &data[1000..]];
    assert_eq!(request(&mut driver, &pieces, &[1]).1, OK);
    let (read, status) = request(&mut driver, &[&header(READ, 0)], &[700, 0, data.len() - 187]);
    assert_eq!((&read[..512], &read[512..], status), (&[7; 512][..], &data[..], OK));

    let mut capacity = [0; 8];
    driver.transport.read(register::CONFIG, &mut capacity);
    assert_eq!(u64::from_le_bytes(capacity), SECTORS);
}

#[test]
fn bad_requests_get_a_status_and_change_nothing() {
    let mut driver = Driver::new(block());
    let mut status = |readable: &[&[u8]], room| request(&mut driver, readable, &[room, 1]).1;
    assert_eq!(status(&[&header(READ, SECTORS - 1)], 1024), IO_ERROR);
    assert_eq!(status(&[&header(READ, 0)], MAX_REQUEST_BYTES + 512), IO_ERROR);
    assert_eq!(status(&[&header(WRITE, 1 << 55), &[1; 512]], 0), IO_ERROR);
    assert_eq!(status(&[&header(WRITE, 0), &[1; 100]], 0), IO_ERROR);
    assert_eq!(status(&[&[0; 15]], 512), IO_ERROR);
    assert_eq!(status(&[&header(8, 0)], 20), UNSUPPORTED);
    assert_works(&mut driver);
}

#[test]
fn malformed_chains_come_back_untouched() {
    let mut driver = Driver::new(block());
    let spare = 60 << 20;
    let looped = [(spare, 16, NEXT, 1), (spare, 513, WRITABLE | NEXT, 1)];
    let outside = [(spare, 16, NEXT, 1), (u64::MAX - 8, 513, WRITABLE, 0)];
    let overlong = [(spare, 16, NEXT, 1), (spare, u32::MAX, WRITABLE, 0)];
    let nested = [(areas(0)[0], 4096, INDIRECT, 0); 2];
    for chain in [nested, looped, outside, overlong] {
        driver.offer_raw(0, &chain);
        assert_eq!(driver.collect(0, true), Some(Vec::new()));
    }
    assert_works(&mut driver);
}

#[test]
fn it_interrupts_only_when_the_driver_has_caught_up() {
    let mut driver = Driver::new(block());
    assert_works(&mut driver);
    assert_works(&mut driver);
    assert_eq!(driver.interrupts.try_iter().count(), 1);
    assert_eq!(driver.collect(0, true), None);
    driver.restore_with(block());
    assert_works(&mut driver);
    assert_eq!(driver.interrupts.try_iter().count(), 1);
}

/// Zero is no limit.
fn limited(bytes: u64, operations: u64) -> Driver<Block> {
    let [bytes_per_second, operations_per_second] = [bytes, operations].map(NonZeroU64::new);
    let limiter = Limiter::new(DiskRates { bytes_per_second, operations_per_second }).unwrap();
    Driver::new(Block { limiter, ..block() })
}

fn finished(driver: &mut Driver<Block>) -> usize {
    std::iter::from_fn(|| driver.collect(0, true)).count()
}

#[test]
fn either_limit_paces_requests_by_its_timer() {
    for mut driver in [limited(40 * 512, 0), limited(0, 40)] {
        let started = Instant::now();
        (0..61).for_each(|_| driver.offer(0, &[&header(READ, 0)], &[513]));
        let mut count = finished(&mut driver);
        assert!(count >= 40, "a second's worth comes at once, not {count}");
        while driver.transport.device.has_backlog {
            let timer = driver.transport.device.limiter.as_ref().unwrap().timer();
            let patience = Timespec { tv_sec: 30, tv_nsec: 0 };
            assert_eq!(poll(&mut [PollFd::new(&timer, PollFlags::IN)], Some(&patience)), Ok(1));
            driver.transport.drive(|block, queues| block.notify(0, queues));
            count += finished(&mut driver);
        }
        assert_eq!(count, 61);
        assert!(started.elapsed() >= Duration::from_millis(499));
    }
}

#[test]
fn requests_that_a_limit_holds_back_survive_a_restore() {
    let mut driver = limited(1, 0);
    (0..3).for_each(|_| driver.offer(0, &[&header(READ, 0)], &[513]));
    assert_eq!((finished(&mut driver), driver.transport.device.has_backlog), (1, true));
    driver.restore_with(block());
    driver.transport.drive(|block, queues| block.notify(0, queues));
    assert_eq!(finished(&mut driver), 2);
    assert_works(&mut driver);
}

#[test]
fn features_that_were_not_offered_stop_the_device() {
    let mut driver = Driver::new(block());
    driver.transport.write(register::DRIVER_FEATURES, 0b101);
    driver.transport.write(register::STATUS, 0xf);
    driver.offer(0, &[&header(READ, 0)], &[513]);
    assert_eq!(driver.collect(0, true), None);
}

#[test]
fn noise_leaves_a_device_that_can_be_restored() {
    let mut driver = Driver::new(block());
    driver.misbehave();
    driver.restore_with(block());
}
