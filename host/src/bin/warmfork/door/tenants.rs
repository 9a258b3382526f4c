//! Gives each request to its tenant's routes. A tenant has a controller of its own, so no route
//! needs to keep tenants apart.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};

use axum::Router;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::future::join_all;
use tokio::sync::{Mutex, watch};
use tower::ServiceExt;
use warmfork::Controller;

use super::Access;
use crate::rest::failure::{Failure, Reply};
use crate::rest::roles::{Caller, Overseen, Role};
use crate::rest::{self, Options};

pub struct Tenants {
    /// For the callers that have no tenant.
    own: Served,
    options: Options,
    access: watch::Receiver<Access>,
    /// One that is struck from the file stays, so that an admin can clear it out.
    named: RwLock<BTreeMap<String, Served>>,
    starting: Mutex<()>,
}

#[derive(Clone)]
struct Served {
    controller: Controller,
    routes: Router,
}

impl Tenants {
    pub fn new(
        controller: Controller,
        options: Options,
        access: watch::Receiver<Access>,
    ) -> Arc<Self> {
        let own = Served { routes: rest::router(controller.clone(), options), controller };
        Arc::new(Self {
            own,
            options,
            access,
            named: RwLock::default(),
            starting: Mutex::default(),
        })
    }

    /// Starts those that have a folder, and those that the access file names, now and when it
    /// changes: their times to live run whether or not they call.
    pub async fn start(self: &Arc<Self>, data_dir: &Path) -> Router {
        let (tenants, mut access) = (self.clone(), self.access.clone());
        let folders = fs::read_dir(data_dir.join("tenants")).into_iter().flatten().flatten();
        let folders = folders.filter(|folder| folder.path().is_dir());
        let stored = folders.filter_map(|folder| folder.file_name().into_string().ok());
        self.catch_up(stored.collect()).await;
        tokio::spawn(async move {
            while access.changed().await.is_ok() {
                tenants.catch_up(Vec::new()).await;
            }
        });
        Router::new().fallback(dispatch).with_state(self.clone())
    }

    pub fn expect_successor(&self) {
        self.controllers().iter().for_each(Controller::expect_successor);
    }

    pub async fn stop(&self, how: impl AsyncFn(&Controller)) {
        let _none_starts = self.starting.lock().await;
        join_all(self.controllers().iter().map(|controller| how(controller))).await;
    }

    /// One that cannot start holds up no other.
    async fn catch_up(&self, stored: Vec<String>) {
        let _turn = self.starting.lock().await;
        let mut wanted = self.access.borrow().named.tenants.clone();
        stored.into_iter().for_each(|name| _ = wanted.entry(name).or_default());
        for (name, quota) in wanted {
            if let Some(served) = self.find(&name) {
                served.controller.set_quota(quota);
                continue;
            }
            match self.own.controller.start_tenant(&name).await {
                Ok(controller) => {
                    controller.set_quota(quota);
                    let routes = rest::router(controller.clone(), self.options);
                    let mut named = self.named.write().unwrap_or_else(PoisonError::into_inner);
                    named.insert(name, Served { controller, routes });
                }
                Err(error) => tracing::error!("cannot start tenant {name}: {error}"),
            }
        }
    }

    fn find(&self, name: &str) -> Option<Served> {
        self.named.read().unwrap_or_else(PoisonError::into_inner).get(name).cloned()
    }

    fn controllers(&self) -> Vec<Controller> {
        let named = self.named.read().unwrap_or_else(PoisonError::into_inner);
        named.values().chain([&self.own]).map(|served| served.controller.clone()).collect()
    }

    async fn routes_of(&self, name: &str) -> Reply<Router> {
        if let Some(served) = self.find(name) {
            return Ok(served.routes);
        }
        if !self.access.borrow().named.tenants.contains_key(name) {
            let text = format!("tenant {name:?} not found");
            return Err(Failure::new(StatusCode::NOT_FOUND, "tenant_not_found", text));
        }
        self.catch_up(Vec::new()).await;
        self.find(name).map(|served| served.routes).ok_or_else(|| {
            let text = format!("tenant {name} could not be started: see the daemon's log");
            Failure::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", text)
        })
    }
}

async fn dispatch(State(tenants): State<Arc<Tenants>>, mut request: Request) -> Reply<Response> {
    let routes = match request.extensions().get::<Caller>().cloned() {
        Some(Caller { tenant: Some(name), .. }) => tenants.routes_of(&name).await?,
        Some(Caller { role: Role::Admin, .. }) if request.uri().path() == "/metrics" => {
            request.extensions_mut().insert(Overseen(tenants.controllers()));
            tenants.own.routes.clone()
        }
        _ => tenants.own.routes.clone(),
    };
    let Ok(response) = routes.oneshot(request).await;
    Ok(response)
}
