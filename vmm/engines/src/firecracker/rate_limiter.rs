//! A disk's limits, as Firecracker's token buckets.

use std::num::NonZeroU64;

use serde_json::{Value, json};
use tokio::net::UnixStream;
use warmfork_control::builtin::DiskRates;
use warmfork_layers::BLOCK_BYTES;

use super::api;
use crate::Error;

/// No disk is faster, and Firecracker's sums stay far from overflowing.
const MAX_RATE: u64 = 1 << 40;

pub(super) async fn set(socket: &mut UnixStream, rates: DiskRates) -> Result<(), Error> {
    // Whole blocks: a request that overdraws its bucket by under a millisecond's worth makes
    // Firecracker wait on a timer that it has not armed.
    let bandwidth = bucket(rates.bytes_per_second, BLOCK_BYTES);
    let limiter = json!({"bandwidth": bandwidth, "ops": bucket(rates.operations_per_second, 1)});
    let body = json!({"drive_id": "disk", "rate_limiter": limiter});
    api::call(socket, "limit the disk", "PATCH", "/drives/disk", &body).await
}

/// It holds a second's worth, in whole `unit`s. An empty one lifts a limit, which none would keep.
fn bucket(rate: Option<NonZeroU64>, unit: u64) -> Value {
    let (size, milliseconds) = rate.map_or((0, 0), |rate| {
        let rate = rate.get().min(MAX_RATE);
        let size = rate.next_multiple_of(unit);
        (size, (size * 1000).div_ceil(rate))
    });
    json!({"size": size, "refill_time": milliseconds})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_refills_no_faster_than_its_rate() {
        let bytes = |rate| bucket(NonZeroU64::new(rate), BLOCK_BYTES);
        assert_eq!(bytes(1 << 20), json!({"size": 1 << 20, "refill_time": 1000}));
        assert_eq!(bytes(1_000_000), json!({"size": 1_003_520, "refill_time": 1004}));
        assert_eq!(bytes(1), json!({"size": 4096, "refill_time": 4_096_000}));
        assert_eq!(bytes(u64::MAX), json!({"size": MAX_RATE, "refill_time": 1000}));
        assert_eq!(bucket(None, 1), json!({"size": 0, "refill_time": 0}));
    }
}
