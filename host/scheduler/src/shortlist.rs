//! Which workers to ask, in a fleet that is too large to ask them all.

/// Of each kind: those that a snapshot's line has run on, its image's homes, and a sample.
const NEAR: usize = 6;
const HOMES: usize = 6;
const SAMPLED: usize = 4;

/// A name, hashed once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Seat(u64);

impl Seat {
    pub fn of(name: &str) -> Self {
        let hash = blake3::hash(name.as_bytes());
        Self(u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes")))
    }

    /// Rendezvous hashing: all workers agree on this order, and one that leaves disturbs no other.
    fn rank_for(self, key: u64) -> u64 {
        let product = u128::from(self.0 ^ key) * 0x9e37_79b9_7f4a_7c15;
        (product as u64 ^ (product >> 64) as u64).wrapping_mul(0xbf58_476d_1ce4_e5b9)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Candidate {
    /// Among the workers.
    pub index: usize,
    /// It was picked by chance, and so its load stands for the fleet's.
    pub is_sample: bool,
}

/// `near` are the workers that took a snapshot and its ancestors, nearest first. `breadth` is 1,
/// or more when that many had no room. `chance` is any random number.
pub fn shortlist(
    workers: &[Seat],
    (near, image): (&[Seat], Seat),
    breadth: usize,
    chance: u64,
) -> Vec<Candidate> {
    if workers.len() <= (NEAR + HOMES + SAMPLED) * breadth {
        return (0..workers.len()).map(|index| Candidate { index, is_sample: true }).collect();
    }
    let first = |key: u64, count: usize| {
        let ranked = workers.iter().enumerate().map(|(index, seat)| (seat.rank_for(key), index));
        let mut ranked: Vec<_> = ranked.collect();
        ranked.select_nth_unstable(count);
        ranked.into_iter().take(count).map(|(_, index)| index)
    };
    let sampled = first(chance, SAMPLED * breadth);
    let mut chosen: Vec<_> = sampled.map(|index| Candidate { index, is_sample: true }).collect();
    let near = near.iter().filter_map(|seat| workers.iter().position(|it| it == seat)).take(NEAR);
    for index in near.chain(first(image.0, HOMES * breadth)) {
        if chosen.iter().all(|it| it.index != index) {
            chosen.push(Candidate { index, is_sample: false });
        }
    }
    chosen
}
