//! For tests of recovery: the process kills itself at the step that `WARMFORK_DIE_AT` names.

use rustix::process::{Signal, getpid, kill_process};
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

pub struct FailPoint(String);

pub fn from_env() -> Option<FailPoint> {
    std::env::var("WARMFORK_DIE_AT").ok().map(FailPoint)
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
            let _ = kill_process(getpid(), Signal::KILL);
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}
