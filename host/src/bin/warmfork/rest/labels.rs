//! The routes that change labels and times to live, and that delete by label.

use std::collections::BTreeMap;

use axum::Json;
use axum::http::Uri;
use futures_util::future::join_all;
use warmfork::{Error, ErrorCode, Selector};

use super::Shared;
use super::failure::{Body, Failure, Name, Reply, Who};
use super::wire::{ByLabel, Deleted, ErrorBody, Sandbox, Snapshot, UpdateSandbox, UpdateSnapshot};

/// All the `label` parameters of a request.
pub struct Selection(Vec<Selector>);

impl Selection {
    pub fn of(uri: &Uri) -> Reply<Self> {
        let parameters = form_urlencoded::parse(uri.query().unwrap_or("").as_bytes());
        let labels = parameters.filter(|(name, _)| name == "label");
        Ok(Self(labels.map(|(_, text)| text.parse()).collect::<Result<_, _>>()?))
    }

    /// For a deletion, which must never take a forgotten parameter to mean everything.
    fn of_at_least_one(uri: &Uri) -> Reply<Self> {
        let selection = Some(Self::of(uri)?).filter(|selection| !selection.0.is_empty());
        selection.ok_or_else(|| Failure::invalid("say which, with `label=KEY=VALUE`"))
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|selector| selector.matches(labels))
    }
}

/// Changes a sandbox's labels, its time to live, or when it pauses.
#[utoipa::path(patch, path = "/v1/sandboxes/{id}", params(("id" = String, Path)), request_body = UpdateSandbox,
    responses((status = 200, body = Sandbox), (status = "default", body = ErrorBody)))]
pub async fn update_sandbox(
    daemon: Shared,
    id: Name,
    request: Body<UpdateSandbox>,
) -> Reply<Json<Sandbox>> {
    let sandbox = daemon.controller.sandbox(&id?)?;
    sandbox.update(request?.0.into()).await?;
    Ok(Json(daemon.describe(&sandbox)))
}

/// Changes a snapshot's labels or its time to live.
#[utoipa::path(patch, path = "/v1/snapshots/{tag}", params(("tag" = String, Path)), request_body = UpdateSnapshot,
    responses((status = 200, body = Snapshot), (status = "default", body = ErrorBody)))]
pub async fn update_snapshot(
    daemon: Shared,
    caller: Who,
    tag: Name,
    request: Body<UpdateSnapshot>,
) -> Reply<Json<Snapshot>> {
    let tag = tag?;
    caller.check_may_change_tag(&daemon.controller, &tag).await?;
    Ok(Json(daemon.controller.snapshots().update(&tag, request?.0.into()).await?.into()))
}

/// Deletes the sandboxes that have all these labels.
#[utoipa::path(delete, path = "/v1/sandboxes", params(ByLabel),
    responses((status = 200, body = Deleted), (status = "default", body = ErrorBody)))]
pub async fn delete_sandboxes(daemon: Shared, uri: Uri) -> Reply<Json<Deleted>> {
    let (selection, mut chosen) =
        (Selection::of_at_least_one(&uri)?, daemon.controller.sandboxes());
    chosen.retain(|sandbox| selection.matches(&sandbox.info().labels));
    // An async closure here makes rustc 1.95 panic in incremental builds.
    let delete =
        |it: warmfork::Sandbox| async move { it.delete().await.map(|()| it.id().to_owned()) };
    gather(join_all(chosen.into_iter().map(delete)).await)
}

/// Deletes the snapshots that have all these labels. Any that are linked to them stay whole.
#[utoipa::path(delete, path = "/v1/snapshots", params(ByLabel),
    responses((status = 200, body = Deleted), (status = "default", body = ErrorBody)))]
pub async fn delete_snapshots(daemon: Shared, caller: Who, uri: Uri) -> Reply<Json<Deleted>> {
    let (selection, snapshots) = (Selection::of_at_least_one(&uri)?, daemon.controller.snapshots());
    let (mut chosen, mut results) = (snapshots.list().await?, Vec::new());
    chosen.retain(|snapshot| selection.matches(&snapshot.labels));
    chosen.iter().try_for_each(|snapshot| caller.check_may_change(snapshot))?;
    for snapshot in chosen {
        results.push(snapshots.delete_force(&snapshot.tag).await.map(|()| snapshot.tag));
    }
    gather(results)
}

/// One that another caller has deleted meanwhile is left out.
fn gather(mut results: Vec<Result<String, Error>>) -> Reply<Json<Deleted>> {
    let gone = [ErrorCode::SandboxNotFound, ErrorCode::SnapshotNotFound];
    results.retain(|result| !result.as_ref().is_err_and(|error| gone.contains(&error.code())));
    Ok(Json(Deleted { deleted: results.into_iter().collect::<Result<_, _>>()? }))
}
