//! How fast a running VM may work.

use std::io;
use std::num::{NonZeroU32, NonZeroU64};

use warmfork_control::builtin::DiskRates;

use crate::Error;

/// `None` is no limit. Zero is refused.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Throttle {
    /// Thousandths of one CPU, for the vCPUs and their monitor together.
    pub cpu_millicores: Option<u32>,
    /// Reads and writes together. A disk that has rested may use a second's worth at once.
    pub disk_bytes_per_second: Option<u64>,
    /// Requests as the guest's kernel makes them, after its cache and its merging.
    pub disk_operations_per_second: Option<u64>,
}

impl Throttle {
    pub(crate) fn checked(self) -> Result<(Option<NonZeroU32>, DiskRates), Error> {
        let rate = |rate: Option<u64>| rate.map(NonZeroU64::try_from).transpose().map_err(zero);
        let disk = DiskRates {
            bytes_per_second: rate(self.disk_bytes_per_second)?,
            operations_per_second: rate(self.disk_operations_per_second)?,
        };
        Ok((self.cpu_millicores.map(NonZeroU32::try_from).transpose().map_err(zero)?, disk))
    }
}

fn zero(_: std::num::TryFromIntError) -> Error {
    let cause = io::Error::new(io::ErrorKind::InvalidInput, "a limit must be more than zero");
    Error::Io { action: "limiting the VM", cause }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Firecracker would take it for no limit.
    #[test]
    fn zero_is_refused() {
        let none = Throttle::default();
        assert_eq!(none.checked().unwrap(), (None, DiskRates::default()));
        for throttle in [
            Throttle { cpu_millicores: Some(0), ..none },
            Throttle { disk_bytes_per_second: Some(0), ..none },
            Throttle { disk_operations_per_second: Some(0), ..none },
        ] {
            assert!(throttle.checked().unwrap_err().to_string().contains("more than zero"));
        }
    }
}
