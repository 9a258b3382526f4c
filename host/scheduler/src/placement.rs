//! Shares a fork's children among the workers that have made offers.

use serde::{Deserialize, Serialize};

/// A worker that lacks all of a snapshot costs 1 more than one that lacks a crumb of it.
const ANY_DOWNLOAD: f64 = 0.25;
const FULL_MEMORY: f64 = 0.1;
const BUSY_CPUS: f64 = 0.1;
const START_PER_CPU: f64 = 0.01;
/// More than any download, so that what a worker holds cannot crowd it.
const CROWDED: f64 = 10.0;
/// A worker is crowded above this multiple of the usual load, unless it is this empty.
const CROWDED_RATIO: f64 = 1.12;
const NEVER_CROWDED_BELOW: f64 = 0.25;

/// What a worker says of one snapshot, and of itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Offer {
    /// Why it cannot run the snapshot.
    pub refusal: Option<String>,
    pub missing_bytes: u64,
    /// How many children it can take now.
    pub room: usize,
    /// The share of its memory that is taken, and what each child adds to that.
    pub load: f64,
    pub load_per_child: f64,
    pub cpus: usize,
    pub busy_cpus: f64,
    pub starts_in_flight: usize,
    /// See [`crate::Candidate::is_sample`].
    #[serde(skip)]
    pub is_sample: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    /// One for each offer.
    pub verdicts: Vec<Verdict>,
    /// The children that found no room.
    pub unplaced: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Verdict {
    pub children: usize,
    /// Of a first child there, if it can take one. The lowest wins.
    pub cost: Option<f64>,
}

/// Gives each child in turn to the worker where it costs least.
pub fn place(snapshot_bytes: u64, count: usize, offers: &[Offer]) -> Decision {
    let usual = usual_load(count, offers);
    let crowded_above = NEVER_CROWDED_BELOW.max(CROWDED_RATIO * usual);
    let cost = |offer: &Offer, earlier| offer.cost(snapshot_bytes, earlier, crowded_above);
    let mut verdicts: Vec<_> =
        offers.iter().map(|offer| Verdict { children: 0, cost: cost(offer, 0) }).collect();
    for placed in 0..count {
        let costs = offers.iter().zip(&mut verdicts);
        let costs = costs.filter_map(|(offer, it)| Some((cost(offer, it.children)?, it)));
        match costs.min_by(|one, other| one.0.total_cmp(&other.0)) {
            Some((_, verdict)) => verdict.children += 1,
            None => return Decision { verdicts, unplaced: count - placed },
        }
    }
    Decision { verdicts, unplaced: 0 }
}

/// The sample's mean, as it would be if all who offered shared the children.
fn usual_load(count: usize, offers: &[Offer]) -> f64 {
    let able: Vec<_> = offers.iter().filter(|offer| offer.refusal.is_none()).collect();
    let share = count as f64 / able.len().max(1) as f64;
    let has_sample = able.iter().any(|offer| offer.is_sample);
    let sample = able.iter().filter(|offer| offer.is_sample || !has_sample);
    let loads: Vec<_> = sample.map(|offer| offer.load + share * offer.load_per_child).collect();
    loads.iter().sum::<f64>() / loads.len().max(1) as f64
}

impl Offer {
    /// Of one more child, after `earlier` ones of the same fork, which have paid for the download.
    fn cost(&self, snapshot_bytes: u64, earlier: usize, crowded_above: f64) -> Option<f64> {
        if self.refusal.is_some() || earlier >= self.room {
            return None;
        }
        let download = match self.missing_bytes {
            missing if missing == 0 || earlier > 0 => 0.0,
            missing => ANY_DOWNLOAD + missing as f64 / snapshot_bytes.max(missing) as f64,
        };
        let (load, cpus) =
            (self.load + earlier as f64 * self.load_per_child, self.cpus.max(1) as f64);
        let crowding = if load > crowded_above { CROWDED * (1.0 + load) } else { 0.0 };
        let busy = BUSY_CPUS * (self.busy_cpus / cpus).min(1.0);
        let starting = START_PER_CPU * (self.starts_in_flight + earlier) as f64 / cpus;
        Some(download + crowding + FULL_MEMORY * load + busy + starting)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lacking(missing_bytes: u64) -> Offer {
        Offer { missing_bytes, room: 100, cpus: 8, is_sample: true, ..Offer::default() }
    }

    fn children(count: usize, offers: &[Offer]) -> Vec<usize> {
        place(1000, count, offers).verdicts.iter().map(|verdict| verdict.children).collect()
    }

    #[test]
    fn what_a_worker_holds_outweighs_its_load_until_it_is_crowded() {
        let busy = Offer { load: 0.2, busy_cpus: 8.0, ..lacking(0) };
        assert_eq!(children(4, &[lacking(1), busy.clone(), lacking(500)]), [0, 4, 0]);
        let crowded = Offer { load: 0.6, ..busy };
        assert_eq!(children(4, &[lacking(100), crowded, lacking(500)]), [4, 0, 0]);
    }

    #[test]
    fn memory_cpus_and_starts_each_break_a_tie() {
        for worse in [
            Offer { load: 0.1, ..lacking(0) },
            Offer { busy_cpus: 1.0, ..lacking(0) },
            Offer { starts_in_flight: 1, ..lacking(0) },
        ] {
            assert_eq!(children(1, &[worse, lacking(0)]), [0, 1]);
        }
    }

    #[test]
    fn a_fan_out_spreads_over_those_that_can_run_it() {
        let unable = Offer { refusal: Some("another vendor".into()), ..lacking(0) };
        let offers = [unable, lacking(0), lacking(900)];
        assert_eq!(children(150, &offers), [0, 100, 50]);
        let decision = place(1000, 230, &offers);
        assert_eq!((decision.unplaced, decision.verdicts[0].cost), (30, None));
    }
}
