//! What a connection's first bytes say about whom the guest means to reach.

use rustls::server::Acceptor;

use crate::policy::Domain;

/// With this many bytes, [`sniff`] always decides.
pub(super) const MAX_OPENING: usize = 20 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Opening {
    Tls(Domain),
    /// HTTP/1, with its `Host` once the proxy has read one.
    Http(Option<Domain>),
    /// It may name a host, but no domain that we can read. A server might be more lenient.
    Unreadable,
    /// It names no host.
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Sniffed {
    Known(Opening),
    PartOfHello,
    /// Perhaps of a request, and perhaps all that another protocol sends before it waits.
    PartOfLine,
}

pub(super) fn sniff(bytes: &[u8]) -> Sniffed {
    let sniffed = match bytes {
        [0x16] | [0x16, 0x03, ..] => hello(bytes),
        _ => line(bytes),
    };
    match sniffed {
        Sniffed::Known(_) => sniffed,
        _ if bytes.len() >= MAX_OPENING => Sniffed::Known(Opening::Unreadable),
        _ => sniffed,
    }
}

fn hello(mut bytes: &[u8]) -> Sniffed {
    let mut acceptor = Acceptor::default();
    while !bytes.is_empty() {
        let hello = match acceptor.read_tls(&mut bytes).map(|_| acceptor.accept()) {
            Ok(Ok(None)) => continue,
            Ok(Ok(Some(hello))) => hello,
            _ => return Sniffed::Known(Opening::Unreadable),
        };
        return Sniffed::Known(match hello.client_hello().server_name().map(Domain::parse) {
            Some(name) => name.map_or(Opening::Unreadable, Opening::Tls),
            None => Opening::Other,
        });
    }
    Sniffed::PartOfHello
}

/// Takes for HTTP whatever a lenient server might. The proxy is then strict with it.
fn line(bytes: &[u8]) -> Sniffed {
    let text = bytes.trim_ascii_start();
    let after_method = text.iter().find(|byte| !byte.is_ascii_graphic());
    if after_method.is_some_and(|byte| !byte.is_ascii_whitespace()) {
        return Sniffed::Known(Opening::Other);
    }
    let Some(end) = text.iter().position(|&byte| byte == b'\n') else { return Sniffed::PartOfLine };
    let line = text[..end].trim_ascii_end();
    let version = line.rsplit(u8::is_ascii_whitespace).next().and_then(|word| word.get(..5));
    let is_http = version.is_some_and(|word| word.eq_ignore_ascii_case(b"HTTP/"));
    Sniffed::Known(match is_http && line != b"PRI * HTTP/2.0" {
        true => Opening::Http(None),
        false => Opening::Other,
    })
}
