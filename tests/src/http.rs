//! An HTTP client that sends exactly what a test says, wrong requests included.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

use crate::scaled;

#[derive(Debug, Clone)]
pub struct Api {
    /// `host:port`.
    pub address: String,
    /// Sent with each request.
    pub headers: Vec<String>,
}

#[derive(Debug, Default)]
pub struct Reply {
    pub status: u16,
    pub content_type: String,
    pub headers: Vec<(String, String)>,
    pub bytes: Vec<u8>,
    pub text: String,
}

impl Api {
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn with(&self, header: &str) -> Self {
        Self { headers: [&self.headers[..], &[header.into()]].concat(), ..self.clone() }
    }

    pub fn bearing(&self, token: &str) -> Self {
        self.with(&format!("Authorization: Bearer {token}"))
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[], "")
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, &[], "")
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send("POST", path, &["Content-Type: application/json"], body.to_string())
    }

    pub fn put_bytes(&self, path: &str, body: &[u8]) -> Reply {
        self.send("PUT", path, &[], body)
    }

    pub fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[&str],
        body: impl AsRef<[u8]>,
    ) -> Reply {
        let mut bytes = Vec::new();
        let read = self.begin(method, path, headers, body).read_to_end(&mut bytes);
        let mut fields = [httparse::EMPTY_HEADER; 16];
        let mut response = httparse::Response::new(&mut fields);
        let Ok(httparse::Status::Complete(start)) = response.parse(&bytes) else {
            panic!("no reply to {method} {path}: {read:?}");
        };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let headers = response.headers.iter().map(|it| (it.name.to_owned(), text(it.value)));
        let mut reply = Reply {
            status: response.code.unwrap(),
            headers: headers.collect(),
            ..Reply::default()
        };
        reply.content_type = reply.header("content-type").unwrap_or_default().into();
        let is_chunked = reply.header("transfer-encoding").is_some();
        reply.bytes = if is_chunked { join_chunks(&bytes[start..]) } else { bytes[start..].into() };
        Reply { text: text(&reply.bytes), ..reply }
    }

    /// Sends a request, and leaves its reply unread.
    pub fn begin(
        &self,
        method: &str,
        path: &str,
        headers: &[&str],
        body: impl AsRef<[u8]>,
    ) -> TcpStream {
        self.try_begin(method, path, headers, body).unwrap()
    }

    /// As much of the reply as came, from a daemon that may be killed.
    pub fn try_send(&self, method: &str, path: &str, body: &Value) -> String {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let mut reply = Vec::new();
        let sent = self.try_begin(method, path, &["Content-Type: application/json"], body);
        let _ = sent.and_then(|mut stream| stream.read_to_end(&mut reply));
        String::from_utf8_lossy(&reply).into()
    }

    fn try_begin(
        &self,
        method: &str,
        path: &str,
        headers: &[&str],
        body: impl AsRef<[u8]>,
    ) -> std::io::Result<TcpStream> {
        let mut stream = TcpStream::connect(&self.address)?;
        stream.set_read_timeout(Some(Duration::from_secs(scaled(180)))).unwrap();
        let headers: String =
            (self.headers.iter().map(String::as_str).chain(headers.iter().copied()))
                .map(|header| format!("{header}\r\n"))
                .collect();
        let (host, length) = (&self.address, body.as_ref().len());
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\
             Content-Length: {length}\r\n{headers}\r\n"
        );
        // A server may answer, and close, before it has read a body that is too large.
        let _ = stream.write_all(&[request.as_bytes(), body.as_ref()].concat());
        Ok(stream)
    }
}

fn join_chunks(mut rest: &[u8]) -> Vec<u8> {
    let mut body = Vec::new();
    loop {
        let Ok(httparse::Status::Complete((start, size))) = httparse::parse_chunk_size(rest) else {
            panic!("the reply was cut off");
        };
        if size == 0 {
            return body;
        }
        let (chunk, after) = rest[start..].split_at(size as usize);
        body.extend(chunk);
        rest = &after[2..];
    }
}

/// What `output` events hold of one stream.
pub fn output_of(events: &[Value], stream: &str) -> String {
    let pieces = events.iter().filter(|event| event["stream"] == stream);
    let bytes = pieces.flat_map(|event| STANDARD.decode(event["data"].as_str().unwrap()).unwrap());
    String::from_utf8(bytes.collect()).unwrap()
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// Its lines of JSON.
    #[track_caller]
    pub fn lines(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.text);
        self.text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Its body, which must have come with `status`.
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        if status == 204 { Value::Null } else { serde_json::from_str(&self.text).unwrap() }
    }

    /// Asserts that it is the error `code`, and that its text names `cause`.
    #[track_caller]
    pub fn refuses(&self, status: u16, code: &str, cause: &str) {
        let body = self.json(status);
        assert_eq!(body["code"], code, "{body}");
        assert!(body["error"].as_str().unwrap().contains(cause), "no {cause:?} in {body}");
    }
}
