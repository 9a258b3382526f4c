//! A remote caller's side of callbacks.

use std::io::{BufRead, BufReader, Lines, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::{Api, Reply, scaled};

/// A request whose reply is a line for each event. Dropping it hangs up.
pub struct Conversation {
    api: Api,
    lines: Lines<BufReader<TcpStream>>,
}

impl Api {
    pub fn converse(&self, path: &str, body: Value) -> Conversation {
        self.open("POST", path, body.to_string())
    }

    pub fn follow(&self, path: &str) -> Conversation {
        self.open("GET", path, String::new())
    }

    fn open(&self, method: &str, path: &str, body: String) -> Conversation {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(scaled(180)))).unwrap();
        // HTTP/1.0 has no chunks.
        let headers: String = self.headers.iter().map(|header| format!("{header}\r\n")).collect();
        let head = format!(
            "{method} {path} HTTP/1.0\r\n{headers}Content-Type: application/json\r\nContent-Length: {}\r\n\r\n",
            body.len()
        );
        stream.write_all((head + &body).as_bytes()).unwrap();
        Conversation { api: self.clone(), lines: BufReader::new(stream).lines() }
    }
}

impl Conversation {
    #[track_caller]
    pub fn event(&mut self) -> Value {
        let line = self.lines.by_ref().map(Result::unwrap).find(|line| line.starts_with('{'));
        serde_json::from_str(&line.expect("the reply has ended")).unwrap()
    }

    /// The next event, which must be a call.
    #[track_caller]
    pub fn call(&mut self) -> Value {
        let event = self.event();
        assert_eq!(event["event"], "call", "{event}");
        event
    }

    pub fn reply_to(&self, call: &Value, answer: Value) -> Reply {
        self.api.post(&format!("/v1/calls/{}", call["id"].as_str().unwrap()), answer)
    }

    #[track_caller]
    pub fn answer(&self, call: &Value, result: impl Into<Value>) {
        self.reply_to(call, json!({"result": result.into()})).json(204);
    }

    /// Answers each call with the body that `serve` gives. Returns the last event, and the calls.
    #[track_caller]
    pub fn serve(mut self, mut serve: impl FnMut(&Value) -> Value) -> (Value, Vec<Value>) {
        let mut calls = Vec::new();
        loop {
            let event = self.event();
            if event["event"] != "call" {
                return (event, calls);
            }
            self.reply_to(&event, serve(&event)).json(204);
            calls.push(event);
        }
    }

    /// The next event, which must be the result.
    #[track_caller]
    pub fn result(mut self) -> Value {
        let event = self.event();
        assert_eq!(event["event"], "result", "{event}");
        event
    }
}
