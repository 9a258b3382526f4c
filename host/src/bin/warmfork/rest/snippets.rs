//! The routes that run snippets, each in a child that ends with it.

use std::time::Duration;

use axum::Json;
use axum::response::Response;
use serde_json::{Map, Value};
use warmfork::{Call, Callbacks, Controller, Env, Error, ErrorCode, FanOut, Router};

use super::Shared;
use super::calls::Line;
use super::failure::{Body, Failure, Reply, large};
use super::wire::{CallEvent, ErrorBody, FanOutRequest, RunReply, RunRequest, SnippetSettings};

const MAX_TIMEOUT_SECS: u64 = 600;
const RETRIEVAL_LIMIT: Duration = Duration::from_secs(60);

/// Runs Python on the cheapest rung that can. The status is 200 whatever the code did.
#[utoipa::path(post, path = "/v1/run", request_body = RunRequest,
    responses((status = 200, content((RunReply = "application/json"), (CallEvent = "application/x-ndjson"))),
        (status = "default", body = ErrorBody)))]
pub async fn run(daemon: Shared, request: Body<RunRequest>) -> Reply<Response> {
    let Json(RunRequest { code, settings, named, unknown }) = large(request)?;
    let ((line, events), streams) = (daemon.open_line(), named.has_any());
    let (router, env) =
        prepare(&daemon.controller, settings, &unknown, line.callbacks(named)).await?;
    events.reply(streams, async move { Ok(RunReply::from(router.run(&code, &env).await?)) }).await
}

/// Runs many snippets over one retrieval, each with its own branch of the shared pages.
#[utoipa::path(post, path = "/v1/fan-out", request_body = FanOutRequest,
    responses((status = 200, description = "`retrieval_calls`, `sandbox`, `branches`, `kv_fork_stats` and more"),
        (status = "default", body = ErrorBody)))]
pub async fn fan_out(daemon: Shared, request: Body<FanOutRequest>) -> Reply<Response> {
    let (Json(request), (line, events)) = (large(request)?, daemon.open_line());
    if request.candidates.is_some() == request.retriever.is_some() {
        return Err(Failure::invalid("give either `candidates` or `retriever`"));
    }
    let streams = request.named.has_any() || request.retriever.is_some();
    let is_pinned =
        is_chosen(&request.settings.rung).is_some() || request.settings.snapshot_tag.is_some();
    let (mut router, env) = prepare(
        &daemon.controller,
        request.settings,
        &request.unknown,
        line.callbacks(request.named),
    )
    .await?;
    match is_chosen(&request.preferred) {
        Some(_) if is_pinned => {
            return Err(Failure::invalid(
                "`preferred` goes with neither `rung` nor `snapshot_tag`",
            ));
        }
        Some(rung) => router = router.prefer(rung),
        None => {}
    }
    let mut fan_out = FanOut::new(request.query, request.snippets).router(router).env(env);
    fan_out = request.candidate_var.into_iter().fold(fan_out, FanOut::candidate_var);
    fan_out = request.max_concurrency.into_iter().fold(fan_out, FanOut::max_concurrency);
    fan_out = request.kv_page_keys.into_iter().fold(fan_out, FanOut::kv_page_keys);
    let (controller, candidates, retriever) =
        (daemon.controller.clone(), request.candidates, request.retriever);
    let retrieve = move |query: String| async move {
        match retriever {
            Some(name) => retrieve_from(line, Call::new(name, [query.into()])).await,
            None => Ok(candidates.unwrap_or_default()),
        }
    };
    events.reply(streams, async move { Ok(controller.fan_out(fan_out, retrieve).await?) }).await
}

async fn retrieve_from(line: Line, call: Call) -> Result<Vec<Value>, Error> {
    let fault = match tokio::time::timeout(RETRIEVAL_LIMIT, line.ask(call)).await {
        Ok(Ok(Value::Array(candidates))) => return Ok(candidates),
        Ok(Ok(_)) => "must return an array".into(),
        Ok(Err(error)) => format!("failed with {error}"),
        Err(_) => format!("did not answer in {} s", RETRIEVAL_LIMIT.as_secs()),
    };
    Err(Error::new(ErrorCode::InvalidArgument, format!("the retriever {fault}")))
}

async fn prepare(
    controller: &Controller,
    settings: SnippetSettings,
    unknown: &Map<String, Value>,
    callbacks: Callbacks,
) -> Reply<(Router, Env)> {
    if let Some(field) = unknown.keys().next() {
        return Err(Failure::invalid(format!("`{field:.80}` is not a field of this request")));
    }
    if settings.timeout_secs.is_some_and(|seconds| !(1..=MAX_TIMEOUT_SECS).contains(&seconds)) {
        return Err(Failure::invalid(format!("timeout_secs must be from 1 to {MAX_TIMEOUT_SECS}")));
    }
    let mut router = match &settings.snapshot_tag {
        Some(tag) => controller.router_for_snapshot(tag).await?,
        None => controller.router(),
    };
    router = is_chosen(&settings.rung).into_iter().fold(router, Router::pin);
    router = settings
        .min_isolation
        .map(|class| class.parse())
        .transpose()?
        .into_iter()
        .fold(router, Router::min_isolation);

    let mut env = Env::default().callbacks(callbacks);
    env.vars.extend(settings.vars);
    env.tool_sources =
        settings.tool_sources.into_iter().map(|tool| (tool.name, tool.source)).collect();
    env.preload.extend(settings.preload);
    (env.timeout, env.memory_mib) =
        (settings.timeout_secs.map(Duration::from_secs), settings.memory_mib);
    Ok((router, env))
}

fn is_chosen(rung: &Option<String>) -> Option<&String> {
    rung.as_ref().filter(|name| *name != "auto")
}
