//! Addresses, and which of them a server may send us to.

use std::net::IpAddr;

use ureq::http::Uri;

use crate::Client;

/// The address that `target` means at `base`, if the server at `home` may send us there.
pub(crate) fn resolve(
    client: &Client,
    home: &Uri,
    base: &Uri,
    target: &str,
) -> Result<Uri, String> {
    let scheme = base.scheme_str().unwrap_or("https");
    let origin = format!("{scheme}://{}", host_of(base));
    let folder = base.path().rsplit_once('/').map_or("", |(folder, _)| folder);
    let url = match target {
        _ if target.starts_with("https://") || target.starts_with("http://") => target.into(),
        _ if target.starts_with("//") => format!("{scheme}:{target}"),
        _ if target.starts_with('/') => format!("{origin}{target}"),
        _ => format!("{origin}{folder}/{target}"),
    };
    let url: Uri = url.parse().map_err(|_| "it gave a malformed address")?;
    let host = host_of(&url);
    if is_loopback(&host) && !is_loopback(&host_of(home)) {
        return Err(format!("it points at {host}, on this machine"));
    }
    if url.scheme_str() == Some("http") && !client.is_insecure(&host) && !is_same_origin(&url, home)
    {
        return Err(format!(
            "it points at {host} without TLS; to allow that, list the host in \
             WARMFORK_INSECURE_REGISTRIES"
        ));
    }
    Ok(url)
}

pub(crate) fn is_same_origin(a: &Uri, b: &Uri) -> bool {
    a.scheme() == b.scheme() && host_of(a) == host_of(b)
}

/// With its port, unless that is the scheme's own.
pub(crate) fn host_of(url: &Uri) -> String {
    let host = url.host().unwrap_or_default().to_ascii_lowercase();
    match (url.scheme_str(), url.port_u16()) {
        (_, None) | (Some("https"), Some(443)) | (Some("http"), Some(80)) => host,
        (_, Some(port)) => format!("{host}:{port}"),
    }
}

pub(crate) fn is_loopback(host: &str) -> bool {
    let name = without_port(host).trim_matches(['[', ']']);
    name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

pub(crate) fn without_port(host: &str) -> &str {
    host.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).map_or(host, |(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn a_server_leads_neither_off_tls_nor_onto_loopback() {
        let insecure_registries = vec!["lab.test".into(), "http://one.test:81".into()];
        let client = Client::new(Settings { insecure_registries, ..Settings::default() });
        let home = "https://a.test/v2/app/".parse().unwrap();
        for (target, outcome) in [
            ("blobs/x", "https://a.test/v2/app/blobs/x"),
            ("/up?state=1", "https://a.test/up?state=1"),
            ("//b.test/x", "https://b.test/x"),
            ("http://lab.test:5000/x", "http://lab.test:5000/x"),
            ("http://one.test:81/x", "http://one.test:81/x"),
            ("http://one.test:82/x", "without TLS"),
            ("http://a.test/x", "without TLS"),
            ("https://localhost/x", "on this machine"),
            ("http://[::1]:80/x", "on this machine"),
        ] {
            let found = resolve(&client, &home, &home, target)
                .map_or_else(|why| why, |url| url.to_string());
            assert!(found.contains(outcome), "{target}: {found}");
        }
    }
}
