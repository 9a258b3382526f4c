//! One request to Firecracker's API, whose answers are small and never chunked.

use std::io;

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::error::{During, Error};

const MAX_RESPONSE_BYTES: usize = 64 << 10;

pub(super) async fn call(
    socket: &mut UnixStream,
    action: &'static str,
    method: &str,
    path: &str,
    body: &Value,
) -> Result<(), Error> {
    ask(socket, action, method, path, body).await.map(drop)
}

pub(super) async fn ask(
    socket: &mut UnixStream,
    action: &'static str,
    method: &str,
    path: &str,
    body: &Value,
) -> Result<Value, Error> {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    let request = format!(
        "{method} {path} HTTP/1.1\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    socket.write_all(request.as_bytes()).await.during(action)?;
    match read_response(socket).await.during(action)? {
        (200..300, body) => Ok(serde_json::from_slice(&body).unwrap_or_default()),
        (status, body) => {
            let fault: Value = serde_json::from_slice(&body).unwrap_or_default();
            let reason =
                fault["fault_message"].as_str().map_or(format!("status {status}"), Into::into);
            Err(Error::Refused { action, reason })
        }
    }
}

async fn read_response(socket: &mut UnixStream) -> io::Result<(u16, Vec<u8>)> {
    let mut bytes = Vec::with_capacity(256);
    while bytes.len() < MAX_RESPONSE_BYTES && socket.read_buf(&mut bytes).await? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut response = httparse::Response::new(&mut headers);
        if let httparse::Status::Complete(start) =
            response.parse(&bytes).map_err(io::Error::other)?
        {
            let length = response.headers.iter().find_map(|header| {
                let value = str::from_utf8(header.value).ok()?.parse().ok();
                value.filter(|_| header.name.eq_ignore_ascii_case("content-length"))
            });
            if let Some(body) = bytes[start..].get(..length.unwrap_or(0)) {
                return Ok((response.code.unwrap_or(0), body.to_vec()));
            }
        }
    }
    Err(io::Error::new(io::ErrorKind::UnexpectedEof, "Firecracker sent no whole answer"))
}
