//! A REST reply as a tool's result.

use anyhow::{Result, bail};
use axum::http::Response;
use axum::http::header::{CONTENT_TYPE, WARNING};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::{Value, json};

/// `offset` is where output was asked for.
pub fn of(reply: Response<Vec<u8>>, offset: u64) -> Result<CallToolResult> {
    let (head, body) = reply.into_parts();
    let mut value = match head.headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes()) {
        None => json!({"done": head.status.is_success()}),
        Some(b"application/octet-stream") => match String::from_utf8(body) {
            Ok(text) => json!({"content": text}),
            Err(bytes) => json!({"content_base64": STANDARD.encode(bytes.into_bytes())}),
        },
        Some(b"application/x-ndjson") => gather_output(&body, offset)?,
        Some(_) => serde_json::from_slice(&body)?,
    };
    if value.is_array() {
        value = json!({"items": value});
    }
    let mut extras = Vec::new();
    // Shown as pictures, and not again as text.
    for image in value.get_mut("images").and_then(Value::as_array_mut).into_iter().flatten() {
        let data = image.as_object_mut().and_then(|image| image.remove("data")).unwrap_or_default();
        extras.extend(
            data.as_str()
                .zip(image["mime"].as_str())
                .map(|(data, mime)| ContentBlock::image(data, mime)),
        );
    }
    let warnings = head.headers.get_all(WARNING).into_iter().filter_map(|it| it.to_str().ok());
    extras.extend(warnings.map(ContentBlock::text));
    let mut result = match head.status.is_success() {
        true => CallToolResult::structured(value),
        false => CallToolResult::structured_error(value),
    };
    result.content.extend(extras);
    Ok(result)
}

fn gather_output(lines: &[u8], mut next_offset: u64) -> Result<Value> {
    let (mut stdout, mut stderr, mut ends_in_stderr) = (Vec::new(), Vec::new(), false);
    for event in serde_json::Deserializer::from_slice(lines).into_iter::<Value>() {
        let mut event = event?;
        match event.as_object_mut().and_then(|it| it.remove("event")).unwrap_or_default().as_str() {
            Some("output") => {
                let bytes = STANDARD.decode(event["data"].as_str().unwrap_or_default())?;
                next_offset =
                    event["offset"].as_u64().unwrap_or(0).saturating_add(bytes.len() as u64);
                ends_in_stderr = event["stream"] == "stderr";
                if ends_in_stderr { &mut stderr } else { &mut stdout }.extend(bytes);
            }
            Some("process") => {
                if event["status"] == "running" {
                    let last = if ends_in_stderr { &mut stderr } else { &mut stdout };
                    next_offset = next_offset.saturating_sub(cut_half_character(last));
                }
                let [stdout, stderr] =
                    [&stdout, &stderr].map(|bytes| String::from_utf8_lossy(bytes));
                return Ok(
                    json!({"stdout": stdout, "stderr": stderr, "next_offset": next_offset, "process": event}),
                );
            }
            _ => bail!("{event}"),
        }
    }
    bail!("the output was cut off")
}

/// Leaves a character whose end is yet to come for the next read. Returns how many bytes that is.
fn cut_half_character(bytes: &mut Vec<u8>) -> u64 {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    let count = if is_unfinished { tail.len() } else { 0 };
    bytes.truncate(bytes.len() - count);
    count as u64
}
