//! Figures for Prometheus: how long each phase of a fork or a branch takes, and what sandboxes use.

use std::time::{Duration, Instant};

use prometheus::core::Collector;
use prometheus::{
    CounterVec, HistogramOpts, HistogramVec, IntGaugeVec, Opts, Registry, TextEncoder,
    exponential_buckets,
};

use crate::{Controller, Error, ErrorCode, Rung};

/// A controller's histograms.
pub(crate) struct Timings {
    forks: HistogramVec,
    branches: HistogramVec,
}

/// Times the phases of one piece of work. Only those that end are counted.
pub(crate) struct Stopwatch {
    histograms: HistogramVec,
    rung: Rung,
    phase_began: Instant,
}

impl Timings {
    pub fn new(tenant: &str) -> Self {
        let histograms = |name: &str, help: &str| {
            let options = HistogramOpts::new(name, help).const_label("tenant", tenant);
            // From a quarter of a millisecond to half a minute.
            exponential_buckets(0.00025, 2.0, 18)
                .and_then(|buckets| HistogramVec::new(options.buckets(buckets), &["rung", "phase"]))
                .expect("the names and the buckets are constants")
        };
        Self {
            forks: histograms("warmfork_fork_seconds", "The time of each phase of a fork."),
            branches: histograms("warmfork_branch_seconds", "The time of each phase of a branch."),
        }
    }

    pub fn fork(&self, rung: Rung, phase_began: Instant) -> Stopwatch {
        Stopwatch { histograms: self.forks.clone(), rung, phase_began }
    }

    pub fn branch(&self, phase_began: Instant) -> Stopwatch {
        Stopwatch { histograms: self.branches.clone(), rung: Rung::MicroVm, phase_began }
    }
}

impl Stopwatch {
    /// Ends `phase`, and begins the next.
    pub fn lap(&mut self, phase: &str) {
        let began = std::mem::replace(&mut self.phase_began, Instant::now());
        self.record(phase, self.phase_began - began);
    }

    pub fn record(&self, phase: &str, took: Duration) {
        self.histograms.with_label_values(&[self.rung.as_str(), phase]).observe(took.as_secs_f64());
    }
}

impl Controller {
    /// For the daemon's page: how often each phase has ended, and its time in all.
    #[doc(hidden)]
    pub fn timings(&self) -> Vec<serde_json::Value> {
        let Timings { forks, branches } = &self.0.timings;
        let mut rows = Vec::new();
        for (work, histograms) in [("fork", forks), ("branch", branches)] {
            for series in histograms.collect().iter().flat_map(|family| family.get_metric()) {
                let histogram = series.get_histogram();
                let (count, seconds) = (histogram.get_sample_count(), histogram.get_sample_sum());
                let mut row = serde_json::json!({"work": work, "count": count, "seconds": seconds});
                series.get_label().iter().for_each(|it| row[it.name()] = it.value().into());
                rows.push(row);
            }
        }
        rows.sort_by_key(|row| row["rung"].to_string());
        rows
    }
}

/// The figures of these controllers in Prometheus' text format, each under its tenant's name.
#[doc(hidden)]
pub async fn metrics(controllers: &[Controller]) -> Result<String, Error> {
    gather(controllers).await.map_err(|error| Error::new(ErrorCode::Internal, error.to_string()))
}

async fn gather(controllers: &[Controller]) -> prometheus::Result<String> {
    let (registry, labels) = (Registry::new(), ["tenant", "sandbox"]);
    let cpu = Opts::new("warmfork_sandbox_cpu_seconds_total", "A running sandbox's CPU time.");
    let memory = Opts::new("warmfork_sandbox_memory_bytes", "The memory that it does not share.");
    let (cpu, memory) = (CounterVec::new(cpu, &labels)?, IntGaugeVec::new(memory, &labels)?);
    registry.register(Box::new(cpu.clone()))?;
    registry.register(Box::new(memory.clone()))?;
    for controller in controllers {
        let Timings { forks, branches } = &controller.0.timings;
        registry.register(Box::new(forks.clone()))?;
        registry.register(Box::new(branches.clone()))?;
        let tenant = controller.0.config.tenant.as_deref().unwrap_or_default();
        for sandbox in controller.sandboxes() {
            let Ok(usage) = sandbox.usage().await else { continue };
            cpu.with_label_values(&[tenant, sandbox.id()]).inc_by(usage.cpu_time.as_secs_f64());
            memory.with_label_values(&[tenant, sandbox.id()]).set(usage.memory_bytes as i64);
        }
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
