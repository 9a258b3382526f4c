//! The child's side of callbacks.

use std::collections::VecDeque;

use jiter::JsonValue;
use monty_types::{ExcType, MontyException, MontyObject};
use warmfork_monty_wire::{MAX_CALLS_AT_ONCE, MAX_REQUEST_BYTES, Reply, Report, decode, frame};

use crate::{child, json};

pub const NOT_JSON: &str = "a callback takes only JSON values";
const TOO_LARGE: &str = "bridge_error:RequestTooLarge (the limit is 1 MiB)";

/// A callback's result, or the text of its error.
type Answer = Result<MontyObject, String>;

#[derive(Default)]
pub struct Bridge {
    token: String,
    has_fired: bool,
    in_flight: usize,
    waiting: VecDeque<Vec<u8>>,
    /// Those that came while a sync callback was waited for.
    early_answers: VecDeque<(u32, Answer)>,
}

impl Bridge {
    pub fn new(token: &str) -> Self {
        Self { token: json::quote(token), ..Self::default() }
    }

    pub fn has_fired(&self) -> bool {
        self.has_fired
    }

    pub fn start(
        &mut self,
        call: u32,
        [helper, args, kwargs]: &[MontyObject; 3],
    ) -> Result<(), MontyException> {
        let mut request = format!(r#"{{"token":{}"#, self.token);
        for (name, value) in [("helper", helper), ("args", args), ("kwargs", kwargs)] {
            request.extend([",\"", name, "\":"]);
            json::write(value, &mut request).map_err(|part| {
                let message = format!("{NOT_JSON}, and this {} is not one", part.type_name());
                MontyException::new(ExcType::TypeError, Some(message))
            })?;
        }
        request.push('}');
        if request.len() > MAX_REQUEST_BYTES {
            return Err(MontyException::runtime_error(TOO_LARGE));
        }
        self.has_fired = true;
        self.waiting.push_back(frame(&Report::Call { call, json: &request }));
        self.dispatch();
        Ok(())
    }

    pub fn answer_to(&mut self, call: u32) -> Answer {
        loop {
            match self.receive() {
                (answered, result) if answered == call => return result,
                other => self.early_answers.push_back(other),
            }
        }
    }

    /// None if no call is open.
    pub fn next_answer(&mut self) -> Option<(u32, Answer)> {
        self.early_answers.pop_front().or_else(|| (self.in_flight > 0).then(|| self.receive()))
    }

    fn dispatch(&mut self) {
        if self.in_flight < MAX_CALLS_AT_ONCE
            && let Some(request) = self.waiting.pop_front()
        {
            child::send(&request);
            self.in_flight += 1;
        }
    }

    fn receive(&mut self) -> (u32, Answer) {
        let body = child::receive();
        self.in_flight -= 1;
        self.dispatch();
        let reply: Reply = decode(&body).expect("the host's frames are well formed");
        (reply.call, result_of(reply.json))
    }
}

fn result_of(reply: &str) -> Answer {
    let reply = JsonValue::parse(reply.as_bytes(), true).unwrap_or(JsonValue::Null);
    if let Some(JsonValue::Bool(true)) = json::field(&reply, "ok") {
        return Ok(json::field(&reply, "result").map_or(MontyObject::None, json::to_object));
    }
    let error = json::field(&reply, "error").and_then(json::text);
    Err(error.unwrap_or("bridge_error:MalformedReply").into())
}
