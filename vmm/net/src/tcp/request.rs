//! What the proxy does with one request.

use hyper::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use hyper::http::uri::Authority;
use hyper::{Method, Request, StatusCode};

use super::flow::Flow;
use super::sniff::Opening;
use crate::policy::Domain;

pub(super) type Refusal = (StatusCode, String);

/// Checks `request` and adds its credentials. `secure_name` is whom TLS proved the server to be.
pub(super) fn prepare<B>(
    flow: &Flow,
    secure_name: Option<&Domain>,
    request: &mut Request<B>,
) -> Result<(), Refusal> {
    let host = host(request)?;
    let name = host.as_deref().and_then(|host| Domain::parse(host).ok());
    if let Some(own) = secure_name {
        if name.as_ref() != Some(own) {
            return Err((StatusCode::MISDIRECTED_REQUEST, format!("this connection is to {own}")));
        }
    } else if !flow.allows_request(match (&host, &name) {
        (Some(_), None) => Opening::Unreadable,
        _ => Opening::Http(name.clone()),
    }) {
        let host = host.unwrap_or_else(|| flow.remote.to_string());
        return Err((StatusCode::FORBIDDEN, format!("the sandbox may not reach {host}")));
    }
    // One would leave the requests that follow unchecked, and the other send the key back.
    if matches!(*request.method(), Method::CONNECT | Method::TRACE) {
        return Err((StatusCode::METHOD_NOT_ALLOWED, format!("{} is refused", request.method())));
    }
    let headers = request.headers_mut();
    // With both, the server might find the request's end elsewhere than we do.
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    if let Some(name) = name.filter(|name| flow.leads_to(name)) {
        let policy = flow.gateway.policy.get();
        for credential in policy.credentials_for(&name, flow.remote.port(), secure_name.is_some()) {
            credential.apply(headers);
        }
    }
    Ok(())
}

/// The one host that the request names, however often it does so.
fn host<B>(request: &Request<B>) -> Result<Option<String>, Refusal> {
    let unclear = || (StatusCode::BAD_REQUEST, "the request must name one host".to_owned());
    let headers = request.headers().get_all(HOST).iter();
    let in_headers = headers.map(|value| Authority::try_from(value.as_bytes()).ok());
    let mut found = None;
    for authority in in_headers.chain(request.uri().authority().cloned().map(Some)) {
        let authority = authority.ok_or_else(unclear)?;
        let host = authority.host().to_ascii_lowercase();
        let rest = authority.as_str().get(host.len()..).unwrap_or_default();
        let is_plain = rest.bytes().all(|byte| byte == b':' || byte.is_ascii_digit());
        if !is_plain
            || authority.as_str().contains('@')
            || *found.get_or_insert(host.clone()) != host
        {
            return Err(unclear());
        }
    }
    Ok(found)
}
