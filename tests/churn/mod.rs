//! Creates and deletes by the thousand, some of which fail, must leave the host as it was.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{Daemon, Footprint, assert_fields, eventually, private_kib, scaled, signal};

const WORKERS: usize = 2;
const CYCLES_PER_FAULT: usize = 20;
/// The allocator keeps arenas, and the stacks of threads that have ended.
const SPARE_MAPPINGS: usize = 64;
/// The events that are kept take a part of this.
const SPARE_KIB: usize = 4096;

pub struct Churn<'a> {
    pub daemon: &'a Daemon,
    pub data_dir: &'a Path,
    pub tag: &'a str,
}

const FAULTS: [fn(&Churn); 5] = [
    |churn| churn.kill_during_a_call(),
    |churn| churn.delete_during_a_call(),
    |churn| churn.hang_up_on_a_create(),
    |churn| churn.abandon_an_upload(),
    |churn| churn.time_out(),
];

impl Churn<'_> {
    pub fn leaves_nothing(&self, cycles: usize) {
        // Whatever is made once is made before the baseline.
        self.cycle(0);
        drop(self.daemon.fork_many(self.tag, 3));
        FAULTS.iter().for_each(|fault| fault(self));
        self.clear();
        let mut baseline = BTreeMap::new();
        eventually("what stands by has been made", || {
            std::thread::sleep(Duration::from_millis(scaled(300)));
            std::mem::replace(&mut baseline, self.holdings()) == baseline
        });
        let footprint = Footprint::of(self.data_dir);
        let (next, memory) = (AtomicUsize::new(0), self.memory_kib());
        let work = || {
            let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            for number in numbers.take_while(|number| *number < cycles) {
                match number % CYCLES_PER_FAULT {
                    0 => FAULTS[number / CYCLES_PER_FAULT % FAULTS.len()](self),
                    _ => self.cycle(number),
                }
            }
        };
        std::thread::scope(|scope| (0..WORKERS).for_each(|_| drop(scope.spawn(work))));

        // Idle threads end after a while.
        let deadline = Instant::now() + Duration::from_secs(scaled(60));
        loop {
            self.clear();
            let (now, files) = (self.holdings(), Footprint::of(self.data_dir));
            let spare = |name: &str| if name == "mappings" { SPARE_MAPPINGS } else { 0 };
            let left = files.since(&footprint);
            if left.is_empty() && now.iter().all(|(name, n)| *n <= baseline[name] + spare(name)) {
                println!("{baseline:?} in {memory} KiB became {now:?} in {}", self.memory_kib());
                break;
            }
            assert!(Instant::now() < deadline, "{baseline:?} became {now:?}, beside {left:?}");
            std::thread::sleep(Duration::from_millis(200));
        }
        assert!(self.memory_kib() <= memory + SPARE_KIB, "{memory} KiB: {}", self.memory_kib());
    }

    fn cycle(&self, number: usize) {
        let ports = if number.is_multiple_of(3) { json!([7000]) } else { json!([]) };
        let network = number.is_multiple_of(7).then(|| json!({"allow": []}));
        let request = json!({"snapshot_tag": self.tag, "ports": ports, "network": network});
        let sandbox = self.daemon.fork_with(request).remove(0);
        match number % 3 {
            0 => assert_eq!(sandbox.python(&format!("{number} + 1")), (number + 1).to_string()),
            1 => assert_eq!(sandbox.sh("echo $WARMFORK_SANDBOX_ID"), sandbox.id()),
            _ => drop(sandbox.post("processes", json!({"args": ["sleep", "600"]})).json(201)),
        }
    }

    fn kill_during_a_call(&self) {
        let sandbox = self.daemon.fork(self.tag);
        let cut = sandbox.during_a_long_command(|| signal(sandbox.pid(), Signal::KILL));
        cut.refuses(500, "sandbox_lost", sandbox.id());
    }

    fn delete_during_a_call(&self) {
        let sandbox = self.daemon.fork(self.tag);
        let cut = sandbox.during_a_long_command(|| drop(self.daemon.delete(&sandbox.path())));
        cut.refuses(404, "sandbox_not_found", sandbox.id());
    }

    fn hang_up_on_a_create(&self) {
        let request = json!({"snapshot_tag": self.tag, "n": 3, "labels": {"unheard": ""}});
        let headers = ["Content-Type: application/json"];
        let _unread = self.daemon.begin("POST", "/v1/sandboxes", &headers, request.to_string());
        std::thread::sleep(Duration::from_micros(fastrand::u64(..scaled(20_000))));
    }

    fn abandon_an_upload(&self) {
        let sandbox = self.daemon.fork(self.tag);
        let mut half = TcpStream::connect(&self.daemon.address).unwrap();
        let route = format!("{}/files?path=/half/file", sandbox.path());
        write!(half, "PUT {route} HTTP/1.1\r\nContent-Length: 99999\r\n\r\nsome").unwrap();
        eventually("it has begun", || sandbox.get("files/stat?path=/half").status == 200);
    }

    fn time_out(&self) {
        let sandbox = self.daemon.fork(self.tag);
        let late = sandbox.post("exec", json!({"args": ["sleep", "600"], "timeout_secs": 1}));
        assert_fields!(late.json(200), {"outcome": "timeout"});
    }

    /// A create may have ended before its client left.
    fn clear(&self) {
        self.daemon.delete("/v1/sandboxes?label=unheard").json(200);
    }

    /// Of the daemon and all its descendants.
    fn holdings(&self) -> BTreeMap<&'static str, usize> {
        let (mut family, mut all) = (vec![self.daemon.pid().to_string()], BTreeMap::new());
        while let Some(pid) = family.pop() {
            let entries = |name| fs::read_dir(format!("/proc/{pid}/{name}")).into_iter().flatten();
            let text = |path: String| fs::read_to_string(path).unwrap_or_default();
            let lines = |name| text(format!("/proc/{pid}/{name}")).lines().count();
            for thread in entries("task").flatten() {
                let children = text(format!("{}/children", thread.path().display()));
                family.extend(children.split_whitespace().map(String::from));
            }
            for (name, count) in [
                ("processes", 1),
                ("descriptors", entries("fd").count()),
                ("threads", entries("task").count()),
                ("mappings", lines("maps")),
                ("mounts", lines("mountinfo")),
            ] {
                *all.entry(name).or_default() += count;
            }
        }
        all
    }

    fn memory_kib(&self) -> usize {
        private_kib(self.daemon.pid())
    }
}

pub fn a_crowd_answers(daemon: &Daemon, tag: &str, count: usize) {
    let crowd = daemon.fork_with(json!({"snapshot_tag": tag, "n": count, "labels": {"crowd": ""}}));
    assert_eq!(daemon.get("/v1/sandboxes?label=crowd").json(200).as_array().unwrap().len(), count);
    for sandbox in &crowd {
        assert_eq!(sandbox.python("import os; os.uname().nodename"), format!("'{}'", sandbox.id()));
    }
}
