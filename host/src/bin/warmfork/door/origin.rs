//! Keeps web pages from driving a daemon that their visitor can reach.

use std::net::IpAddr;

use axum::http::header::{HOST, ORIGIN};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};

use crate::rest::failure::{Failure, Reply};

/// The names by which a daemon may be called.
pub enum Hosts {
    Any,
    /// These, `localhost`, and any address. A page can give its own name to our address, but it
    /// cannot be served from that address.
    Only(Vec<String>),
}

impl Hosts {
    /// Any site may link to the page, which holds no data and cannot be framed.
    pub fn check(&self, headers: &HeaderMap, is_the_page: bool) -> Reply<()> {
        let refuse = |code, text| Err(Failure::new(StatusCode::FORBIDDEN, code, text));
        let shown =
            |value: &HeaderValue| format!("{:.80}", String::from_utf8_lossy(value.as_ref()));
        if let Some(host) = headers.get_all(HOST).iter().find(|host| !self.has(host)) {
            let text = format!("this daemon is not {:?}: see `serve --allow-host`", shown(host));
            return refuse("foreign_host", text);
        }
        // A page's images and links send no `Origin`.
        let site = headers.get("Sec-Fetch-Site");
        if !is_the_page && site.is_some_and(|site| site == "cross-site" || site == "same-site") {
            return refuse("foreign_origin", "another site's page may not call this".into());
        }
        let is_own = |origin: &HeaderValue| {
            let site = origin.to_str().ok().and_then(|it| it.split_once("://"));
            let both = site.zip(headers.get(HOST));
            both.is_some_and(|((_, site), host)| {
                site.as_bytes().eq_ignore_ascii_case(host.as_ref())
            })
        };
        match headers.get_all(ORIGIN).iter().find(|origin| !is_own(origin)) {
            Some(origin) => {
                refuse("foreign_origin", format!("a page of {:?} may not call this", shown(origin)))
            }
            None => Ok(()),
        }
    }

    fn has(&self, host: &HeaderValue) -> bool {
        let Self::Only(names) = self else { return true };
        let Ok(authority) = Authority::try_from(host.as_bytes()) else { return false };
        let name = authority.host().trim_matches(['[', ']']).trim_end_matches('.');
        let mut known = names.iter().map(|it| it.trim_end_matches('.')).chain(["localhost"]);
        name.parse::<IpAddr>().is_ok() || known.any(|known| known.eq_ignore_ascii_case(name))
    }
}
