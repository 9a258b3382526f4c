//! Giving each guest of a sandbox its limits, its volumes and its network.

use std::sync::Arc;

use warmfork_protocol::Request;

use super::{Heritage, Live, Sandbox};
use crate::controller::Core;
use crate::guest::{CallError, Waking};
use crate::{Error, Network, Rung, lock};

/// The host's side of a sandbox's network. It outlives a pause, but not its controller.
#[derive(Clone, Default)]
pub(super) struct Uplink {
    pub network: Option<Arc<warmfork_net::Network>>,
    pub credentials: Vec<crate::Credential>,
    /// The name of its namespace, or why it has none.
    pub namespace: Option<Result<String, String>>,
}

pub(super) fn namespace_name(id: &str) -> String {
    format!("warmfork-{id}")
}

/// A controller that is killed in a create leaves names that no record tells of.
pub(crate) fn sweep_namespace_names() {
    warmfork_net::unpublish_abandoned(&namespace_name("sb-"));
}

pub(crate) fn can_name_namespace(rung: Rung) -> bool {
    rung == Rung::MicroVm && rustix::process::geteuid().is_root()
}

impl Sandbox {
    /// Replaces what it may reach, and cuts the connections that are no longer allowed. One that had
    /// no network gets one.
    pub async fn set_network(&self, network: Network) -> Result<(), Error> {
        network.policy()?;
        self.transition(async move |sandbox, core| {
            let live = if sandbox.is_paused() { None } else { Some(sandbox.live()?) };
            let old = sandbox.grant(Some(network));
            let applied = match live {
                Some(live) => sandbox.connect(&core, &live, None).await,
                None => sandbox.store_terms(&core).await,
            };
            let applied = applied.inspect_err(|_| drop(sandbox.grant(old)));
            sandbox.record().await;
            applied
        })
        .await
    }

    /// Returns what it replaces.
    pub(crate) fn grant(&self, network: Option<Network>) -> Option<Network> {
        let old = self.granted();
        let (egress, credentials) = network.map(|it| (it.egress, it.credentials)).unzip();
        let mut state = lock(&self.0.state);
        (state.terms.heritage.egress, state.uplink.credentials) =
            (egress, credentials.unwrap_or_default());
        drop(state);
        self.apply_policy();
        old
    }

    /// What it is granted; or nothing, while it may not act.
    pub(crate) fn apply_policy(&self) {
        let Some(uplink) = lock(&self.0.state).uplink.network.clone() else { return };
        let granted = self.granted().filter(|_| self.check_may_act().is_ok());
        uplink.set_policy(granted.and_then(|it| it.policy().ok()).unwrap_or_default());
    }

    pub(super) fn granted(&self) -> Option<Network> {
        let state = lock(&self.0.state);
        let egress = state.terms.heritage.egress.clone()?;
        Some(Network { egress, credentials: state.uplink.credentials.clone() })
    }

    pub(super) fn heritage(&self) -> Heritage {
        let state = lock(&self.0.state);
        let answers = state.uplink.network.as_ref().map(|it| serde_json::json!(it.answers()));
        let heritage = state.terms.heritage.clone();
        Heritage { answers: answers.unwrap_or(heritage.answers), ..heritage }
    }

    /// For a guest that has just woken. A sandbox that was granted nothing costs it nothing.
    pub(crate) async fn outfit(
        &self,
        core: &Core,
        live: &Live,
        waking: Waking,
    ) -> Result<(), Error> {
        let resources = lock(&self.0.state).terms.heritage.resources;
        resources.impose(&live.guest, waking).await.map_err(|error| self.explain(live, error))?;
        self.mount_volumes(live, waking).await?;
        self.connect(core, live, Some(waking)).await
    }

    /// With no `waking`, the guest is the one that it had already.
    pub(super) async fn connect(
        &self,
        core: &Core,
        live: &Live,
        waking: Option<Waking>,
    ) -> Result<(), Error> {
        let Some(granted) = self.granted() else { return Ok(()) };
        let known = lock(&self.0.state).uplink.network.clone();
        let (is_new, guest) = (known.is_none(), &live.guest);
        let network = match known {
            Some(network) => network,
            None => core.take_network(&granted).await?,
        };
        if self.check_may_act().is_err() {
            network.set_policy(Default::default());
        }
        let work = async {
            if is_new {
                let answers = std::mem::take(&mut lock(&self.0.state).terms.heritage.answers);
                serde_json::from_value(answers).into_iter().for_each(|it| network.inherit(it));
            }
            if is_new || waking == Some(Waking::Renewed) {
                guest.command(Request::Connect, 6 * guest.patience).await?;
            }
            if is_new || waking.is_some() {
                guest.plug_into(&network).await?;
            }
            if !granted.credentials.is_empty() {
                let authority = core.authority().await.map_err(CallError::Host)?;
                let trust = Request::Trust(authority.certificate_pem().into());
                guest.command(trust, 6 * guest.patience).await?;
            }
            Ok(())
        };
        work.await.map_err(|error| self.explain(live, error))?;
        let mut state = lock(&self.0.state);
        if is_new && state.terms.names_namespace && can_name_namespace(self.0.rung) {
            let name = namespace_name(self.id());
            // A controller that was killed while this was paused has left it.
            let _ = warmfork_net::unpublish(&name);
            state.uplink.namespace =
                Some(network.publish(&name).map(|()| name).map_err(|error| error.to_string()));
        }
        state.uplink.network = Some(network);
        drop(state);
        if self.checkpoint_period().is_some() {
            self.apply_policy();
        }
        Ok(())
    }
}
