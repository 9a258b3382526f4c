//! Tries again after what may pass.

use std::thread;
use std::time::{Duration, SystemTime};

use crate::Error;

const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// How one try failed.
pub(crate) enum Failure {
    Final(Error),
    /// `wait` is what the server asked for.
    Passing {
        error: Error,
        wait: Option<Duration>,
    },
    /// A transfer broke after it got further than before, so the try does not count.
    Advanced(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

pub(crate) fn retry<T>(
    attempts: u32,
    first_backoff: Duration,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T, Error> {
    let mut failures = 0;
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Advanced(error)) if attempts <= 1 => return Err(error),
            Err(Failure::Advanced(_)) => failures = 0,
            Err(Failure::Passing { error, .. }) if failures + 1 >= attempts => return Err(error),
            Err(Failure::Passing { wait, .. }) => {
                let backoff = first_backoff.saturating_mul(1 << failures.min(16));
                thread::sleep(wait.unwrap_or(backoff).min(LONGEST_WAIT));
                failures += 1;
            }
        }
    }
}

/// Reads a `Retry-After` header: seconds, or a date.
pub(crate) fn asked_wait(header: &str) -> Option<Duration> {
    let seconds = header.trim().parse().ok().map(Duration::from_secs);
    seconds
        .or_else(|| httpdate::parse_http_date(header).ok()?.duration_since(SystemTime::now()).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        assert_eq!(asked_wait(" 7"), Some(Duration::from_secs(7)));
        let tomorrow = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(86_400));
        assert!(asked_wait(&tomorrow).unwrap() > LONGEST_WAIT);
        assert_eq!(asked_wait("Wed, 21 Oct 2015 07:28:00 GMT"), None);
    }
}
