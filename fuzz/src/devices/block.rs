//! virtio-blk does what a plain array of sectors would, and never writes to its image.

use std::fs::File;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use warmfork_builtin::fuzzing::{Block, Driver};
use warmfork_layers::{CowDisk, Overlay, Stack, sparse};

use super::{Mischief, recover};
use crate::script::{self, file_of};

const SECTOR_BYTES: usize = 512;
/// More than the device copies at once, and it ends inside a block.
const DISK_BYTES: usize = 161 * SECTOR_BYTES;
const IMAGE: [u8; 2 * 4096] = [7; 2 * 4096];
const READ: u32 = 0;
const WRITE: u32 = 1;

#[derive(Serialize, Deserialize)]
enum Step {
    Request(Request),
    Mischief(Mischief),
}

#[derive(Serialize, Deserialize)]
struct Request {
    kind: u32,
    sector: u64,
    sectors: u8,
    odd_bytes: u8,
    /// Where the buffers are divided between descriptors.
    cut: u16,
}

pub fn check(input: &[u8]) -> bool {
    let image = Arc::new(file_of(&IMAGE, DISK_BYTES as u64));
    let mut driver = Driver::new(block(&image));
    let original = sparse::read_whole(&image, u64::MAX).unwrap();
    let (mut model, mut is_any_served) = (Some(original.clone()), false);
    for step in script::steps(input) {
        match step {
            Step::Request(request) => is_any_served |= request.send(&mut driver, model.as_mut()),
            Step::Mischief(mischief) => {
                model = None;
                mischief.commit(&mut driver);
            }
        }
    }
    assert!(sparse::read_whole(&image, u64::MAX).unwrap() == original, "the image has changed");

    let mut disk = vec![0; DISK_BYTES];
    driver.transport.device.disk.read_at(&mut disk, 0).unwrap();
    assert!(model.is_none_or(|model| model == disk), "the disk is not what was written");
    recover(&mut driver, block(&image));
    let probe = Request { kind: READ, sector: 15, sectors: 2, odd_bytes: 0, cut: 0 };
    assert!(probe.send(&mut driver, Some(&mut disk)));
    is_any_served
}

fn block(image: &Arc<File>) -> Block {
    let overlay = file_of(&[], 0);
    Overlay::create(&overlay, DISK_BYTES as u64).unwrap();
    Block::new(CowDisk::open(overlay, Stack::flat(image.clone()).unwrap()).unwrap())
}

impl Request {
    /// Whether the device is known to have served it.
    fn send(&self, driver: &mut Driver<Block>, model: Option<&mut Vec<u8>>) -> bool {
        let length = usize::from(self.sectors) * SECTOR_BYTES + usize::from(self.odd_bytes);
        let data = vec![self.cut as u8; if self.kind == WRITE { length } else { 0 }];
        let header = [u64::from(self.kind), self.sector].map(u64::to_le_bytes);
        let (sent, room) = ([header.as_flattened(), &data].concat(), length - data.len() + 1);
        let (front, back) = sent.split_at(usize::from(self.cut) % sent.len());
        let first_room = usize::from(self.cut) % room;
        driver.offer(0, &[front, back], &[first_room, room - first_room]);

        let Some(model) = model else { return false };
        let mut reply = driver.collect(0, false).expect("the request is answered");
        let status = reply.pop().unwrap();
        let start = (self.sector as usize).saturating_mul(SECTOR_BYTES);
        let sectors = model.get_mut(start..start.saturating_add(length));
        match (self.kind, sectors.filter(|_| self.odd_bytes == 0)) {
            (READ, Some(sectors)) => assert!(status == 0 && reply == sectors),
            (WRITE, Some(sectors)) => {
                assert_eq!(status, 0);
                sectors.copy_from_slice(&data);
            }
            (READ | WRITE, None) => assert_eq!(status, 1),
            _ => assert_eq!(status, 2),
        }
        status == 0
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let request = |kind, sector, sectors| {
        Step::Request(Request { kind, sector, sectors, odd_bytes: 0, cut: 700 })
    };
    let honest = script::encode(&[request(WRITE, 3, 9), request(READ, 1, 160), request(8, 0, 0)]);
    let mischief = script::encode(&Vec::from_iter(Mischief::samples(0).map(Step::Mischief)));
    vec![[&honest[..], &mischief, &honest].concat(), honest]
}
