//! Cuts off bodies that come too slowly, and replies that would never end.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use tokio::sync::watch;

use crate::rest::failure::{Failure, Reply};

const LEAST_BYTES_PER_SECOND: u32 = 1024;

/// A client may fall behind the least rate by `patience`. Time in which we do not read is not its.
pub async fn keep_up(request: Request, next: Next, patience: Duration) -> Reply<Response> {
    if request.body().is_end_stream() {
        return Ok(next.run(request).await);
    }
    let is_late = Arc::new(AtomicBool::new(false));
    let noted = is_late.clone();
    let read = move |state: Option<(BodyDataStream, Duration)>| {
        let is_late = noted.clone();
        async move {
            let ((mut body, left), asked) = (state?, Instant::now());
            let Ok(piece) = tokio::time::timeout(left, body.next()).await else {
                is_late.store(true, Ordering::Relaxed);
                return Some((
                    Err(axum::Error::new(io::Error::from(io::ErrorKind::TimedOut))),
                    None,
                ));
            };
            let length = piece.as_ref()?.as_ref().map_or(0, |bytes| bytes.len());
            let earned = Duration::from_secs(length as u64) / LEAST_BYTES_PER_SECOND;
            let left = patience.min(left.saturating_sub(asked.elapsed()) + earned);
            Some((piece?, Some((body, left))))
        }
    };
    let paced = |body: Body| stream::unfold(Some((body.into_data_stream(), patience)), read).fuse();
    let response = next.run(request.map(|body| Body::from_stream(paced(body)))).await;
    if !is_late.load(Ordering::Relaxed) {
        return Ok(response);
    }
    let seconds = patience.as_secs();
    let text =
        format!("the body fell {seconds} s behind 1 KiB a second: see --client-timeout-secs");
    Err(Failure::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", text))
}

pub fn follows(request: &Request) -> bool {
    request.uri().query().is_some_and(|query| query.split('&').any(|it| it == "follow=true"))
}

/// Breaks the reply off when the daemon stops, so that its reader knows to ask again.
pub fn until(is_closing: watch::Receiver<bool>, response: Response) -> Response {
    if !response.status().is_success() {
        return response;
    }
    let read = async |state: Option<(BodyDataStream, watch::Receiver<bool>)>| {
        let (mut body, mut is_closing) = state?;
        let piece = tokio::select! {
            biased;
            _ = is_closing.wait_for(|is_closing| *is_closing) => None,
            piece = body.next() => Some(piece?),
        };
        Some(match piece {
            Some(piece) => (piece, Some((body, is_closing))),
            None => (Err(axum::Error::new("the daemon is stopping")), None),
        })
    };
    response.map(|body| {
        Body::from_stream(stream::unfold(Some((body.into_data_stream(), is_closing)), read))
    })
}
