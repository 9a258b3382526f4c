//! Freeing the cache.

use std::thread;

use crate::bench::Bench;
use crate::pull::{Served, wait_until};
use crate::registry::Fault;

#[test]
fn pruning_spares_an_image_in_use_and_the_defaults() {
    let served = Served::start();
    let bench = &served.bench;
    bench.sh("mkdir cache; cd cache; mkdir -p images kernels folders \
              builds/converted-killed.ext4.partial; touch builds/converted-killed.ext4.lock \
              images/a kernels/a folders/a");
    let image = bench.assert_v1(&served.name(":v1"));
    assert!(bench.cache.prune().unwrap() > 500_000);
    assert!(image.path.exists() && bench.shelf("blobs").is_empty());
    assert!(bench.shelf("builds").iter().all(|name| name.ends_with(".lock")));

    drop(image);
    // Another test's child holds a copy of the lock between its fork and its exec.
    wait_until(|| bench.cache.prune().is_ok() && bench.shelf("converted").is_empty());
    bench.sh("ls cache/images/a cache/kernels/a cache/folders/a");
    bench.assert_v1(&served.name(":v1"));
}

#[test]
fn a_build_outlasts_pruning_in_its_middle() {
    let served = Served::start();
    served.proxy.fail(&served.bench.first_layer(), 1, Fault::StallAfter(100_000));
    thread::scope(|scope| {
        let build = scope.spawn(|| served.bench.assert_v1(&served.name(":v1")));
        served.wait_for_partial_layer();
        assert!(served.bench.cache.prune().unwrap() > 0);
        served.proxy.heal();
        while !build.is_finished() {
            served.bench.cache.prune().unwrap();
        }
    });
}

#[test]
fn pruning_creates_no_cache() {
    let bench = Bench::empty();
    assert_eq!(bench.cache.prune().unwrap(), 0);
    assert!(!bench.cache.dir().exists());
}
