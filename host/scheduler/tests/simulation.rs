//! The real scheduler beside least-loaded placement, on a made-up tree search.

use std::collections::{BTreeMap, HashMap, VecDeque};

use warmfork_scheduler::{Offer, Seat, place, shortlist};

const MIB: u64 = 1 << 20;
const SLOTS: usize = 160;
const LIVE_PER_WORKER: usize = 100;
const CACHE_BYTES: u64 = 200 << 30;
const MAX_DEPTH: usize = 12;

#[derive(Clone)]
struct Snapshot {
    /// Each layer's number and size, with its task's image first.
    layers: Vec<(usize, u64)>,
    near: Vec<Seat>,
}

#[derive(Default)]
struct Worker {
    live: usize,
    /// When each layer was last used, and the same by age.
    held: HashMap<usize, u64>,
    by_age: BTreeMap<u64, (usize, u64)>,
    held_bytes: u64,
}

impl Worker {
    fn missing(&self, snapshot: &Snapshot) -> u64 {
        snapshot.layers.iter().filter(|it| !self.held.contains_key(&it.0)).map(|it| it.1).sum()
    }

    fn hold(&mut self, snapshot: &Snapshot, clock: &mut u64) {
        for &(layer, bytes) in &snapshot.layers {
            *clock += 1;
            match self.held.insert(layer, *clock) {
                Some(before) => drop(self.by_age.remove(&before)),
                None => self.held_bytes += bytes,
            }
            self.by_age.insert(*clock, (layer, bytes));
        }
        while self.held_bytes > CACHE_BYTES {
            let (_, (layer, bytes)) = self.by_age.pop_first().unwrap();
            self.held.remove(&layer);
            self.held_bytes -= bytes;
        }
    }
}

struct Fleet {
    workers: Vec<Worker>,
    seats: Vec<Seat>,
    chance: fastrand::Rng,
}

type Policy = fn(&mut Fleet, &Snapshot, usize) -> Vec<usize>;

fn by_the_scheduler(fleet: &mut Fleet, snapshot: &Snapshot, count: usize) -> Vec<usize> {
    let image = Seat::of(&format!("image-{}", snapshot.layers[0].0));
    let asked = shortlist(&fleet.seats, (&snapshot.near, image), 1, fleet.chance.u64(..));
    let offer = |candidate: &warmfork_scheduler::Candidate| {
        let worker = &fleet.workers[candidate.index];
        Offer {
            missing_bytes: worker.missing(snapshot),
            room: SLOTS - worker.live,
            load: worker.live as f64 / SLOTS as f64,
            load_per_child: 1.0 / SLOTS as f64,
            cpus: 64,
            busy_cpus: 64.0 * worker.live as f64 / SLOTS as f64,
            is_sample: candidate.is_sample,
            ..Offer::default()
        }
    };
    let offers: Vec<_> = asked.iter().map(offer).collect();
    let decision = place(snapshot.layers.iter().map(|it| it.1).sum(), count, &offers);
    assert_eq!(decision.unplaced, 0);
    let shares = asked.iter().zip(decision.verdicts);
    shares.flat_map(|(it, verdict)| vec![it.index; verdict.children]).collect()
}

/// A whole fork goes to one worker, which downloads far less than placing each child would.
fn on_the_least_loaded(fleet: &mut Fleet, _: &Snapshot, count: usize) -> Vec<usize> {
    let (total, start) = (fleet.workers.len(), fleet.chance.usize(..fleet.workers.len()));
    let all = (start..total).chain(0..start);
    vec![all.min_by_key(|&index| fleet.workers[index].live).unwrap(); count]
}

/// The bytes downloaded from empty caches on, and the busiest worker's worst ratio to the mean
/// once the fleet has filled. Both policies get the same trace.
fn simulate(size: usize, policy: Policy) -> (u64, f64) {
    let (mut trace, target) = (fastrand::Rng::with_seed(8), size * LIVE_PER_WORKER);
    let mut fleet = Fleet {
        workers: (0..size).map(|_| Worker::default()).collect(),
        seats: (0..size).map(|index| Seat::of(&format!("worker-{index}"))).collect(),
        chance: fastrand::Rng::with_seed(1),
    };
    let tasks: Vec<_> = (0..size / 2).map(|task| (task, trace.u64(1024..4096) * MIB)).collect();
    let mut live = VecDeque::<(usize, Snapshot)>::new();
    let (mut layers, mut made, mut clock, mut downloaded, mut busiest) = (size, 0, 0, 0, 0.0_f64);
    while made < 3 * target {
        let (snapshot, count) = if live.len() < target {
            let root = Snapshot { layers: vec![tasks[trace.usize(..tasks.len())]], near: vec![] };
            (root, trace.usize(8..=16))
        } else {
            // A sandbox ends, and three in ten are promising enough to be branched first.
            let (index, mut snapshot) = live.swap_remove_back(trace.usize(..live.len())).unwrap();
            fleet.workers[index].live -= 1;
            if trace.f64() > 0.3 || snapshot.layers.len() > MAX_DEPTH {
                continue;
            }
            layers += 1;
            snapshot.layers.push((layers, trace.u64(8..64) * MIB));
            snapshot.near.insert(0, fleet.seats[index]);
            fleet.workers[index].hold(&snapshot, &mut clock);
            (snapshot, trace.usize(2..=4))
        };
        for index in policy(&mut fleet, &snapshot, count) {
            let worker = &mut fleet.workers[index];
            downloaded += worker.missing(&snapshot);
            worker.hold(&snapshot, &mut clock);
            worker.live += 1;
            live.push_back((index, snapshot.clone()));
            made += 1;
        }
        if made >= target {
            let most = fleet.workers.iter().map(|worker| worker.live).max().unwrap();
            busiest = busiest.max(most as f64 * size as f64 / live.len() as f64);
        }
    }
    (downloaded, busiest)
}

#[test]
fn a_tree_search_downloads_little_and_stays_balanced() {
    let (ours, busiest) = simulate(1000, by_the_scheduler);
    let (plain, plain_busiest) = simulate(1000, on_the_least_loaded);
    let ratio = ours as f64 / plain as f64;
    println!(
        "downloaded {} GiB, {ratio:.3} of least-loaded's {} GiB; the busiest worker had {busiest:.2} \
         times the mean, and there {plain_busiest:.2}",
        ours >> 30,
        plain >> 30
    );
    assert!(ratio <= 0.2 && busiest <= 1.25);
}
