//! One copy of the image, good for one snippet.

use std::fs::File;
use std::sync::Arc;
use std::time::Instant;

use warmfork_snippet::{Ending, Failure, Ran, Snippet, Stream};
use wasmtime::{Store, UpdateDeadline};

use crate::imports::{Sandbox, SandboxPre};
use crate::output::Capture;
use crate::state::{State, thread_cpu_clock};
use crate::stop::{self, Stop, Witnessed, broken};

/// The most that the guest can make the host copy in one call.
const MAX_CALL_BYTES: usize = 2 << 20;

pub struct Instance {
    store: Store<State>,
    sandbox: Sandbox,
}

impl Instance {
    pub async fn new(image: &SandboxPre<State>, library: Arc<File>) -> Result<Self, Failure> {
        let mut store = Store::new(image.engine(), State::new(library));
        store.limiter(|state| &mut state.memory);
        store.set_hostcall_fuel(MAX_CALL_BYTES);
        store.epoch_deadline_async_yield_and_update(1);
        store.set_epoch_deadline(1);
        let sandbox = image.instantiate_async(&mut store).await;
        Ok(Self { sandbox: sandbox.map_err(broken("cannot instantiate CPython"))?, store })
    }

    /// Each poll may take until the next epoch, and all must be on one thread.
    pub async fn run(&mut self, snippet: &Snippet) -> Result<Ran, Failure> {
        self.impose_limits(snippet);
        // One byte over the limit shows that a stream was cut.
        let room = snippet.output_bytes.saturating_add(1).min(i32::MAX as usize) as u32;
        let Snippet { source, context, wants_value, .. } = snippet;
        let call = self.sandbox.call_run(&mut self.store, source, context, *wants_value, room);
        let outcome = tokio::time::timeout(snippet.timeout, call).await;

        let state = self.store.data();
        let witnessed = Witnessed {
            callback_fired: state.calls.any_fired,
            memory_refused: state.memory.refused,
        };
        let ending = match outcome {
            Ok(Ok(())) => Ending::Exited(0),
            Ok(Err(error)) => stop::interpret(error, witnessed)?,
            Err(_) => Ending::TimedOut,
        };
        let captured = state.output.each_ref().map(Capture::take);
        let truncated = [Stream::Stdout, Stream::Stderr, Stream::Value]
            .into_iter()
            .filter(|stream| captured[*stream as usize].truncated)
            .collect();
        let output = captured.map(|stream| stream.bytes);
        Ok(Ran { ending, output, truncated, cpu_time: state.cpu_time() })
    }

    /// Cancels the calls that the snippet left behind.
    pub fn hang_up(&mut self) {
        self.store.data_mut().calls = Default::default();
    }

    fn impose_limits(&mut self, snippet: &Snippet) {
        let state = self.store.data_mut();
        state.calls.bridge = Some(snippet.bridge.clone());
        state.memory.max_bytes = snippet.memory_bytes.try_into().unwrap_or(usize::MAX);
        state.cpu_origin = thread_cpu_clock();
        for capture in &state.output {
            capture.set_limit(snippet.output_bytes);
        }
        // A busy guest is stopped on time even if the runtime is too busy to fire its timers.
        let started = Instant::now();
        let timeout = snippet.timeout;
        self.store.epoch_deadline_callback(move |_| {
            if started.elapsed() >= timeout {
                return Err(Stop::Ended(Ending::TimedOut).into());
            }
            Ok(UpdateDeadline::Yield(1))
        });
        self.store.set_epoch_deadline(1);
    }
}
