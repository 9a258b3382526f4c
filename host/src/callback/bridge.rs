//! One run's callbacks, as its sandbox reaches them. Every rung's requests are checked here.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use subtle::ConstantTimeEq;
use tokio::task::JoinSet;
use warmfork_protocol::MAX_CALLBACK_BYTES;

use super::shape::TOO_DEEP;
use super::{Call, CallbackError, Callbacks, FINAL_VAR, check_shape};
use crate::guest::random_bytes;
use crate::{Execution, lock};

const MAX_REPLY_BYTES: usize = 8 << 20;
const MAX_ARGUMENTS: usize = 64;
const MAX_REPORTED_BYTES: usize = 2 << 20;
/// Among the reported values, the name of the last.
const ANSWER: &str = "__FINAL__";

pub(crate) struct Bridge {
    callbacks: Callbacks,
    token: String,
    time_limit: Duration,
    /// Each value, with its size.
    reported: Mutex<BTreeMap<String, (Value, usize)>>,
    has_timed_out: AtomicBool,
}

#[derive(Deserialize)]
struct Request {
    token: String,
    helper: String,
    args: Vec<Value>,
    kwargs: Map<String, Value>,
}

impl Bridge {
    pub fn new(callbacks: Callbacks, time_limit: Duration) -> Arc<Self> {
        let (token, (reported, has_timed_out)) =
            (hex::encode(random_bytes::<32>()), Default::default());
        Arc::new(Self { callbacks, token, time_limit, reported, has_timed_out })
    }

    /// What the sandbox is given. `vars` is a JSON object.
    pub fn context(&self, vars: &str) -> String {
        let named = |wanted| {
            let functions = self.callbacks.functions.iter();
            let chosen = functions
                .filter(move |(name, (is_async, _))| *is_async == wanted && *name != FINAL_VAR);
            chosen.map(|(name, _)| name.as_str())
        };
        let awaited = Value::from_iter(named(true));
        let (called, token) = (Value::from_iter(named(false).chain([FINAL_VAR])), &self.token);
        format!(r#"{{"vars":{vars},"async":{awaited},"sync":{called},"token":"{token}"}}"#)
    }

    pub async fn serve(self: Arc<Self>, request: Vec<u8>) -> Vec<u8> {
        let reply = self.answer(request).await.and_then(|result| {
            check_shape([&result])
                .map_err(|limit| CallbackError::over("ResponseTooComplex", limit))?;
            let reply = format!(r#"{{"ok":true,"result":{result}}}"#);
            let too_large = || CallbackError::over("ResponseTooLarge", "8 MiB");
            Some(reply).filter(|reply| reply.len() <= MAX_REPLY_BYTES).ok_or_else(too_large)
        });
        reply
            .unwrap_or_else(|error| json!({"ok": false, "error": error.to_string()}).to_string())
            .into()
    }

    /// Adds what the code reported.
    pub fn complete(&self, mut execution: Execution) -> Execution {
        let reported = std::mem::take(&mut *lock(&self.reported));
        execution.reported = reported.into_iter().map(|(name, (value, _))| (name, value)).collect();
        execution.callback_timed_out = self.has_timed_out.load(Ordering::Relaxed);
        execution
    }

    async fn answer(&self, request: Vec<u8>) -> Result<Value, CallbackError> {
        let call = self.admit(&request)?;
        if call.name == FINAL_VAR {
            self.report(&call, request.len())?;
            if !self.callbacks.functions.contains_key(FINAL_VAR) {
                return Ok(Value::Null);
            }
        }
        // A task of its own, which a panic ends alone, and which ends with this future.
        let (mut task, callbacks) = (JoinSet::new(), self.callbacks.clone());
        // Already now, since the run may end before the task begins.
        callbacks.note_firing();
        task.spawn(async move { callbacks.call(call).await });
        match tokio::time::timeout(self.time_limit, task.join_next()).await {
            Ok(Some(Ok(answer))) => answer,
            Ok(_) => Err(CallbackError::new("Panic")),
            Err(_) => {
                self.has_timed_out.store(true, Ordering::Relaxed);
                Err(CallbackError::over(
                    "TimeoutError",
                    &format!("{} s", self.time_limit.as_secs()),
                ))
            }
        }
    }

    fn admit(&self, request: &[u8]) -> Result<Call, CallbackError> {
        if request.len() > MAX_CALLBACK_BYTES {
            return Err(CallbackError::over("RequestTooLarge", "1 MiB"));
        }
        let too_complex = |limit| CallbackError::over("RequestTooComplex", limit);
        let Request { token, helper, args, kwargs } =
            serde_json::from_slice(request).map_err(|error| match error.to_string() {
                text if text.starts_with("recursion limit") => too_complex(TOO_DEEP),
                _ => CallbackError::new("MalformedRequest"),
            })?;
        check_shape(args.iter().chain(kwargs.values())).map_err(too_complex)?;
        if warmfork_snippet::has_wide_integer(request) {
            return Err(CallbackError::over("IntegerTooLarge", "64 bits"));
        }
        if !bool::from(token.as_bytes().ct_eq(self.token.as_bytes())) {
            return Err(CallbackError::new("Unauthorized"));
        }
        if helper != FINAL_VAR && !self.callbacks.functions.contains_key(&helper) {
            return Err(CallbackError::new("NotAllowed"));
        }
        if args.len().max(kwargs.len()) > MAX_ARGUMENTS {
            return Err(CallbackError::over("TooManyArguments", "64 of each kind"));
        }
        Ok(Call { name: helper, args, kwargs })
    }

    fn report(&self, call: &Call, bytes: usize) -> Result<(), CallbackError> {
        let name = call.argument(0, "name").and_then(Value::as_str).filter(|name| *name != ANSWER);
        let (name, value) =
            name.zip(call.argument(1, "value")).ok_or(CallbackError::new("TypeError"))?;
        let mut reported = lock(&self.reported);
        let others = || {
            reported
                .iter()
                .filter(|(other, _)| *other != name && *other != ANSWER)
                .map(|(_, it)| it)
        };
        if bytes + others().map(|(_, bytes)| bytes).sum::<usize>() > MAX_REPORTED_BYTES {
            return Err(CallbackError::over("ResultTooLarge", "2 MiB"));
        }
        check_shape(others().map(|(value, _)| value).chain([value]))
            .map_err(|limit| CallbackError::over("ResultTooComplex", limit))?;
        self.callbacks.note_firing();
        reported.insert(name.into(), (value.clone(), bytes));
        reported.insert(ANSWER.into(), (name.into(), 0));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn ask(bridge: &Arc<Bridge>, request: impl ToString) -> Value {
        let reply = bridge.clone().serve(request.to_string().into()).await;
        let reply: Value = serde_json::from_slice(&reply).unwrap();
        reply.get("error").unwrap_or(&reply["result"]).clone()
    }

    #[tokio::test]
    async fn requests_are_checked_in_order_and_a_refused_one_fires_nothing() {
        let callbacks = Callbacks::default()
            .with("echo", async |call| Ok(call.args.into()))
            .with("never", |_| std::future::pending());
        let bridge = Bridge::new(callbacks.clone(), Duration::ZERO);
        let request = |token: &str, helper: &str, count: usize| json!({"token": token, "helper": helper, "args": vec![0; count], "kwargs": {}});
        for (request, error) in [
            ("x".repeat(MAX_CALLBACK_BYTES + 1), "RequestTooLarge (the limit is 1 MiB)"),
            (String::new(), "MalformedRequest"),
            (r#"{"helper": "echo"}"#.into(), "MalformedRequest"),
            (
                format!(r#"{{"args": {}"#, "[".repeat(100_000)),
                "RequestTooComplex (the limit is a depth of 16)",
            ),
            (request("guess", "other", 65).to_string(), "Unauthorized"),
            (request(&bridge.token, "other", 65).to_string(), "NotAllowed"),
            (
                request(&bridge.token, "echo", 65).to_string(),
                "TooManyArguments (the limit is 64 of each kind)",
            ),
        ] {
            assert_eq!(ask(&bridge, request).await, format!("bridge_error:{error}"));
        }
        assert!(!callbacks.has_fired());
        let late = ask(&bridge, request(&bridge.token, "never", 64)).await;
        assert_eq!(late, "bridge_error:TimeoutError (the limit is 0 s)");
        assert!(callbacks.has_fired());
    }
}
