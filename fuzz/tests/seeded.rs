//! Each fuzz target on its seeds, and on mutations of them that are the same in every run.

use std::panic;

use fastrand::Rng;
use warmfork_fuzz::{TARGETS, Target};

/// Values at which lengths and offsets go wrong.
const EDGES: [u64; 8] = [0, 1, 0x7f, 4096, 1 << 31, 1 << 43, i64::MAX as u64, u64::MAX];
const FULL_SIZE_FACTOR: usize = 30;

/// Each target, and how many mutations take about a second.
macro_rules! seeded {
    ($($name:ident: $count:expr),*) => {
        $(#[test]
        fn $name() {
            survives(Target::named(stringify!($name)).unwrap(), $count);
        })*

        #[test]
        fn every_target_is_listed_here() {
            assert_eq!(TARGETS.map(|target| target.name), [$(stringify!($name)),*]);
        }
    };
}

seeded!(link: 20_000, virtio: 2000, vsock: 1000, frames: 20_000, manifest: 20_000, layers: 5000, pack: 400, image: 400);

fn survives(target: &Target, count: usize) {
    let seeds = (target.seeds)();
    for (index, seed) in seeds.iter().enumerate() {
        assert!(target.run(seed), "seed {index} was refused");
    }
    let is_full = std::env::var("WARMFORK_TEST_SIZE").is_ok_and(|size| size == "full");
    let count = if is_full { count * FULL_SIZE_FACTOR } else { count };
    let (mut random, mut accepted) = (Rng::with_seed(1), 0);
    for _ in 0..count {
        let mut input = random.choice(&seeds).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            mutate(&mut input, &seeds, &mut random);
        }
        let Ok(is_accepted) = panic::catch_unwind(|| target.run(&input)) else {
            panic!("{} failed on b\"{}\"", target.name, input.escape_ascii());
        };
        accepted += usize::from(is_accepted);
    }
    // Otherwise the mutations stop at the parser's door, or never meet its refusals.
    assert!((count / 100..count).contains(&accepted), "{accepted} of {count} were accepted");
}

fn mutate(input: &mut Vec<u8>, seeds: &[Vec<u8>], random: &mut Rng) {
    let start = random.usize(..=input.len());
    let edge = random.choice(EDGES).unwrap().wrapping_sub(random.u64(..2));
    let (removed, inserted) = match random.u8(..6) {
        0 => (1, vec![random.u8(..)]),
        1 => (1, Vec::from_iter(input.get(start).map(|byte| byte ^ 1 << random.u8(..8)))),
        2 => (random.usize(1..16), Vec::new()),
        3 => (8, edge.to_le_bytes().into()),
        4 => (1, postcard::to_stdvec(&edge).unwrap()),
        _ => {
            let other = random.choice(seeds).unwrap();
            (0, other.iter().skip(random.usize(..other.len())).take(64).copied().collect())
        }
    };
    input.splice(start..input.len().min(start + removed), inserted);
}
