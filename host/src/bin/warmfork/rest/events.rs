//! The stream of what happens to sandboxes and snapshots.

use axum::response::Response;
use futures_util::stream;

use super::Shared;
use super::calls::{line, lines_reply};
use super::failure::{Query, Reply};
use super::wire::{ErrorBody, Event, ReadEvents};

/// The last 4,096 events, oldest first, one JSON object to a line.
#[utoipa::path(get, path = "/v1/events", operation_id = "events", params(ReadEvents),
    responses((status = 200, body = Event, content_type = "application/x-ndjson"), (status = "default", body = ErrorBody)))]
pub async fn read(daemon: Shared, options: Query<ReadEvents>) -> Reply<Response> {
    let ReadEvents { after, follow } = options?.0;
    let next = move |mut events: warmfork::Events| async move {
        let event = if follow { events.next().await } else { events.try_next() }?;
        Some((line(event.kind.as_str(), &Event::from(event)), events))
    };
    Ok(lines_reply(stream::unfold(daemon.controller.events(after), next)))
}
