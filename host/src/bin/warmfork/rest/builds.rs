//! The routes that start a build, and follow it. A build goes on when its caller leaves.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};
use std::time::SystemTime;

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tracing::Instrument;
use warmfork::Build;

use super::failure::{Body, Failure, Name, Query, Reply, Who};
use super::roles::{Caller, Role};
use super::wire::{BuildInfo, BuildStatus, ErrorBody, ReadLog, StartBuild, unix_seconds};
use super::{Daemon, Shared};

const MAX_RUNNING: usize = 16;
/// Running ones included.
const MAX_KEPT: usize = 100;
const MAX_LOG_BYTES: usize = 4 << 20;

/// Oldest first.
#[derive(Default)]
pub struct Builds(Mutex<VecDeque<Job>>);

#[derive(Clone)]
struct Job {
    state: watch::Sender<State>,
    task: AbortHandle,
}

struct State {
    info: BuildInfo,
    log: Vec<u8>,
}

impl State {
    fn is_running(&self) -> bool {
        self.info.status == BuildStatus::Running
    }

    fn add(&mut self, line: &str) {
        self.log.extend([line, "\n"].concat().bytes());
        self.info.log_bytes = self.log.len();
    }

    fn add_progress(&mut self, line: &str) {
        if self.is_running() && self.log.len() < MAX_LOG_BYTES {
            self.add(line);
            if self.log.len() >= MAX_LOG_BYTES {
                self.add("the log is cut here, at 4 MiB");
            }
        }
    }

    fn end(&mut self, status: BuildStatus, last_line: &str) {
        self.info.status = status;
        self.add(last_line);
    }
}

impl Builds {
    fn lock(&self) -> MutexGuard<'_, VecDeque<Job>> {
        crate::lock(&self.0)
    }

    fn find(&self, id: &str) -> Reply<Job> {
        let found = self.lock().iter().find(|job| job.state.borrow().info.id == id).cloned();
        found.ok_or_else(|| {
            Failure::new(StatusCode::NOT_FOUND, "build_not_found", format!("build {id} not found"))
        })
    }

    fn start(&self, daemon: &Daemon, build: Build) -> Reply<BuildInfo> {
        let mut jobs = self.lock();
        if jobs.iter().filter(|job| job.state.borrow().is_running()).count() >= MAX_RUNNING {
            let text = format!("{MAX_RUNNING} builds are running: try again when one has ended");
            return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, "too_many_builds", text));
        }
        let oldest_ended = jobs.iter().position(|job| !job.state.borrow().is_running());
        oldest_ended.filter(|_| jobs.len() >= MAX_KEPT).map(|index| jobs.remove(index));
        let random = warmfork::random_bytes::<8>();
        let info = BuildInfo {
            id: format!("build-{}{}", hex::encode(random), daemon.id_suffix()),
            tag: build.planned_tag().into(),
            status: BuildStatus::Running,
            created_at_unix: unix_seconds(SystemTime::now()),
            log_bytes: 0,
            snapshot: None,
            error: None,
            code: None,
        };
        let state = watch::Sender::new(State { info: info.clone(), log: Vec::new() });
        let (logged, ended) = (state.clone(), state.clone());
        let build = build.on_progress(move |line| logged.send_modify(|it| it.add_progress(line)));
        let controller = daemon.controller.clone();
        let work = async move {
            let built = controller.build(build).await;
            ended.send_modify(|state| match built {
                Ok(snapshot) => {
                    state.end(BuildStatus::Succeeded, &format!("built {}", snapshot.tag));
                    state.info.snapshot = Some(snapshot.into());
                }
                Err(error) => {
                    state.end(BuildStatus::Failed, &format!("failed: {error}"));
                    state.info.error = Some(error.to_string());
                    state.info.code = Some(error.code().as_str().into());
                }
            });
        };
        let task = tokio::spawn(work.in_current_span());
        jobs.push_back(Job { state, task: task.abort_handle() });
        Ok(info)
    }
}

fn to_build(request: StartBuild, caller: &Caller) -> Reply<Build> {
    let folder = request.folder.as_deref().map(Path::new);
    let read = |text: String| match caller.role {
        Role::Admin => Build::from_recipe(&text, folder),
        _ => Build::from_untrusted_recipe(&text),
    };
    let recipe = request.recipe.map(read).transpose()?;
    let mut build = request.tag.into_iter().fold(recipe.unwrap_or(Build::new("")), Build::tag);
    build = request.image.as_deref().into_iter().fold(build, Build::image);
    build = request.rung.map(|name| name.parse()).transpose()?.into_iter().fold(build, Build::rung);
    build =
        request.engine.map(|name| name.parse()).transpose()?.into_iter().fold(build, Build::engine);
    build = request.replace.into_iter().fold(build, Build::replace).use_cache(!request.no_cache);
    if folder.is_some() || build.names_paths() {
        caller.check_may_name_paths()?;
    }
    build.check()?;
    Ok(build)
}

/// Starts a build, and answers at once. A mistake in the recipe is refused here.
#[utoipa::path(post, path = "/v1/builds", operation_id = "start_build", request_body = StartBuild,
    responses((status = 202, body = BuildInfo), (status = "default", body = ErrorBody)))]
pub async fn start(
    daemon: Shared,
    caller: Who,
    request: Body<StartBuild>,
) -> Reply<(StatusCode, Json<BuildInfo>)> {
    let started = daemon.builds.start(&daemon, to_build(request?.0, &caller)?)?;
    Ok((StatusCode::ACCEPTED, Json(started)))
}

/// This daemon's last 100 builds, oldest first.
#[utoipa::path(get, path = "/v1/builds", operation_id = "list_builds",
    responses((status = 200, body = Vec<BuildInfo>), (status = "default", body = ErrorBody)))]
pub async fn list(daemon: Shared) -> Json<Vec<BuildInfo>> {
    Json(daemon.builds.lock().iter().map(|job| job.state.borrow().info.clone()).collect())
}

/// One build.
#[utoipa::path(get, path = "/v1/builds/{id}", operation_id = "get_build", params(("id" = String, Path)),
    responses((status = 200, body = BuildInfo), (status = "default", body = ErrorBody)))]
pub async fn get(daemon: Shared, id: Name) -> Reply<Json<BuildInfo>> {
    Ok(Json(daemon.builds.find(&id?)?.state.borrow().info.clone()))
}

/// Cancels a build, unless it has ended. The steps that it has finished stay cached.
#[utoipa::path(delete, path = "/v1/builds/{id}", operation_id = "cancel_build", params(("id" = String, Path)),
    responses((status = 204), (status = "default", body = ErrorBody)))]
pub async fn cancel(daemon: Shared, id: Name) -> Reply<StatusCode> {
    let Job { state, task } = daemon.builds.find(&id?)?;
    task.abort();
    state.send_modify(|state| {
        if state.is_running() {
            state.end(BuildStatus::Cancelled, "cancelled");
        }
    });
    Ok(StatusCode::NO_CONTENT)
}

/// A build's log, as lines of text. The last says how it ended.
#[utoipa::path(get, path = "/v1/builds/{id}/log", operation_id = "build_log", params(("id" = String, Path), ReadLog),
    responses((status = 200, body = String), (status = "default", body = ErrorBody)))]
pub async fn log(daemon: Shared, id: Name, options: Query<ReadLog>) -> Reply<Response> {
    let (watched, ReadLog { offset, follow }) =
        (daemon.builds.find(&id?)?.state.subscribe(), options?.0);
    let next = move |(mut watched, offset): (watch::Receiver<State>, usize)| async move {
        let has_news = |state: &State| !follow || !state.is_running() || state.log.len() > offset;
        let bytes = watched.wait_for(has_news).await.ok()?.log.get(offset..)?.to_vec();
        let offset = offset + bytes.len();
        (!bytes.is_empty()).then_some((Ok::<_, Infallible>(bytes), (watched, offset)))
    };
    let headers = [
        (CONTENT_TYPE, "text/plain; charset=utf-8"),
        (CACHE_CONTROL, "no-store"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, axum::body::Body::from_stream(stream::unfold((watched, offset), next)))
        .into_response())
}
