//! An HTTP client that sends exactly what a test says, wrong requests included.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

use crate::scaled;

#[derive(Debug, Clone)]
pub struct Api {
    /// `host:port`.
    pub address: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub content_type: String,
    pub text: String,
}

impl Api {
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[], "")
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.send("DELETE", path, &[], "")
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send("POST", path, &["Content-Type: application/json"], &body.to_string())
    }

    pub fn send(&self, method: &str, path: &str, headers: &[&str], body: &str) -> Reply {
        let mut bytes = Vec::new();
        let read = self.begin(method, path, headers, body).read_to_end(&mut bytes);
        let mut fields = [httparse::EMPTY_HEADER; 16];
        let mut response = httparse::Response::new(&mut fields);
        let Ok(httparse::Status::Complete(start)) = response.parse(&bytes) else {
            panic!("no reply to {method} {path}: {read:?}");
        };
        let content_type = response.headers.iter().find(|header| header.name == "content-type");
        Reply {
            status: response.code.unwrap(),
            content_type: content_type
                .map(|header| String::from_utf8_lossy(header.value).into())
                .unwrap_or_default(),
            text: String::from_utf8(bytes[start..].to_vec()).unwrap(),
        }
    }

    /// Sends a request, and leaves its reply unread.
    pub fn begin(&self, method: &str, path: &str, headers: &[&str], body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(scaled(180)))).unwrap();
        let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
        let (host, length) = (&self.address, body.len());
        let request = format!(
            "{method} {path} HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\n\
             Content-Length: {length}\r\n{headers}\r\n{body}"
        );
        // A server may answer, and close, before it has read a body that is too large.
        let _ = stream.write_all(request.as_bytes());
        stream
    }
}

impl Reply {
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
