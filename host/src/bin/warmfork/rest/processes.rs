//! The routes for a sandbox's background processes.

use std::time::Duration;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{StreamExt, stream};

use super::calls::{error_line, line, lines_reply};
use super::failure::{Body, Failure, Name, Query, Reply};
use super::wire::{
    ErrorBody, OutputEvent, OutputQuery, Process, Raw, SendSignal, StartProcess, StdinQuery,
    WaitQuery, Window,
};
use super::{Daemon, Shared};

type Ids = Result<Path<(String, u64)>, PathRejection>;

impl Daemon {
    fn process(&self, ids: Ids) -> Reply<warmfork::Process> {
        let Path((id, process)) = ids?;
        Ok(self.controller.sandbox(&id)?.process(process))
    }
}

/// Starts a process that belongs to the sandbox, and not to this request.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes", operation_id = "start_process", params(("id" = String, Path)), request_body = StartProcess,
    responses((status = 201, body = Process), (status = "default", body = ErrorBody)))]
pub async fn start(
    daemon: Shared,
    id: Name,
    request: Body<StartProcess>,
) -> Reply<(StatusCode, Json<Process>)> {
    let started = daemon.controller.sandbox(&id?)?.spawn(request?.0.into()).await?;
    Ok((StatusCode::CREATED, Json(started.into())))
}

/// Its background processes, those that have ended included.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes", operation_id = "list_processes", params(("id" = String, Path)),
    responses((status = 200, body = Vec<Process>), (status = "default", body = ErrorBody)))]
pub async fn list(daemon: Shared, id: Name) -> Reply<Json<Vec<Process>>> {
    let processes = daemon.controller.sandbox(&id?)?.processes().await?;
    Ok(Json(processes.into_iter().map(Into::into).collect()))
}

/// How a process stands.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes/{process}", operation_id = "get_process",
    params(("id" = String, Path), ("process" = u64, Path), WaitQuery),
    responses((status = 200, body = Process), (status = "default", body = ErrorBody)))]
pub async fn get(daemon: Shared, ids: Ids, query: Query<WaitQuery>) -> Reply<Json<Process>> {
    Ok(Json(daemon.process(ids)?.wait(Duration::from_secs(query?.wait_secs)).await?.into()))
}

/// Kills all that it started, and forgets it.
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/processes/{process}", operation_id = "delete_process",
    params(("id" = String, Path), ("process" = u64, Path)), responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn delete(daemon: Shared, ids: Ids) -> Reply<StatusCode> {
    daemon.process(ids)?.delete().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Lines of JSON: an `output` event for each piece, and last a `process` event or an `error`.
#[utoipa::path(get, path = "/v1/sandboxes/{id}/processes/{process}/output", operation_id = "read_output",
    params(("id" = String, Path), ("process" = u64, Path), OutputQuery),
    responses((status = 200, body = String, content_type = "application/x-ndjson"), (status = "default", body = ErrorBody)))]
pub async fn output(daemon: Shared, ids: Ids, query: Query<OutputQuery>) -> Reply<Response> {
    let (process, OutputQuery { offset, follow }) = (daemon.process(ids)?, query?.0);
    // What is printed later is for a later request, or one that does not follow could never end.
    let end_at_first = process.wait(Duration::ZERO).await?.output.end;
    let next = move |offset: Option<u64>| {
        let process = process.clone();
        async move {
            let (mut offset, wait) = (offset?, if follow { Duration::MAX } else { Duration::ZERO });
            let (info, pieces) = match process.read(offset, wait).await {
                Ok(read) => read,
                Err(error) => return Some((error_line(error.into()), None)),
            };
            let mut lines = String::new();
            for piece in &pieces {
                offset = piece.offset.saturating_add(piece.bytes.len() as u64);
                lines += &line(
                    "output",
                    &OutputEvent::new(piece.stream, Some(piece.offset), &piece.bytes),
                );
            }
            let is_last = match follow {
                true => info.outcome.is_some() && (offset >= info.output.end || pieces.is_empty()),
                false => offset >= end_at_first || pieces.is_empty(),
            };
            if is_last {
                lines += &line("process", &Process::from(info));
            }
            Some((lines, (!is_last).then_some(offset)))
        }
    };
    Ok(lines_reply(stream::unfold(Some(offset), next)))
}

/// Writes the body to its input, and answers when that has taken it.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/stdin", operation_id = "write_stdin",
    params(("id" = String, Path), ("process" = u64, Path), StdinQuery),
    request_body(content = Option<Raw>, content_type = "application/octet-stream"),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn stdin(
    daemon: Shared,
    ids: Ids,
    query: Query<StdinQuery>,
    request: Request,
) -> Reply<StatusCode> {
    let (process, query) = (daemon.process(ids)?, query?);
    let mut body = request.into_body().into_data_stream();
    while let Some(piece) = body.next().await {
        process.write(&piece.map_err(Failure::cut_short)?).await?;
    }
    if query.close {
        process.close_stdin().await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Sends a signal to its process group. `KILL` reaches all that it started.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/signal", params(("id" = String, Path), ("process" = u64, Path)),
    request_body = SendSignal, responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn signal(daemon: Shared, ids: Ids, request: Body<SendSignal>) -> Reply<StatusCode> {
    daemon.process(ids)?.signal(request?.number().map_err(Failure::invalid)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Changes the size of its terminal.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/processes/{process}/resize", params(("id" = String, Path), ("process" = u64, Path)),
    request_body = Window, responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn resize(daemon: Shared, ids: Ids, request: Body<Window>) -> Reply<StatusCode> {
    let Json(Window { rows, cols }) = request?;
    daemon.process(ids)?.resize(rows, cols).await?;
    Ok(StatusCode::NO_CONTENT)
}
