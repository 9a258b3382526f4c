//! What one callback costs, from the code's call to its return.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::api::Client;
use crate::measures::timed;
use crate::report::median;
use crate::target::Target;

const CALLS: u32 = 500;
const SAMPLES: usize = 5;

/// In milliseconds: one that the daemon serves itself, as it does a Rust caller's closure, and one
/// that this process answers over REST. Each is a run of many calls, less a run of one.
pub(super) fn costs(target: &Target, request: &Value) -> Result<[f64; 2]> {
    let mut client = Client::connect(target)?;
    let mut cost = |call: &str| {
        let mut time = |count: u32| {
            let mut request = request.clone();
            request["code"] = format!("for i in range({count}):\n    {call}\nprint(i + 1)").into();
            request["sync_callbacks"] = json!(["echo"]);
            let (result, ms) = timed(|| converse(&mut client, target, &request))?;
            ensure!(result["stdout"] == format!("{count}\n"), "the callbacks gave {result}");
            Ok(ms)
        };
        time(1)?;
        let samples = (0..SAMPLES).map(|_| Ok((time(CALLS + 1)? - time(1)?) / f64::from(CALLS)));
        samples.collect::<Result<Vec<_>>>().map(|samples| median(&samples))
    };
    Ok([cost("FINAL_VAR('i', i)")?, cost("assert echo(i) == i")?])
}

fn converse(answers: &mut Client, target: &Target, request: &Value) -> Result<Value> {
    let (mut stream, body) = (TcpStream::connect(target.address)?, request.to_string());
    // HTTP/1.0 has no chunks, so each line of the reply is an event or a header.
    let head = format!(
        "POST /v1/run HTTP/1.0\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    stream.write_all((head + &body).as_bytes())?;
    for line in BufReader::new(stream).lines() {
        let Ok(event) = serde_json::from_str::<Value>(&line?) else { continue };
        let Some(id) = event["id"].as_str() else { return Ok(event) };
        answers.call(
            "POST",
            &format!("/v1/calls/{id}"),
            Some(json!({"result": event["args"][0]})),
        )?;
    }
    None.context("the run gave no result")
}
