//! A REST reply as a tool's result.

use anyhow::{Result, bail};
use axum::http::Response;
use axum::http::header::{CONTENT_TYPE, WARNING};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::{Value, json};

/// Of each text, since all of it goes into a model's context.
const MAX_TEXT_BYTES: usize = 32 << 10;
const SVG: &str = "image/svg+xml";

/// `offset` is where output was asked for. `is_bounded` means that the caller chose its own limit.
pub fn of(reply: Response<Vec<u8>>, offset: u64, is_bounded: bool) -> Result<CallToolResult> {
    let (head, body) = reply.into_parts();
    let mut value = match head.headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes()) {
        None => json!({"done": head.status.is_success()}),
        Some(b"application/octet-stream") => match String::from_utf8(body) {
            Ok(text) => json!({"content": text}),
            Err(bytes) => json!({"content_base64": STANDARD.encode(bytes.into_bytes())}),
        },
        Some(b"application/x-ndjson") => gather_output(&body, offset)?,
        Some(_) if is_bounded => serde_json::from_slice(&body)?,
        Some(_) => shorten_texts(serde_json::from_slice(&body)?),
    };
    if value.is_array() {
        value = json!({"items": value});
    }
    let mut extras = Vec::new();
    // Shown as pictures, and not again as text.
    for image in value.get_mut("images").and_then(Value::as_array_mut).into_iter().flatten() {
        let data = image.as_object_mut().and_then(|image| image.remove("data")).unwrap_or_default();
        extras.extend(match (image["mime"].as_str(), data.as_str()) {
            // Models take none as a picture.
            (Some(SVG), Some(data)) => {
                let mut text = String::from_utf8_lossy(&STANDARD.decode(data)?).into_owned();
                shorten(&mut text);
                Some(ContentBlock::text(text))
            }
            (mime, data) => data.zip(mime).map(|(data, mime)| ContentBlock::image(data, mime)),
        });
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

fn shorten_texts(mut reply: Value) -> Value {
    let fields = reply.as_object_mut().into_iter().flatten();
    let shown = ["stdout", "stderr", "result", "result_json", "html"];
    for (_, field) in fields.filter(|(name, _)| shown.contains(&name.as_str())) {
        let texts = match field {
            Value::Array(items) => items,
            one => std::slice::from_mut(one),
        };
        for text in texts {
            if let Value::String(text) = text {
                shorten(text);
            }
        }
    }
    reply
}

/// Keeps both ends: the last lines of a log often matter most.
fn shorten(text: &mut String) {
    if text.len() > MAX_TEXT_BYTES {
        let start = text.floor_char_boundary(MAX_TEXT_BYTES / 2);
        let end = text.ceil_char_boundary(text.len() - MAX_TEXT_BYTES / 2);
        let gap = format!("\n[{} bytes left out: `max_output_bytes` gives more]\n", end - start);
        text.replace_range(start..end, &gap);
    }
}

fn gather_output(lines: &[u8], mut next_offset: u64) -> Result<Value> {
    let (mut stdout, mut stderr, mut ends_in_stderr) = (Vec::new(), Vec::new(), false);
    let mut has_more = false;
    for event in serde_json::Deserializer::from_slice(lines).into_iter::<Value>() {
        let mut event = event?;
        match event.as_object_mut().and_then(|it| it.remove("event")).unwrap_or_default().as_str() {
            Some("output") if stdout.len() + stderr.len() == MAX_TEXT_BYTES => has_more = true,
            Some("output") => {
                let mut bytes = STANDARD.decode(event["data"].as_str().unwrap_or_default())?;
                let room = MAX_TEXT_BYTES - stdout.len() - stderr.len();
                has_more = bytes.len() > room;
                bytes.truncate(room);
                next_offset =
                    event["offset"].as_u64().unwrap_or(0).saturating_add(bytes.len() as u64);
                ends_in_stderr = event["stream"] == "stderr";
                if ends_in_stderr { &mut stderr } else { &mut stdout }.extend(bytes);
            }
            Some("process") => {
                if has_more || event["status"] == "running" {
                    let last = if ends_in_stderr { &mut stderr } else { &mut stdout };
                    next_offset = next_offset.saturating_sub(cut_half_character(last));
                }
                let [stdout, stderr] =
                    [&stdout, &stderr].map(|bytes| String::from_utf8_lossy(bytes));
                return Ok(
                    json!({"stdout": stdout, "stderr": stderr, "next_offset": next_offset, "has_more": has_more, "process": event}),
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
