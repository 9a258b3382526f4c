//! The routes that run code in a sandbox, and wait for it.

use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Serialize;
use warmfork::{Eval, Execution};

use super::failure::{Body, Failure, Name, Reply};
use super::wire::{CellReply, ErrorBody, EvalReply, EvalRequest, ExecReply, ExecRequest, limits};
use super::{Daemon, Shared};

const CELL_OUTPUT_BYTES: usize = 8 << 20;

/// Runs a command. The status is 200 whatever the command did.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", params(("id" = String, Path)), request_body = ExecRequest,
    responses((status = 200, content((ExecReply = "application/json"), (String = "application/x-ndjson"))), (status = "default", body = ErrorBody)))]
pub async fn exec(daemon: Shared, id: Name, request: Body<ExecRequest>) -> Reply<Response> {
    let (Json(request), (line, events)) = (request?, daemon.open_line());
    let (sandbox, streams) = (daemon.controller.sandbox(&id?)?, request.stream);
    let mut exec = request.into_exec().map_err(Failure::invalid)?;
    if streams {
        exec = exec.on_output(line.listener());
    }
    events.reply(streams, async move { Ok(ExecReply::from(sandbox.exec(exec).await?)) }).await
}

/// Runs Python in the warm interpreter. The status is 200 whatever the code did.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/eval", params(("id" = String, Path)), request_body = EvalRequest,
    responses((status = 200, content((EvalReply = "application/json"), (String = "application/x-ndjson"))), (status = "default", body = ErrorBody)))]
pub async fn eval(daemon: Shared, id: Name, request: Body<EvalRequest>) -> Reply<Response> {
    daemon.evaluate::<EvalReply>(id, request?.0, |eval| eval).await
}

/// Like `eval`, with its plots and tables, and a default `max_output_bytes` of 8 MiB.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/cells", operation_id = "run_cell", params(("id" = String, Path)), request_body = EvalRequest,
    responses((status = 200, content((CellReply = "application/json"), (String = "application/x-ndjson"))), (status = "default", body = ErrorBody)))]
pub async fn cell(daemon: Shared, id: Name, request: Body<EvalRequest>) -> Reply<Response> {
    let Json(mut request) = request?;
    request.max_output_bytes.get_or_insert(CELL_OUTPUT_BYTES);
    daemon.evaluate::<CellReply>(id, request, Eval::rich).await
}

/// Raises `KeyboardInterrupt` in the Python code that runs. Its variables stay.
#[utoipa::path(post, path = "/v1/sandboxes/{id}/interrupt", params(("id" = String, Path)),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn interrupt(daemon: Shared, id: Name) -> Reply<StatusCode> {
    daemon.controller.sandbox(&id?)?.interrupt().await?;
    Ok(StatusCode::NO_CONTENT)
}

impl Daemon {
    async fn evaluate<T: From<Execution> + Serialize + Send>(
        &self,
        id: Name,
        request: EvalRequest,
        kind: fn(Eval) -> Eval,
    ) -> Reply<Response> {
        let (sandbox, (line, events)) = (self.controller.sandbox(&id?)?, self.open_line());
        let streams = request.stream || request.named.has_any();
        let mut eval = kind(Eval::cell(request.code))
            .limits(limits(request.timeout_secs, request.max_output_bytes));
        if request.stream {
            eval = eval.on_output(line.listener());
        }
        if request.named.has_any() {
            eval = eval.callbacks(line.callbacks(request.named));
        }
        events.reply(streams, async move { Ok(T::from(sandbox.eval(eval).await?)) }).await
    }
}
