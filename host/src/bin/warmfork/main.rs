//! The `warmfork` command.

mod cli;
mod door;
mod fail_point;
mod front;
#[cfg(test)]
mod interface;
mod mcp;
mod progress;
mod rest;
mod text;

use std::process::ExitCode;

use clap::Parser;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::cli::LogFormat;

/// forkd's variables, each with the one of ours that it stands for.
const FORKD_VARIABLES: [(&str, &str); 10] = [
    ("FORKD_AUDIT_LOG", "WARMFORK_AUDIT_LOG"),
    ("FORKD_BIND", "WARMFORK_BIND"),
    ("FORKD_BRANCH_CONCURRENCY", "WARMFORK_BRANCH_CONCURRENCY"),
    ("FORKD_SNAPSHOT_ROOT", "WARMFORK_DATA_DIR"),
    ("FORKD_TLS_CERT", "WARMFORK_TLS_CERT"),
    ("FORKD_TLS_KEY", "WARMFORK_TLS_KEY"),
    ("FORKD_TOKEN", "WARMFORK_TOKEN"),
    ("FORKD_TOKEN_FILE", "WARMFORK_TOKEN_FILE"),
    ("FORKD_URL", "WARMFORK_URL"),
    ("FORKD_SNAPSHOT_TAG", "WARMFORK_TAG"),
];

fn main() -> ExitCode {
    for (forkd, ours) in FORKD_VARIABLES {
        if let (Some(value), None) = (std::env::var_os(forkd), std::env::var_os(ours)) {
            // SAFETY: no other thread exists yet.
            unsafe { std::env::set_var(ours, value) };
        }
    }
    let arguments = cli::Arguments::parse();
    start_logging(arguments.log_format());
    #[expect(deprecated, reason = "the other provider is a C build of several minutes")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let failure = arguments.failure_status();
    let status = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let status = runtime.block_on(arguments.run());
        // After a Ctrl-C, work that blocks is not waited for.
        runtime.shutdown_background();
        status
    });
    ExitCode::from(status.unwrap_or_else(|error: anyhow::Error| {
        text::note(cli::advice::explain(&error));
        failure
    }))
}

fn start_logging(format: LogFormat) {
    let wanted = std::env::var("RUST_LOG").ok().and_then(|filter| filter.parse().ok());
    let filter: Targets = wanted.unwrap_or_else(|| Targets::new().with_default(LevelFilter::INFO));
    let fail_point = fail_point::from_env();
    let filter = fail_point.iter().fold(filter, |it, _| it.with_target("step", LevelFilter::TRACE));
    let lines = tracing_subscriber::fmt::layer().with_writer(|| progress::Log).with_target(false);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(fail_point).with(filter).init();
}

/// Locks plain data, which a panic elsewhere cannot leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
