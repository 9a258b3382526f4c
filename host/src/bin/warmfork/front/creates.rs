//! Choosing a create's region, and going on to the next when one fails.

use axum::body::Bytes;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use serde_json::{Value, json};

use super::Front;
use crate::rest::failure::Reply;
use crate::rest::fleet::Answer;
use crate::rest::wire::Placement;

/// Beside a load of 0 to 1: a region whose workers must all download the snapshot.
const DOWNLOAD: f64 = 0.25;

/// Best first.
#[derive(PartialEq, PartialOrd)]
enum Prospect {
    /// With its cost.
    Room {
        is_elsewhere: bool,
        cost: f64,
    },
    Full {
        is_elsewhere: bool,
    },
    /// It will say what is wrong with the request, or run a snapshot that is not placed.
    Refuses {
        lacks_snapshot: bool,
        is_elsewhere: bool,
    },
}

impl Front {
    pub(super) async fn create(&self, head: &Parts, bytes: Bytes) -> Reply<Response> {
        let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        let question = json!({"snapshot_tag": body["snapshot_tag"], "n": body["n"], "memory_limit_mib": body["memory_limit_mib"]});
        let stated = self.stated(head)?;
        let ask =
            |region| self.ask(region, head, (Method::POST, "/v1/placements"), question.to_string());
        let (mut prospects, mut failure) = (Vec::new(), None);
        for (index, answer) in join_all(self.regions.iter().map(ask)).await.into_iter().enumerate()
        {
            let is_elsewhere = stated.is_some_and(|name| *name != self.regions[index].name);
            match answer {
                Ok(answer) if answer.status.is_server_error() => {
                    failure = Some(answer.into_response())
                }
                Ok(answer) => prospects.push((prospect(&answer, is_elsewhere), index)),
                Err(silence) => failure = Some(silence.into_response()),
            }
        }
        prospects.sort_by(|one, other| one.partial_cmp(other).unwrap_or(std::cmp::Ordering::Equal));
        // A request that is sent again must meet its first reply.
        let key = head
            .headers
            .get("Idempotency-Key")
            .map(|key| format!("key {}", blake3::hash(key.as_bytes())));
        let earlier = key.as_deref().and_then(|key| self.recall(key));
        prospects.sort_by_key(|(_, index)| Some(*index) != earlier);
        for (prospect, index) in prospects {
            // A region that is away may have the snapshot that this one lacks.
            if matches!(prospect, Prospect::Refuses { lacks_snapshot: true, .. })
                && failure.is_some()
            {
                break;
            }
            key.iter().for_each(|key| self.remember(key, index));
            let answer = Answer::of(
                self.send(&self.regions[index], head, bytes.clone().into()).await.into_response(),
            )
            .await;
            if answer.status.is_server_error() || answer.status == StatusCode::TOO_MANY_REQUESTS {
                failure = Some(answer.into_response());
                continue;
            }
            answer
                .items()
                .iter()
                .filter_map(|it| it["id"].as_str())
                .for_each(|id| self.remember(id, index));
            return Ok(answer.into_response());
        }
        Ok(failure.expect("there is a region, and each has failed"))
    }
}

fn prospect(answer: &Answer, is_elsewhere: bool) -> Prospect {
    let Ok(Placement { unplaced, workers, .. }) = serde_json::from_value(answer.json()) else {
        return Prospect::Refuses {
            lacks_snapshot: answer.is_error("snapshot_not_found"),
            is_elsewhere,
        };
    };
    let able: Vec<_> = workers.iter().filter(|worker| worker.refusal.is_none()).collect();
    if unplaced > 0 {
        return Prospect::Full { is_elsewhere };
    }
    let load = able.iter().map(|worker| worker.load).sum::<f64>() / able.len().max(1) as f64;
    let is_held = able.iter().any(|worker| worker.missing_bytes == 0);
    Prospect::Room { is_elsewhere, cost: load + if is_held { 0.0 } else { DOWNLOAD } }
}
