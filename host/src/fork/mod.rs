//! Making sandboxes from a snapshot.

mod request;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
pub use request::Fork;
use tokio::sync::Semaphore;
use warmfork_protocol::Request;
use warmfork_snapshots::Snapshot;

use crate::admission::Ticket;
use crate::controller::Core;
use crate::fleet::Early;
use crate::guest::{Identity, Waking};
use crate::namespaces::{Parent, Purpose};
use crate::sandbox::Live;
use crate::tenants::Taken;
use crate::{
    Controller, Error, ErrorCode, EventKind, ParentHandle, ParentState, Rung, Sandbox, WarmSpec,
};

/// A child that has answered, and is nobody's yet.
pub(crate) struct Newborn {
    pub identity: Identity,
    pub live: Arc<Live>,
    pub was_pooled: bool,
}

impl Newborn {
    pub fn is_alive(&self) -> bool {
        self.live.guest.enclosure.stop().is_none()
    }
}

/// Where one child comes from.
enum Source {
    Pool(Newborn),
    Start(Ticket),
}

impl Controller {
    /// Makes all the sandboxes or none. It returns once each has been renewed and has answered.
    /// It takes from the snapshot's pool first, and waits its turn if the host is short of memory.
    pub async fn fork(&self, mut fork: Fork) -> Result<Vec<Sandbox>, Error> {
        fork.check()?;
        let (core, started) = (&self.0, Instant::now());
        for (is_asked, what) in [
            (fork.checkpoint_period.is_some(), "checkpoint_secs"),
            (!fork.volumes.is_empty(), "a volume"),
        ] {
            if is_asked && core.publisher.is_none() {
                return Err(Error::invalid(format!(
                    "{what} needs a fleet: see `warmfork serve --cluster`"
                )));
            }
        }
        // Held until its children are.
        let early = core.bring_early(&fork).await?;
        let snapshot = match &early {
            Some(early) => early.snapshot.clone(),
            None => core.snapshots.load(&fork.tag).await?,
        };
        core.check_may_fork(&fork, &snapshot).await?;
        let rung = Rung::of(&snapshot.summary.machine);
        let mut stopwatch = core.timings.fork(rung, started);
        stopwatch.lap("open");
        let terms = fork.terms_for(&snapshot)?;
        core.check_disk()?;
        let shares = core.reserve_descriptors(rung, fork.count)?;
        let identity = Identity {
            keep_seeds: fork.keep_seeds,
            env: fork.env.clone(),
            memory_limit_bytes: fork.memory_limit_mib.map(|mib| mib << 20),
            ..Identity::default()
        };
        let bytes = identity.most_memory(&snapshot);
        core.check_budget(fork.count, bytes)?;
        let mut charges = core.account.charge(fork.count, bytes)?;
        let (member, sandboxes) = (core.member(), fork.count as u64);
        if let Some(member) = &member {
            let asked = Taken { sandboxes, bytes: sandboxes * bytes };
            if let Err(error) = member.confirm(asked).await {
                drop(charges);
                // Or the other workers would go on counting them.
                let _ = member.publish_usage().await;
                return Err(error);
            }
        }
        charges.iter_mut().zip(shares).for_each(|(charge, share)| charge.descriptors = Some(share));
        let is_usual = !identity.keep_seeds && identity.memory_limit_bytes.is_none();
        let pooled = if is_usual { core.pools.take(&snapshot, fork.count) } else { Vec::new() };
        let (tickets, parent) = match fork.count - pooled.len() {
            0 => (Vec::new(), None),
            count => {
                let queue_time = fork.queue_time.unwrap_or(core.config.queue_time);
                let tickets = core.admit_within(queue_time, count, bytes).await?;
                stopwatch.lap("admit");
                let parent = core.parent_for(&snapshot).await?;
                parent.iter().for_each(|_| stopwatch.lap("parent"));
                (tickets, parent)
            }
        };

        let expected = (rung == Rung::MicroVm && !tickets.is_empty())
            .then(|| core.snapshots.standbys.expect(&snapshot, tickets.len()));
        let failed = AtomicBool::new(false);
        let sources =
            pooled.into_iter().map(Source::Pool).chain(tickets.into_iter().map(Source::Start));
        let children = sources.zip(charges).map(|(source, charge)| async {
            let make = async {
                let mut stopwatch = core.timings.fork(rung, Instant::now());
                let newborn = match source {
                    Source::Pool(pooled) => hand_over(pooled, &fork.env).await?,
                    Source::Start(ticket) => {
                        let _turn = core.starts_for(parent.as_ref())?.acquire().await;
                        stopwatch.lap("queue");
                        if failed.load(Ordering::Relaxed) {
                            return Ok(None);
                        }
                        let Identity { id, machine_id, .. } = Identity::named(core.new_id("sb"));
                        let identity = Identity { id, machine_id, ..identity.clone() };
                        core.start_child(&snapshot, parent.as_ref(), identity, ticket).await?
                    }
                };
                stopwatch.lap(if newborn.was_pooled { "hand_over" } else { "start" });
                crate::step("create.renewed");
                let live = newborn.live.clone();
                let sandbox = Sandbox::new(
                    core,
                    newborn,
                    &snapshot,
                    (terms.clone(), fork.receipt.clone()),
                    charge,
                );
                sandbox.settle_in(core, &live, &fork).await?;
                stopwatch.lap("outfit");
                Ok(Some(sandbox))
            };
            make.await.inspect_err(|_| failed.store(true, Ordering::Relaxed))
        });
        let results: Vec<Result<_, Error>> = join_all(children.collect::<Vec<_>>()).await;
        if let Some(error) = results.iter().find_map(|result| result.as_ref().err()) {
            join_all(results.iter().flatten().flatten().map(Sandbox::discard)).await;
            return Err(error.clone());
        }
        expected.into_iter().for_each(|it| it.succeed());
        let sandboxes: Vec<Sandbox> = results.into_iter().flatten().flatten().collect();
        sandboxes.iter().for_each(|it| it.announce(core, EventKind::SandboxCreated));
        core.register(&sandboxes);
        if fork.marks.ttl.or(fork.marks.idle_pause).is_some() {
            // Their time runs from now, however long the fork took.
            sandboxes.iter().for_each(|sandbox| sandbox.apply(&fork.marks));
            core.deadlines.notify_one();
        }
        crate::step("create.outfitted");
        core.record(&sandboxes).await;
        crate::step("create.recorded");
        if let Some(member) = &member {
            member.publish_new(&sandboxes).await?;
        }
        stopwatch.record("total", started.elapsed());
        Ok(sandboxes)
    }
}

impl Sandbox {
    /// Gives a new one all else that was asked for it. A failure leaves nothing.
    async fn settle_in(&self, core: &Core, live: &Arc<Live>, fork: &Fork) -> Result<(), Error> {
        if fork.network.is_some() {
            self.grant(fork.network.clone());
        }
        let outfitted = self.outfit(core, live, Waking::Renewed).await;
        let expose = |port: &u16| self.listen_for(*port, None).map(drop);
        let settled = outfitted.and_then(|()| fork.ports.iter().try_for_each(expose));
        if settled.is_err() {
            self.discard().await;
        }
        settled
    }
}

async fn hand_over(mut pooled: Newborn, env: &BTreeMap<String, String>) -> Result<Newborn, Error> {
    let guest = &pooled.live.guest;
    if !env.is_empty() {
        let set = guest.command(Request::SetVariables(env.clone()), 6 * guest.patience).await;
        set.map_err(|error| {
            Error::new(ErrorCode::RenewalFailed, format!("cannot set a child's variables: {error}"))
        })?;
    }
    (pooled.identity.env, pooled.was_pooled) = (env.clone(), true);
    Ok(pooled)
}

impl Core {
    /// Loads the snapshot, once it is known that it may be forked here.
    pub async fn snapshot_to_fork(self: &Arc<Self>, fork: &Fork) -> Result<Arc<Snapshot>, Error> {
        let snapshot = self.snapshots.load(&fork.tag).await?;
        self.check_may_fork(fork, &snapshot).await.map(|()| snapshot)
    }

    /// In a fleet, the snapshot of a microVM that this worker lacks, if it can be forked already.
    async fn bring_early(&self, fork: &Fork) -> Result<Option<Arc<Early>>, Error> {
        let (Some(shared), Ok(host)) = (self.snapshots.shared_for(&fork.tag)?, self.microvm())
        else {
            return Ok(None);
        };
        shared.bring_early((&fork.tag, fork.count), |machine| host.can_start_early(machine)).await
    }

    async fn check_may_fork(
        self: &Arc<Self>,
        fork: &Fork,
        snapshot: &Snapshot,
    ) -> Result<(), Error> {
        if !fork.is_approved {
            self.approvals.check(&fork.tag, &snapshot.summary)?;
        }
        let rung = Rung::of(&snapshot.summary.machine);
        self.check_floor(rung, fork.min_isolation)?;
        self.check_rung(rung).await
    }

    fn starts_for(&self, parent: Option<&Arc<Parent>>) -> Result<&Semaphore, Error> {
        Ok(if parent.is_some() { &self.namespaces.forks } else { &self.microvm()?.starts })
    }

    pub async fn start_child(
        &self,
        snapshot: &Arc<Snapshot>,
        parent: Option<&Arc<Parent>>,
        identity: Identity,
        ticket: Ticket,
    ) -> Result<Newborn, Error> {
        let live = match parent {
            None => {
                self.start_vm(snapshot, identity.id.clone(), &identity, Waking::Renewed).await?
            }
            Some(parent) => Live::new(
                parent.start_child(&identity, identity.most_memory(snapshot), &self.config).await?,
                None,
                snapshot,
            ),
        };
        ticket.give_to(&live);
        Ok(Newborn { identity, live: live.into(), was_pooled: false })
    }

    /// The parent that a snapshot's sandboxes are forked from. They live inside it, so when the
    /// pool lets it go, it ends with the last of them.
    pub async fn parent_for(&self, snapshot: &Snapshot) -> Result<Option<Arc<Parent>>, Error> {
        let machine = &snapshot.summary.machine;
        if Rung::of(machine) == Rung::MicroVm {
            return Ok(None);
        }
        let mut spec = WarmSpec::new(Rung::of(machine).as_str());
        spec.extra.insert("sandboxes_of".into(), snapshot.summary.id.clone());
        let warm = async {
            let parent =
                self.start_parent(snapshot, machine.preload.clone(), Purpose::Sandboxes).await?;
            Ok(ParentHandle::new(spec.clone(), SandboxParent(parent)))
        };
        let lease = self.parents.get_or_warm(&spec, Duration::ZERO, warm).await?;
        let parent = lease.state::<SandboxParent>().map(|state| state.0.clone());
        let taken = || Error::invalid(format!("another parent has the key {}", spec.key()));
        parent.ok_or_else(taken).map(Some)
    }
}

struct SandboxParent(Arc<Parent>);

impl ParentState for SandboxParent {
    fn is_alive(&self) -> bool {
        self.0.is_alive()
    }
}
