//! Cuts of the lab's power. Each starts the suite again, which then goes on from a note.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use warmfork_tests::{Footprint, assert_fields, eventually, scaled, size, tool};

use crate::recovery::kills::{Kill, Trials, attempt};
use crate::recovery::operations::{Operation, clear, marks};
use crate::recovery::{Site, listed};
use crate::world::{World, needs_the_lab};

pub const NAME: &str = "power::a_cut_leaves_snapshots_and_paused_sandboxes_whole";
/// On the other filesystem, so that syncing it saves nothing of warmfork's.
const NOTE: &str = "/scratch-xfs/power-cut.json";
/// In place of a step: the power goes once the request has been answered.
const NEVER: &str = "never";

/// The cuts to make on this engine.
pub fn plan(world: &World) -> Vec<Value> {
    needs_the_lab();
    let mut cuts = Vec::new();
    world.at_site(|site| {
        let cut = |(operation, step)| json!({"engine": world.engine, "data_dir": site.data_dir, "tag": site.tag, "operation": format!("{operation:?}"), "step": step});
        cuts.extend(moments(site).into_iter().map(cut));
    });
    cuts
}

/// Where the daemon is, each time that the power goes.
fn moments(site: &Site) -> Vec<(Operation, String)> {
    if size(true, false) {
        return vec![(Operation::Branch, "store.renamed".into())];
    }
    let mut trials = Trials::new(site);
    let mut moments = vec![(Operation::Pause, "pause.recorded".into())];
    for operation in Operation::BASIC {
        let steps = trials.run(operation, Kill::Never).steps;
        moments.extend(steps.into_iter().chain([NEVER.into()]).map(|step| (operation, step)));
    }
    moments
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
        println!("{operation:?}, cut at {step}");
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
        assert_eq!(outcome.was_killed, step != NEVER);
        json!({"paused": paused, "source": source, "was_answered": outcome.was_answered, "blobs": blobs})
    });
    cut["facts"] = facts;
}

pub fn after(cut: &Value) {
    at_site(cut, |site, (operation, _)| {
        let (facts, daemon) = (&cut["facts"], site.start());
        let id = |name: &str| facts[name].as_str().unwrap();
        let is_pause = operation == Operation::Pause;
        for whole in [id("paused")].into_iter().chain(is_pause.then(|| id("source"))) {
            let whole = daemon.sandbox(whole);
            assert_fields!(whole.info, {"status": "paused"});
            whole.post("resume", json!({})).json(200);
            assert_eq!(marks(&whole), ["first"]);
        }
        if !is_pause {
            let ping = daemon.post(&format!("/v1/sandboxes/{}/ping", id("source")), json!({}));
            if operation == Operation::Delete
                && (facts["was_answered"] == true || ping.status == 404)
            {
                ping.refuses(404, "sandbox_not_found", id("source"));
            } else {
                ping.refuses(500, "sandbox_lost", "the host restarted");
            }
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
        drop(daemon);
        let left = || Footprint::of(site.data_dir);
        eventually("nothing is left", || left().count() as u64 == facts["blobs"].as_u64().unwrap());
    });
}

fn at_site<T>(cut: &Value, work: impl FnOnce(&Site, (Operation, &str)) -> T) -> T {
    let data_dir = PathBuf::from(cut["data_dir"].as_str().unwrap());
    let site = Site { data_dir: &data_dir, tag: cut["tag"].as_str().unwrap(), is_microvm: true };
    let operation = Operation::all(&site).iter().find(|it| cut["operation"] == format!("{it:?}"));
    work(&site, (*operation.unwrap(), cut["step"].as_str().unwrap()))
}
