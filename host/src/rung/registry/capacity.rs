//! How many parents a host can afford.

use std::fs;
use std::path::Path;

const BYTES_FOR_EACH: u64 = 3 << 29;
const FEWEST: usize = 2;
const IF_UNKNOWN: usize = 4;

pub(super) fn of_host(configured: Option<usize>) -> usize {
    // This heeds the cgroup's quota.
    let cores = std::thread::available_parallelism().ok().map(usize::from);
    capacity(cores, memory_bytes(), configured)
}

fn capacity(cores: Option<usize>, memory_bytes: Option<u64>, configured: Option<usize>) -> usize {
    let by_memory = memory_bytes.map_or(usize::MAX, |bytes| (bytes / BYTES_FOR_EACH) as usize);
    let most = cores.map_or(IF_UNKNOWN, |cores| cores.min(by_memory).max(FEWEST));
    configured.filter(|size| *size > 0).map_or(most, |size| size.clamp(FEWEST, most))
}

/// The least of the host's memory and the limits of the cgroups that we are in.
fn memory_bytes() -> Option<u64> {
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let files =
        membership.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => Some((format!("/sys/fs/cgroup{group}"), "memory.max")),
            [_, "memory", group] => {
                Some((format!("/sys/fs/cgroup/memory{group}"), "memory.limit_in_bytes"))
            }
            _ => None,
        });
    let limits = files.filter_map(|(group, name)| {
        let read =
            |folder: &Path| fs::read_to_string(folder.join(name)).ok()?.trim().parse::<u64>().ok();
        Path::new(&group).ancestors().filter_map(read).min()
    });
    let system = rustix::system::sysinfo();
    limits.chain([system.totalram * u64::from(system.mem_unit)]).filter(|bytes| *bytes > 0).min()
}

#[cfg(test)]
mod tests {
    use super::capacity;

    #[test]
    fn cores_and_memory_bound_the_pool_and_a_setting_only_lowers_it() {
        assert_eq!(capacity(Some(16), Some(8 << 30), None), 5);
        assert_eq!(capacity(Some(1), Some(4 << 30), None), 2);
        assert_eq!(capacity(Some(16), None, Some(0)), 16);
        assert_eq!(capacity(None, None, None), 4);
        assert_eq!([1, 3, 99].map(|size| capacity(Some(16), Some(8 << 30), Some(size))), [2, 3, 5]);
    }
}
