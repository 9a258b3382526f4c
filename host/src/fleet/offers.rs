//! Asking workers what a fork would cost them, and answering that.

use std::sync::atomic::Ordering;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use warmfork_scheduler::{Offer, Seat, Verdict, place, shortlist};
use warmfork_snapshots::Summary;

use super::status::busy_cpus;
use super::{Member, Worker};
use crate::guest::random_bytes;
use crate::{Error, ErrorCode, Rung};

/// Ends a refusal that may pass.
const FOR_NOW: &str = ", for now";

/// A snapshot to be forked.
#[derive(Serialize, Deserialize)]
pub struct Wanted {
    tag: String,
    summary: Summary,
    /// Each one's name, and the bytes that it holds.
    files: Vec<(String, u64)>,
    child_bytes: u64,
}

/// Where the children of one fork would go now.
pub struct Plan {
    pub snapshot_bytes: u64,
    /// One for each worker that was considered, the best first.
    pub shares: Vec<Share>,
    pub unplaced: usize,
    /// Whether every worker was considered.
    pub is_exhaustive: bool,
}

pub struct Share {
    pub worker: Worker,
    pub offer: Offer,
    pub verdict: Verdict,
    /// A worker that did not answer may do so later.
    pub has_answered: bool,
}

impl Member {
    /// `None` for a tag that each worker has for itself. `breadth` is 1, or more to ask more
    /// workers. Those named in `failed` get none.
    pub async fn plan(
        &self,
        tag: &str,
        (count, limit_mib): (usize, Option<u64>),
        (breadth, failed): (usize, &[String]),
    ) -> Result<Option<Plan>, Error> {
        let Some(record) = self.tags.record_to_fork(tag).await? else { return Ok(None) };
        let (near, image) = record.whereabouts();
        let near: Vec<_> = near.into_iter().map(Seat::of).collect();
        let memory_mib = u64::from(record.summary.machine.memory_mib);
        let wanted = Wanted {
            tag: tag.into(),
            summary: record.summary.clone(),
            files: record.sizes().into_iter().map(|(name, bytes)| (name.into(), bytes)).collect(),
            child_bytes: limit_mib.map_or(memory_mib, |limit| limit.min(memory_mib)) << 20,
        };
        let workers = self.fleet().workers();
        let seats: Vec<_> = workers.iter().map(|worker| worker.seat).collect();
        let chance = u64::from_le_bytes(random_bytes());
        let asked = shortlist(&seats, (&near, Seat::of(image)), breadth, chance);
        let answers = asked.iter().map(|it| self.offer_of(&workers[it.index], &wanted, failed));
        let answers = join_all(answers).await;
        let offer = |(answer, is_sample): (&Result<Offer, String>, bool)| match answer.clone() {
            Ok(offer) => Offer { is_sample, ..offer },
            Err(silence) => Offer { refusal: Some(silence), ..Offer::default() },
        };
        let offers: Vec<_> =
            answers.iter().zip(asked.iter().map(|it| it.is_sample)).map(offer).collect();
        let snapshot_bytes = wanted.files.iter().map(|(_, bytes)| bytes).sum();
        let decision = place(snapshot_bytes, count, &offers);
        let share = |(index, (offer, verdict)): (usize, _)| {
            let worker = workers[asked[index].index].clone();
            Share { worker, offer, verdict, has_answered: answers[index].is_ok() }
        };
        let mut shares: Vec<_> =
            offers.into_iter().zip(decision.verdicts).enumerate().map(share).collect();
        let cost = |share: &Share| share.verdict.cost.unwrap_or(f64::INFINITY);
        shares.sort_by(|one, other| cost(one).total_cmp(&cost(other)));
        let is_exhaustive = asked.len() == workers.len();
        Ok(Some(Plan { snapshot_bytes, shares, unplaced: decision.unplaced, is_exhaustive }))
    }

    async fn offer_of(
        &self,
        worker: &Worker,
        wanted: &Wanted,
        failed: &[String],
    ) -> Result<Offer, String> {
        if failed.contains(&worker.name) {
            return Ok(Offer { refusal: Some("it has just failed".into()), ..Offer::default() });
        }
        if worker.name == self.fleet().name() {
            return Ok(self.offer(wanted).await);
        }
        if self.fleet().is_silent(worker) {
            return Err("it has lately not answered".into());
        }
        self.scope().ask(worker, "/peer/offer", wanted).await.map_err(|error| error.to_string())
    }

    /// How long a create waits for room.
    pub fn queue_time(&self) -> std::time::Duration {
        self.core().config.queue_time
    }

    pub async fn offer(&self, wanted: &Wanted) -> Offer {
        let (core, Wanted { tag, summary, files, child_bytes }) = (self.core(), wanted);
        let check = async {
            if self.fleet().0.is_draining.load(Ordering::Relaxed) {
                return Err(format!("it is draining{FOR_NOW}"));
            }
            core.check_floor(Rung::of(&summary.machine), None)
                .map_err(|error| error.to_string())?;
            core.check_disk().map_err(|error| format!("{error}{FOR_NOW}"))?;
            core.check_runs_here(tag, summary).await
        };
        let room = core.room(*child_bytes);
        // A pool gives way to any fork.
        let pooled: usize = self.controller.pools().iter().map(|pool| pool.ready).sum();
        Offer {
            refusal: check.await.err(),
            missing_bytes: self.tags.missing_bytes(tag, &summary.id, files).await,
            room: room.children.saturating_add(pooled),
            load: room.load,
            load_per_child: room.load_per_child,
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            busy_cpus: busy_cpus(),
            starts_in_flight: room.starts_in_flight,
            is_sample: false,
        }
    }
}

impl Plan {
    /// Why waiting would be of no use, if so.
    pub fn hopeless(&self, tag: &str) -> Option<Error> {
        let refuses = |it: &Share| {
            it.has_answered && it.offer.refusal.as_ref().is_some_and(|why| !why.ends_with(FOR_NOW))
        };
        let all_refuse = self.shares.iter().all(refuses);
        (self.is_exhaustive && all_refuse).then(|| {
            let message = format!("no worker can run {tag}: {}", self.reasons());
            Error::new(ErrorCode::SnapshotIncompatible, message)
        })
    }

    pub fn overloaded(&self, count: usize) -> Error {
        let message = format!("there is no room for {count} more for now: {}", self.reasons());
        Error::new(ErrorCode::Overloaded, message)
    }

    fn reasons(&self) -> String {
        let reason = |Share { worker, offer, .. }: &Share| match &offer.refusal {
            Some(refusal) => format!("{}: {refusal}", worker.name),
            None => format!("{} has room for {}", worker.name, offer.room),
        };
        self.shares.iter().take(8).map(reason).collect::<Vec<_>>().join("; ")
    }
}
