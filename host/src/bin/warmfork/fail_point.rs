//! For tests of recovery and of races: the process kills itself at the step that `WARMFORK_DIE_AT`
//! names, or stops at that of `WARMFORK_STOP_AT` until it gets SIGCONT.

use rustix::process::{Signal, getpid, kill_process};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

pub struct FailPoint(String, Signal);

pub fn from_env() -> Option<FailPoint> {
    let at = |name, signal| Some(FailPoint(std::env::var(name).ok()?, signal));
    at("WARMFORK_DIE_AT", Signal::KILL).or_else(|| at("WARMFORK_STOP_AT", Signal::STOP))
}

impl<S: Subscriber> Layer<S> for FailPoint {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if event.metadata().target() == "step" {
            event.record(&mut &*self);
        }
    }
}

impl Visit for &FailPoint {
    fn record_str(&mut self, _: &Field, step: &str) {
        if step == self.0 {
            let _ = kill_process(getpid(), self.1);
            // Another thread may be the one to take a stop, and this one must not run on meanwhile.
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}
