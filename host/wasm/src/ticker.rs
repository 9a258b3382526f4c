//! Advances the engine's epoch, at which running guests pause to be checked on.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use wasmtime::Engine;

const PERIOD: Duration = Duration::from_millis(10);

/// Its thread sleeps while there is no [`Ticking`], and ends with it.
pub struct Ticker {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    guests: AtomicUsize,
    closed: AtomicBool,
}

#[derive(Clone)]
pub struct TickerHandle {
    shared: Arc<Shared>,
    thread: Thread,
}

pub struct Ticking<'a>(&'a Shared);

impl Ticker {
    pub fn start(engine: Engine) -> io::Result<(Self, TickerHandle)> {
        let shared = Arc::new(Shared::default());
        let thread = thread::Builder::new().name("wasm-ticker".into()).spawn({
            let shared = shared.clone();
            move || tick(&engine, &shared)
        })?;
        let handle = TickerHandle { shared: shared.clone(), thread: thread.thread().clone() };
        Ok((Self { shared, thread: Some(thread) }, handle))
    }
}

fn tick(engine: &Engine, shared: &Shared) {
    loop {
        // Even once closed: an abandoned guest needs a tick to notice.
        if shared.guests.load(SeqCst) > 0 {
            thread::sleep(PERIOD);
            engine.increment_epoch();
        } else if shared.closed.load(SeqCst) {
            return;
        } else {
            thread::park();
        }
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}

impl TickerHandle {
    pub fn keep_ticking(&self) -> Ticking<'_> {
        self.shared.guests.fetch_add(1, SeqCst);
        self.thread.unpark();
        Ticking(&self.shared)
    }
}

impl Drop for Ticking<'_> {
    fn drop(&mut self) {
        self.0.guests.fetch_sub(1, SeqCst);
    }
}
