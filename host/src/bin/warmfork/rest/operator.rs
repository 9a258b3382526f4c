//! The operator's route: how the rungs stand, warming one, and reaping. It never takes code.

use axum::Json;
use axum::body::Bytes;
use axum::extract::rejection::{BytesRejection, JsonRejection, MissingJsonContentType};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;
use warmfork::{Controller, Error, ErrorCode};

use super::Shared;
use super::failure::{Failure, Reply};
use super::wire::ErrorBody;

#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Operation {
    /// `status`, the default; `warm`; or `reap`.
    action: Option<String>,
    /// The rung to warm.
    rung: Option<String>,
}

/// Says how the rungs stand, warms one, or applies the limits on idleness and age now.
#[utoipa::path(post, path = "/graph/sandbox", request_body = Operation,
    responses((status = 200, description = "`action`, `pool`, and the action's own fields"),
        (status = "default", body = ErrorBody)))]
pub async fn operate(
    daemon: Shared,
    headers: HeaderMap,
    body: Result<Bytes, BytesRejection>,
) -> Reply<Json<Value>> {
    let body = body.map_err(JsonRejection::from)?;
    let is_json = headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
    let Json(Operation { action, rung }) = match body.is_empty() {
        true => Json::default(),
        false if is_json => Json::from_bytes(&body)?,
        // Any web page can send another type to loopback.
        false => return Err(JsonRejection::from(MissingJsonContentType::default()).into()),
    };
    let (controller, action) = (&daemon.controller, action.as_deref().unwrap_or("status"));
    let mut reply = match (action, rung) {
        ("status", _) => status(controller).await,
        ("warm", None) => return Err(Failure::invalid("`warm` needs a `rung`")),
        ("warm", Some(rung)) => {
            let already_warm = controller.warm(rung.parse()?).await.map_err(discreet)?;
            json!({"rung": rung, "already_warm": already_warm})
        }
        ("reap", _) => {
            let reaped = controller.reap().await;
            json!({
                "reaped_parent_count": reaped.parents.len(),
                "reaped_orphan_count": reaped.orphans,
                "reaped_workspace_count": reaped.workspaces.len(),
            })
        }
        _ => {
            return Err(Failure::invalid(format!(
                "`{action:.80}` is not an action: use status, warm or reap"
            )));
        }
    };
    (reply["action"], reply["pool"]) = (action.into(), json!(controller.registry().stats()));
    Ok(Json(reply))
}

async fn status(controller: &Controller) -> Value {
    let ladder = controller.ladder().await;
    json!({
        "status": if ladder.warm_rungs.is_empty() { "warn" } else { "ok" },
        "detail": ladder.summary(),
        "floor": controller.floor().as_str(),
        "rungs": ladder.rungs,
        "warm_rungs": ladder.warm_rungs,
        "rewards": controller.router().rewards(),
        "page_sharing": controller.sharing_attempts(),
    })
}

/// What nobody expected may say anything, so its text goes only to the log.
fn discreet(error: Error) -> Failure {
    if matches!(
        error.code(),
        ErrorCode::Unavailable | ErrorCode::InvalidArgument | ErrorCode::SnapshotNotApproved
    ) {
        return error.into();
    }
    let id = format!("{:x}", std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
    tracing::error!("failure {id}: {error}");
    let body = ErrorBody {
        error_class: Some(error.code().as_str().into()),
        correlation_id: Some(id.clone()),
        ..ErrorBody::new(
            "operation_failed",
            format!("the operation failed: see {id} in the daemon's log"),
        )
    };
    Failure(StatusCode::INTERNAL_SERVER_ERROR, body.into())
}
