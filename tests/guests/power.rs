//! Cuts of the lab's power. Each starts the suite again, which then goes on from a note.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use warmfork_tests::{Footprint, Sandbox, assert_fields, eventually, scaled, size, tool};

use crate::recovery::kills::{Kill, attempt};
use crate::recovery::operations::{Operation, clear, marks};
use crate::recovery::{Site, listed};
use crate::world::{World, needs_the_lab};

pub const NAME: &str = "power::a_cut_leaves_snapshots_and_paused_sandboxes_whole";
/// On the other filesystem, so that syncing it saves nothing of warmfork's.
const NOTE: &str = "/scratch-xfs/power-cut.json";
/// Where the daemon is, each time that the power goes.
const MOMENTS: [(Operation, &str); 8] = [
    (Operation::Branch, "store.renamed"),
    (Operation::Branch, "store.sealed"),
    (Operation::Branch, "never"),
    (Operation::Build, "store.tagged"),
    (Operation::Pause, "pause.recorded"),
    (Operation::Create, "create.recorded"),
    (Operation::Delete, "delete.killed"),
    (Operation::Collect, "collect.removed"),
];

/// The cuts to make on this engine.
pub fn plan(world: &World) -> Vec<Value> {
    needs_the_lab();
    let mut cuts = Vec::new();
    world.at_site(|site| {
        let cut = |moment| json!({"engine": world.engine, "data_dir": site.data_dir, "tag": site.tag, "moment": moment});
        cuts.extend((0..size(1, MOMENTS.len())).map(cut));
    });
    cuts
}

/// What [`cut`] was given, if the suite has been started again since.
pub fn note() -> Option<Value> {
    let text = fs::read(NOTE).ok().filter(|_| crate::world::is_in_lab())?;
    Some(serde_json::from_slice(&text).unwrap())
}

pub fn cut(note: &Value) -> ! {
    let mut file = File::create(NOTE).unwrap();
    file.write_all(note.to_string().as_bytes()).and_then(|()| file.sync_all()).unwrap();
    fs::write("/lab/status.port", "cut\n").unwrap();
    loop {
        std::thread::park();
    }
}

/// Adds to `cut` what must hold after it.
pub fn before(cut: &mut Value) {
    let facts = at_site(cut, |site, (operation, step)| {
        tool("sync", &[]);
        // Nothing reaches the disk unless it is asked for.
        fs::write("/proc/sys/vm/dirty_writeback_centisecs", "0").unwrap();
        let daemon = site.start();
        let blobs = fs::read_dir(site.data_dir.join("blobs")).unwrap().count();
        let paused = Operation::Resume.prepare(site, &daemon);
        let source = operation.prepare(site, &daemon);
        // The roster is on the disk a second after a create.
        std::thread::sleep(Duration::from_secs(1 + scaled(1) / 2));
        daemon.stop(Signal::TERM);
        let outcome = attempt(site, operation, &source, Kill::AtStep(step));
        assert_eq!(outcome.was_killed, step != "never");
        json!({"paused": paused, "source": source, "was_answered": outcome.was_answered, "blobs": blobs})
    });
    cut["facts"] = facts;
}

pub fn after(cut: &Value) {
    at_site(cut, |site, (operation, _)| {
        let (facts, daemon) = (&cut["facts"], site.start());
        let sandbox = |name: &str| -> Sandbox { daemon.sandbox(facts[name].as_str().unwrap()) };
        let (paused, source) = (sandbox("paused"), sandbox("source"));
        for whole in [&paused].into_iter().chain((operation == Operation::Pause).then_some(&source))
        {
            assert_fields!(whole.info, {"status": "paused"});
            whole.post("resume", json!({})).json(200);
            assert_eq!(marks(whole), ["first"]);
        }
        if operation != Operation::Pause {
            source.post("ping", json!({})).refuses(500, "sandbox_lost", "the host restarted");
        }
        // One that was never answered may be there, and says that it cannot be forked.
        let made = listed(&daemon, "/v1/snapshots").into_iter().find(|it| it["tag"] == "made");
        match made.filter(|it| it["bootable"] == false && facts["was_answered"] == false) {
            Some(_) => daemon.post("/v1/sandboxes", json!({"snapshot_tag": "made"})).refuses(
                409,
                "snapshot_damaged",
                "before it was durable",
            ),
            None => operation.check_snapshot(&daemon, facts["was_answered"] == true),
        }
        clear(site, &daemon);
        drop((paused, source));
        drop(daemon);
        let left = || Footprint::of(site.data_dir);
        eventually("nothing is left", || left().count() as u64 == facts["blobs"].as_u64().unwrap());
    });
}

fn at_site<T>(cut: &Value, work: impl FnOnce(&Site, (Operation, &str)) -> T) -> T {
    let data_dir = PathBuf::from(cut["data_dir"].as_str().unwrap());
    let site = Site { data_dir: &data_dir, tag: cut["tag"].as_str().unwrap(), is_microvm: true };
    work(&site, MOMENTS[cut["moment"].as_u64().unwrap() as usize])
}
