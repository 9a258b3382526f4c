//! A stage on the `forkserver` or `container` rung. Its snapshot is an image and the edits of its
//! steps. It stores no memory, so each sandbox runs the start command for itself.

use std::io;
use std::sync::Arc;

use warmfork_protocol::{Reply, Request};
use warmfork_snapshots::{
    Base, Captured, Change, Cpu, Dependents, Draft, Machine, Naming, Snapshot,
};

use super::Outlet;
use super::plan::{Plan, Start, Work};
use crate::controller::Core;
use crate::guest::{CallError, Guest, Identity, wrong_answer};
use crate::launch::Launch;
use crate::log::Log;
use crate::namespaces::{EditsWriter, Purpose};
use crate::{Error, Language, Rung, blocking};

/// A layer cannot be empty.
const BLANK_BYTES: u64 = 4096;
/// What a step writes is kept in memory until it ends.
const DEFAULT_DISK_MIB: u64 = 4096;

pub(super) fn machine(rung: Rung, memory_mib: u32) -> Machine {
    Machine {
        engine: rung.to_string(),
        engine_version: env!("CARGO_PKG_VERSION").into(),
        agent_protocol: warmfork_protocol::VERSION,
        host_kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
        cpu: Cpu { vendor: std::env::consts::ARCH.into(), features: Vec::new(), tsc_khz: 0 },
        vcpus: 0,
        memory_mib,
        preload: Vec::new(),
        launch: Default::default(),
    }
}

impl Core {
    pub(super) async fn run_in_namespaces(
        &self,
        plan: &Plan,
        work: &Work,
        (previous, outlet): (Option<Arc<Snapshot>>, Outlet),
        log: &Log,
    ) -> Result<Snapshot, CallError> {
        let previous = match previous {
            Some(snapshot) => snapshot,
            None => self.bare_image(plan).await.map_err(CallError::Host)?.into(),
        };
        let earlier = Launch::of(&previous.summary.machine).map_err(CallError::Host)?;
        let is_started = earlier.has_finished && plan.is_started(&earlier, work);
        let disk_mib = plan.build.disk_mib.unwrap_or(DEFAULT_DISK_MIB);
        let room = (u64::from(plan.machine.memory_mib) + disk_mib) << 20;
        let guest =
            &self.sandbox_for(plan, work, &previous, room).await.map_err(CallError::Host)?;
        let config = &self.config;
        let run = async {
            let (launch, has_edits) = match work {
                Work::Step(step, digest) => {
                    step.carry_out(guest, (&plan.launch, digest), self, log).await?;
                    (earlier, true)
                }
                Work::AfterReady(step, digest) => {
                    let has_finished = plan.get_ready(guest, is_started, config, log).await?;
                    step.carry_out(guest, (&plan.launch, digest), self, log).await?;
                    guest.stop_service(config, log).await?;
                    (Launch { has_finished, ..plan.launch.clone() }, true)
                }
                Work::Start | Work::Finish => {
                    let has_finished = plan.get_ready(guest, is_started, config, log).await?;
                    let launch = plan.start_evaluator(guest, config).await?;
                    let has_run = has_finished && !is_started && !launch.start_command().is_empty();
                    (Launch { has_finished, ..launch }, has_run)
                }
            };
            let edits = if has_edits { Some(self.take_edits(guest, room).await?) } else { None };
            Ok::<_, CallError>((launch, edits))
        };
        let ran = run.await;
        guest.end().await;
        let (launch, edits) = ran.map_err(|error| with_hint(error, plan.rung))?;
        let machine = Machine { launch: launch.stored(), ..plan.machine.clone() };
        let stored = self.snapshots.with_store(move |store| {
            store.derive(&outlet.naming, &previous, (outlet.origin(), machine), edits)
        });
        stored.await.map_err(CallError::Host)
    }

    async fn sandbox_for(
        &self,
        plan: &Plan,
        work: &Work,
        previous: &Snapshot,
        room: u64,
    ) -> Result<Guest, Error> {
        let (image, edits) =
            (previous.contents.disk.layers[0].clone(), previous.contents.edits.clone());
        let tree = self.tree(image, edits, plan.build.progress.clone()).await?;
        let cold = Launch { language: Some(Language::None), ..plan.launch.clone() };
        let (launch, memory_bytes) = match work {
            Work::Step(step, _) => (Launch { user: step.user.clone(), ..cold }, room),
            // A sandbox has one user, and the start command comes first.
            Work::AfterReady(..) => (cold, room),
            Work::Start | Work::Finish => {
                (plan.launch.clone(), u64::from(plan.machine.memory_mib) << 20)
            }
        };
        let warming = (launch, plan.machine.preload.clone());
        let parent = self.launch_parent(plan.rung, Some(tree), Purpose::Build, warming).await?;
        self.start_in_namespaces(&parent, &Identity::named(self.new_id("build")), memory_bytes)
            .await
    }

    async fn take_edits(&self, guest: &Guest, max_bytes: u64) -> Result<Draft, CallError> {
        let unstored =
            |error: io::Error| CallError::Failed(format!("cannot store its files: {error}"));
        let draft =
            self.snapshots.with_store(|store| store.draft(0)).await.map_err(CallError::Host)?;
        let mut writer = EditsWriter::new(draft).map_err(unstored)?;
        while writer.bytes <= max_bytes {
            let batch = match guest.ask(Request::NextEdits, self.config.limit(60)).await? {
                Reply::Edits(batch) if batch.is_empty() => return Ok(writer.finish()),
                Reply::Edits(batch) => batch,
                _ => return Err(wrong_answer()),
            };
            writer =
                blocking(move || writer.add(&batch).map(|()| writer)).await.map_err(unstored)?;
        }
        Err(CallError::Failed(format!(
            "its files are over {} MiB: raise the disk size",
            max_bytes >> 20
        )))
    }

    /// The image alone, as a snapshot that has no tag and lasts while it is held.
    async fn bare_image(&self, plan: &Plan) -> Result<Snapshot, Error> {
        let Start::Image(image, _) = &plan.start else {
            unreachable!("a base is a previous snapshot")
        };
        let (image, machine) = (image.clone(), plan.machine.clone());
        let tag = crate::snapshots::stage_tag(&self.new_id("image"));
        let publish = move |store: &warmfork_snapshots::Store| {
            let unchanged =
                |bytes| store.draft(bytes).map(|draft| Change { draft, runs: Default::default() });
            let captured = Captured {
                origin: Default::default(),
                machine,
                state: store.draft(0)?,
                memory: unchanged(BLANK_BYTES)?,
                disk: unchanged(image.bytes())?,
                base: Base::Image(image),
            };
            let snapshot = store.publish(&Naming::durable(&tag), captured)?;
            store.delete(&tag, Dependents::Unlink).map(|_| snapshot)
        };
        self.snapshots.with_store(publish).await
    }
}

fn with_hint(error: CallError, rung: Rung) -> CallError {
    const SIGNS: [&str; 5] = ["chown", "ownership", "set groups", "setuid", "not permitted"];
    match error {
        CallError::Failed(reason) if SIGNS.iter().any(|sign| reason.contains(sign)) => {
            CallError::Failed(format!(
                "{reason}\nA sandbox on the {rung} rung has one user and no capabilities, so it \
                 cannot change owners or users. The microvm rung can"
            ))
        }
        other => other,
    }
}
