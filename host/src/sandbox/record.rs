//! A sandbox, from one controller to the next.
//!
//! A record passes from one release to the next too: add only fields that have a default.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};
use warmfork_snapshots::{Snapshot, boot_id};
use warmfork_vmm::jail::{Cause, Stop};
use warmfork_vmm::{KeptVm, Parcel};

use super::outfit::namespace_name;
use super::{History, Live, Phase, Sandbox, Terms};
use crate::controller::Core;
use crate::custody::Inheritance;
use crate::guest::{Enclosure, Guest, Identity, Waking};
use crate::namespaces::KeptChild;
use crate::network::KeptCredential;
use crate::{Error, ErrorCode, EventKind, Rung, lock};

const FORMAT: &str = "warmfork-sandbox-1";

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    format: String,
    boot_id: String,
    rung: String,
    engine: Option<String>,
    identity: Identity,
    history: History,
    terms: Terms,
    credentials: Vec<KeptCredential>,
    ports: BTreeMap<u16, SocketAddr>,
    stop: Option<Stop>,
    guest: Option<KeptGuest>,
}

#[derive(Serialize, Deserialize)]
struct KeptGuest {
    /// The keeper's key for the snapshot that its next capture is laid over.
    base: String,
    enclosure: KeptEnclosure,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum KeptEnclosure {
    Vm(Box<KeptVm>),
    Namespaces(KeptChild),
}

impl Record {
    pub fn encode(&self) -> String {
        serde_json::to_string(self).expect("a record is plain data")
    }

    /// The error quotes nothing, since a record holds secrets.
    pub fn decode(bytes: &[u8]) -> Result<Self, &'static str> {
        let record = serde_json::from_slice::<Self>(bytes).ok();
        record.filter(|it| it.format == FORMAT).ok_or("its record is of a later release")
    }

    /// What may go to the disk.
    pub fn without_secrets(mut self) -> Self {
        self.identity.env.clear();
        self.terms.heritage.answers.take();
        let stop = self.stop.map(|stop| stop.cause.into());
        Self { credentials: Vec::new(), ports: BTreeMap::new(), stop, guest: None, ..self }
    }
}

impl Sandbox {
    /// `None` if it is paused or deleted. `keep_base` gives the key of a snapshot.
    pub(crate) fn describe(
        &self,
        files: &mut Parcel,
        keep_base: impl FnOnce(&Snapshot) -> io::Result<String>,
    ) -> Option<Record> {
        if self.0.is_abandoned.load(Ordering::Relaxed) {
            return None;
        }
        let ports = lock(&self.0.ports).iter().map(|(port, it)| (*port, it.address)).collect();
        let (heritage, state) = (self.heritage(), lock(&self.0.state).clone());
        let (stop, live) = match state.phase {
            Phase::Live(live) => (live.guest.enclosure.stop(), Some(live)),
            Phase::Ended(stop) => (Some(stop), None),
            Phase::Paused | Phase::Deleted => return None,
        };
        let keep = |live: Arc<Live>| {
            let enclosure = match &live.guest.enclosure {
                Enclosure::Vm(vm) => KeptEnclosure::Vm(vm.keep(files)?.into()),
                Enclosure::Namespaces(child) => KeptEnclosure::Namespaces(child.keep(files)?),
            };
            let base = lock(&live.base).clone();
            io::Result::Ok(KeptGuest { base: keep_base(&base)?, enclosure })
        };
        let guest = live.filter(|_| stop.is_none()).map(keep).transpose().unwrap_or_else(|error| {
            tracing::warn!("sandbox {} will end with this process: {error}", self.id());
            files.0.clear();
            None
        });
        Some(Record {
            format: FORMAT.into(),
            boot_id: boot_id().into(),
            rung: self.0.rung.to_string(),
            engine: state.engine.map(|engine| engine.to_string()),
            identity: self.0.identity.clone(),
            history: state.history,
            terms: Terms { heritage, ..state.terms },
            credentials: state.uplink.credentials.into_iter().map(Into::into).collect(),
            ports,
            stop,
            guest,
        })
    }

    pub(crate) async fn record(&self) {
        if let Ok(core) = self.core() {
            core.record(std::slice::from_ref(self)).await;
        }
    }

    /// Waits for its branch or change of VM, and lets no other begin.
    pub(crate) async fn hold_still(&self) {
        std::mem::forget(self.0.turn.lock().await);
        // No successor could go on with its download.
        if let Some(early) = self.live().ok().and_then(|live| live.early.clone()) {
            let _ = early.await_whole().await;
        }
        self.hold_volumes_still().await;
    }

    /// One that cannot run on is listed as lost, with the reason. Call [`Self::wake_adopted`] next.
    pub(crate) async fn adopt(
        core: &Arc<Core>,
        mut record: Record,
        files: Parcel,
        inheritance: &Inheritance,
    ) -> Self {
        let rung = record.rung.parse().unwrap_or(Rung::MicroVm);
        let (mut bytes, was_known) = (0, record.stop.is_some());
        let lost = |reason: String| Phase::Ended(Cause::Lost(reason).into());
        let phase = match (record.stop.take(), record.guest.take()) {
            (Some(stop), _) => Phase::Ended(stop),
            (None, None) if record.boot_id != boot_id() => lost("the host restarted".into()),
            (None, None) => lost("its daemon ended, and no other adopted it in time".into()),
            (None, Some(guest)) => {
                match guest.adopt(core, (rung, &record), &files, inheritance).await {
                    Ok(live) => {
                        bytes = record.identity.most_memory(&lock(&live.base));
                        core.admission.ticket(bytes).give_to(&live);
                        Phase::Live(live.into())
                    }
                    Err(Ok(stop)) => Phase::Ended(stop),
                    Err(Err(error)) => lost(format!("it could not be adopted: {error}")),
                }
            }
        };
        let id = record.identity.id.clone();
        if let (Phase::Ended(stop), false) = (&phase, was_known) {
            core.journal.note_stop(&id, stop.clone());
        }
        if record.terms.names_namespace {
            let _ = warmfork_net::unpublish(&namespace_name(&id));
        }
        let (engine, charge) =
            (record.engine.and_then(|it| it.parse().ok()), core.account.charge_existing(bytes));
        let sandbox =
            Self::assemble(core, record.identity, (rung, engine), phase, record.history, charge);
        {
            let state = &mut lock(&sandbox.0.state);
            state.terms = record.terms;
            state.uplink.credentials = record.credentials.into_iter().map(Into::into).collect();
        }
        for (port, address) in record.ports {
            let exposed = sandbox.listen_for(port, Some(address.port())).or_else(|error| {
                tracing::warn!("port {port} of sandbox {id} gets another address: {error}");
                sandbox.listen_for(port, None)
            });
            exposed
                .err()
                .inspect(|error| tracing::warn!("port {port} of sandbox {id} is closed: {error}"));
        }
        sandbox
    }

    /// Thaws a guest that a capture left frozen, and gives it back its network.
    pub(crate) async fn wake_adopted(&self) {
        let woken = self.transition(async |sandbox, core| {
            if !matches!(lock(&sandbox.0.state).phase, Phase::Live(_)) {
                return Ok(());
            }
            sandbox.announce(&core, EventKind::SandboxAdopted);
            let wake = async {
                let live = sandbox.live()?;
                let thawed = if live.engine.is_some() { live.guest.thaw().await } else { Ok(()) };
                if !sandbox.mounts().is_empty() {
                    sandbox.mount_adopted_volumes(live.clone());
                }
                sandbox.connect(&core, &live, Some(Waking::Unchanged)).await?;
                thawed.map_err(|error| sandbox.explain(&live, error))
            };
            if let Err(error) = wake.await {
                tracing::warn!("an adopted sandbox may lack its network: {error}");
            }
            Ok(())
        });
        let _ = woken.await;
    }
}

impl KeptGuest {
    /// A guest that turns out to have stopped gives that, and not an error.
    async fn adopt(
        self,
        core: &Core,
        (rung, record): (Rung, &Record),
        files: &Parcel,
        inheritance: &Inheritance,
    ) -> Result<Live, Result<Stop, Error>> {
        core.check_floor(rung, None).map_err(Err)?;
        let base =
            inheritance.base(core, &self.base, &record.history.snapshot_tag).await.map_err(Err)?;
        let internal = |reason: String| Err(Error::new(ErrorCode::Internal, reason));
        let enclosure = match self.enclosure {
            KeptEnclosure::Vm(kept) => {
                let vms = inheritance.vms.as_ref().map_err(|error| Err(error.clone()))?;
                let adopted = vms.adopt(*kept, files, base.contents.disk.stack());
                // As long as a capture may take, which Firecracker would finish first.
                match tokio::time::timeout(core.config.limit(60), adopted).await {
                    Ok(Ok(vm)) => Enclosure::Vm(vm.into()),
                    Ok(Err(warmfork_vmm::Error::Stopped(stop))) => return Err(Ok(stop)),
                    Ok(Err(error)) => return Err(internal(error.to_string())),
                    Err(_) => return Err(internal("its monitor does not answer".into())),
                }
            }
            KeptEnclosure::Namespaces(kept) => {
                let child = kept.adopt(core, rung, files, &inheritance.parents);
                Enclosure::Namespaces(child.map_err(|error| internal(error.to_string()))?.into())
            }
        };
        let guest = Guest::attach(enclosure, &core.config).0;
        // A capture lifts them for a moment.
        let resources = record.terms.heritage.resources;
        let imposed =
            guest.within(core.config.limit(30), resources.impose(&guest, Waking::Unchanged));
        imposed.await.map_err(|error| internal(error.to_string()))?;
        Ok(Live::new(guest, record.engine.as_ref().and_then(|it| it.parse().ok()), &base))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn records_of_the_first_format_are_read_whole() {
        for enclosure in serde_json::from_str::<Vec<Value>>(include_str!("records-1.json")).unwrap()
        {
            let stored = json!({
                "format": "warmfork-sandbox-1", "boot_id": "b", "rung": "microvm", "engine": "builtin",
                "identity": {"id": "sb", "machine_id": "m", "keep_seeds": false, "memory_limit_bytes": null, "env": {"A": "hidden"}},
                "history": {"created_at_unix": 1, "snapshot_tag": "t", "snapshot_id": "i", "branches": [], "branch_count": 0, "was_pooled": false},
                "terms": {}, "credentials": [["a.test", [["Authorization", "hidden"]], false]], "ports": {"80": "127.0.0.1:8080"},
                "stop": {"cause": {"lost": "why"}, "console": "hidden", "cpu_time": {"secs": 1, "nanos": 0}},
                "guest": {"base": "base:0", "enclosure": enclosure},
            });
            let record = Record::decode(stored.to_string().as_bytes()).unwrap();
            let again: Value = serde_json::from_str(&record.encode()).unwrap();
            for name in ["identity", "history", "credentials", "ports", "stop", "guest"] {
                assert_eq!(again[name], stored[name]);
            }
            assert!(!record.without_secrets().encode().contains("hidden"));
            assert!(
                Record::decode(stored.to_string().replace("sandbox-1", "sandbox-2").as_bytes())
                    .is_err()
            );
        }
    }
}
