//! Fields and parameters that a route does not have, found by its own description. Our routes
//! refuse them. forkd's accept them, as forkd does, and warn.

use std::sync::LazyLock;

use axum::extract::{MatchedPath, Request};
use axum::http::header::WARNING;
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use serde_json::Value;

use super::failure::{Failure, Reply, discard, whole_body};

const FORKD_ROUTES: [&str; 19] = [
    "get /v1/snapshots",
    "post /v1/snapshots",
    "delete /v1/snapshots/{tag}",
    "get /v1/snapshots/{tag}/info",
    "post /v1/snapshots/{tag}/compact",
    "get /v1/sandboxes",
    "post /v1/sandboxes",
    "get /v1/sandboxes/{id}",
    "delete /v1/sandboxes/{id}",
    "post /v1/sandboxes/{id}/ping",
    "post /v1/sandboxes/{id}/exec",
    "post /v1/sandboxes/{id}/eval",
    "post /v1/sandboxes/{id}/branch",
    "get /v1/workspaces",
    "post /v1/workspaces",
    "get /v1/workspaces/{name}",
    "delete /v1/workspaces/{name}",
    "post /v1/workspaces/{name}/suspend",
    "post /v1/workspaces/{name}/resume",
];
/// Their bodies may be large, so they find such fields as they read them.
const SELF_CHECKED: [&str; 3] = ["/v1/run", "/v1/fan-out", "/v1/calls/{id}"];
const MAX_NAMED: usize = 8;

pub static DESCRIPTION: LazyLock<Value> = LazyLock::new(super::meta::description);

pub async fn check(request: Request, next: Next) -> Reply<Response> {
    let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
    let method = request.method().as_str().to_ascii_lowercase();
    let operation = &DESCRIPTION["paths"][route][&method];
    if !route.starts_with("/v1/") || operation.is_null() {
        return Ok(next.run(request).await);
    }
    let query = request.uri().query().unwrap_or("");
    // It would be read with U+FFFD in place of each such byte, and so name something else.
    if percent_encoding::percent_decode_str(query).decode_utf8().is_err() {
        discard(request.into_body().into_data_stream()).await;
        return Err(Failure::invalid("the query is not UTF-8"));
    }
    let is_forkds = FORKD_ROUTES.iter().any(|it| it.split_once(' ') == Some((&method, route)));
    let mut unknown = Vec::new();
    let parameters = operation["parameters"].as_array().into_iter().flatten();
    let known = parameters.filter(|it| it["in"] == "query").filter_map(|it| it["name"].as_str());
    let known: Vec<_> = known.collect();
    for (name, _) in form_urlencoded::parse(query.as_bytes()) {
        if !known.contains(&&*name) && unknown.len() < MAX_NAMED {
            unknown.push(complaint("parameter", "", &name, known.iter().copied()));
        }
    }
    let request = match &operation["requestBody"]["content"]["application/json"]["schema"] {
        _ if SELF_CHECKED.contains(&route) => request,
        Value::Null
            if ["post", "delete"].contains(&&*method) && operation["requestBody"].is_null() =>
        {
            let (head, bytes) = whole_body(request).await?;
            let body: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            let names = body.as_object().into_iter().flat_map(|it| it.keys()).take(MAX_NAMED);
            unknown.extend(names.map(|name| complaint("field", "", name, std::iter::empty())));
            Request::from_parts(head, bytes.into())
        }
        Value::Null => request,
        schema => {
            let (head, bytes) = whole_body(request).await?;
            // The route itself says what is wrong with a body that is not JSON.
            find_unknown(
                schema,
                &serde_json::from_slice(&bytes).unwrap_or_default(),
                "",
                &mut unknown,
            );
            Request::from_parts(head, bytes.into())
        }
    };
    if !is_forkds && !unknown.is_empty() {
        discard(request.into_body().into_data_stream()).await;
        return Err(Failure::new(
            StatusCode::UNPROCESSABLE_ENTITY,
            "invalid_field",
            unknown.join("; "),
        ));
    }
    let mut response = next.run(request).await;
    for text in unknown {
        // Escaped, and then quoted: a header takes only ASCII.
        let quoted = format!("299 warmfork {:?}", text.escape_default().to_string());
        if let Ok(warning) = HeaderValue::try_from(quoted) {
            response.headers_mut().append(WARNING, warning);
        }
    }
    Ok(response)
}

/// The schema that this one refers to, or else itself.
pub fn resolve(schema: &Value) -> &Value {
    let name = schema["$ref"].as_str().and_then(|it| it.rsplit('/').next());
    name.map_or(schema, |name| &DESCRIPTION["components"]["schemas"][name])
}

/// The schemas that `schema` is made of.
pub fn parts(schema: &Value) -> Vec<&Value> {
    let schema = resolve(schema);
    let inner = ["allOf", "oneOf", "anyOf"].into_iter().filter_map(|key| schema[key].as_array());
    inner.flatten().flat_map(parts).chain([schema]).collect()
}

fn find_unknown(schema: &Value, value: &Value, path: &str, unknown: &mut Vec<String>) {
    if !value.is_array() && !value.is_object() {
        return;
    }
    let parts = parts(schema);
    let inner = |key| parts.iter().map(|part| &part[key]).find(|inner| inner.is_object());
    if let (Value::Array(items), Some(schema)) = (value, inner("items")) {
        items.iter().for_each(|item| find_unknown(schema, item, path, unknown));
    }
    let known = || parts.iter().filter_map(|part| part["properties"].as_object()).flatten();
    for (name, field) in value.as_object().into_iter().flatten() {
        let own = known().find(|(known, _)| *known == name).map(|(_, schema)| schema);
        match own.or(inner("additionalProperties")) {
            Some(schema) => find_unknown(schema, field, &format!("{path}{name:.80}."), unknown),
            None if known().next().is_some() && unknown.len() < MAX_NAMED => {
                unknown.push(complaint(
                    "field",
                    path,
                    name,
                    known().map(|(name, _)| name.as_str()),
                ));
            }
            None => {}
        }
    }
}

fn complaint<'a>(
    what: &str,
    path: &str,
    name: &str,
    known: impl Iterator<Item = &'a str>,
) -> String {
    let name = format!("{name:.80}");
    let scored = known.map(|known| (strsim::jaro(&name, known), known));
    let nearest = scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0));
    let hint = nearest.map(|(_, known)| format!(": did you mean `{known}`?")).unwrap_or_default();
    format!("unknown {what} `{path}{name}`{hint}")
}
