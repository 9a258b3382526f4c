//! The monitor that stands by for a snapshot's next fork.

use std::fs;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{
    Sandbox, eventually, idle_monitors, is_alive, memory_limit, private_kib, signal,
};

use crate::world::{World, needs_the_lab, skip_unless};

const CLOCK: &str = "__import__('time').monotonic()";

/// One of KVM's counters for a monitor's VM, which is 0 if it has none.
fn counter(pid: u32, name: &str) -> u64 {
    let vms = fs::read_dir("/sys/kernel/debug/kvm").unwrap().map(Result::unwrap);
    let own = vms.filter(|vm| vm.file_name().to_string_lossy().starts_with(&format!("{pid}-")));
    own.map(|vm| fs::read_to_string(vm.path().join(name)).unwrap().trim().parse::<u64>().unwrap())
        .sum()
}

/// The pids of those that were made after these forks.
fn await_standbys<const N: usize>(world: &World, after: &[&Sandbox]) -> [u32; N] {
    let find = || {
        let mut idle = idle_monitors(world.data_dir());
        idle.retain(|name, _| {
            after.iter().any(|it| name.starts_with(&format!("ready-{}", it.id())))
        });
        Vec::from_iter(idle.into_values())
    };
    eventually("they stand by", || find().len() == N);
    find().try_into().unwrap()
}

pub fn a_monitor_stands_by_and_its_guest_runs_only_on_request(world: &World) {
    needs_the_lab();
    world.python();
    let (before, daemon) = (world.footprint(), world.daemon());
    // A branch that is forked again gets compacted, which retires the monitors that stand by for it.
    let (layered, tag) = (world.sandbox().branch(), world.tag("standing"));
    daemon.post(&format!("/v1/snapshots/{layered}/compact"), json!({"to": tag})).json(200);
    let cold = daemon.fork(&tag);
    let saved_at: f64 = cold.python(CLOCK).parse().unwrap();
    let cold_faults = counter(cold.pid(), "pf_taken");
    let watched = daemon.fork(&tag);
    watched.python(CLOCK);

    let [doomed] = await_standbys(world, &[&watched]);
    signal(doomed, Signal::KILL);
    let in_its_place = daemon.fork(&tag);
    let [standby] = await_standbys(world, &[&in_its_place]);
    // Time in which its guest's clock must not run.
    std::thread::sleep(Duration::from_secs(4));
    assert_eq!(counter(standby, "exits"), 0);
    let faults_ahead = counter(standby, "pf_taken");

    let asked = Instant::now();
    let child = daemon.fork_with(json!({"snapshot_tag": tag, "memory_limit_mib": 200})).remove(0);
    let now: f64 = child.python(CLOCK).parse().unwrap();
    assert!(now - saved_at < asked.elapsed().as_secs_f64(), "{saved_at} became {now}");
    assert_eq!((child.pid(), memory_limit(standby)), (standby, 200 << 20));
    // Firecracker is spared only the second fault of a page that is read and then written.
    let tenths = if world.engine == "builtin" { 5 } else { 9 };
    let faults = counter(standby, "pf_taken") - faults_ahead;
    assert!(10 * faults < tenths * cold_faults, "{faults} of {cold_faults}");

    // It wrote to pages that were mapped for it, and so took no fault that could have logged them.
    child.python("kept = list(range(1000))");
    let branch = child.branch();
    assert_eq!(daemon.fork(&branch).python("sum(kept)"), "499500");

    let pair = daemon.fork_many(&tag, 2);
    // The one ordered after `child` is among them if it was still being made.
    let last: [_; 2] = await_standbys(world, &[&child, &pair[0], &pair[1]]);
    drop((cold, watched, in_its_place, child, pair));
    world.delete_snapshots(&[&branch, &tag, &layered]);
    eventually("they end with their snapshot", || last.map(is_alive) == [false; 2]);
    world.await_nothing_since(&before);
}

pub fn what_was_written_but_not_changed_is_shared_again(world: &World) {
    skip_unless(world.engine == "builtin", "Firecracker keeps every page that its guest wrote");
    let source = world.sandbox();
    source.python("same, other = np.arange(1 << 18), np.arange(1 << 15)");
    let tag = source.branch();
    let child = world.daemon().fork(&tag);
    let renewed = private_kib(child.pid());
    child.python("same[::512] += 0; other[::512] += 1");
    eventually("those 2 MiB are not its own", || private_kib(child.pid()) < renewed + 1536);
    child.python("same[::512] += 1");
    let (branch, sums) = (child.branch(), "int(same[::512].sum()), int(other[::512].sum())");
    let both = [child, world.daemon().fork(&branch)].map(|sandbox| sandbox.python(sums));
    assert_eq!(both, ["(66978304, 1032256)"; 2]);
    world.delete_snapshots(&[&branch, &tag]);
}

pub fn a_guest_that_writes_while_it_is_trimmed_loses_nothing(world: &World) {
    skip_unless(world.engine == "builtin", "Firecracker keeps every page that its guest wrote");
    let source = world.sandbox();
    source.python("import threading; counts = np.zeros(1 << 17, int)[::512]; counts += 7");
    let tag = source.branch();
    let child = world.daemon().fork(&tag);
    // Each page is as the snapshot has it for half of the time.
    child.python(
        "def flicker():\n  while not done: np.add(counts, 1, counts); np.subtract(counts, 1, counts)\n\
         done, writer = False, threading.Thread(target=flicker); writer.start()",
    );
    let finish = "__import__('time').sleep(3); done = True; writer.join(); set(counts.tolist())";
    assert_eq!(child.python(finish), "{7}");
    world.delete_snapshots(&[&tag]);
}
