//! Each child has its own entropy, seeds and names before anything runs in it.

use serde_json::json;
use warmfork_tests::{Sandbox, size};

use crate::world::{World, assert_all_differ};

pub fn siblings_draw_different_numbers(world: &World) {
    let children = world.daemon().fork_many(&world.python(), size(4, 16));
    let draw = "import os, random, uuid\n\
        random.random(), np.random.random(), np.random.default_rng().random(), os.urandom(8).hex(), uuid.uuid4().hex";
    let draws: Vec<String> = children.iter().map(|child| child.python(draw)).collect();
    for generator in 0..5 {
        assert_all_differ(draws.iter().map(|draw| draw.split(", ").nth(generator).unwrap()));
    }
}

pub fn seeds_can_be_kept_and_hooks_run(world: &World) {
    let parent = world.sandbox();
    parent.python(
        "import random, warmfork\nrandom.seed(1); np.random.seed(1)\n\
         cloned, hooked = random.Random(2), random.Random(3)\nwarmfork.after_fork(hooked.seed)",
    );
    let tag = parent.branch();
    let globals = "random.random(), np.random.random()";
    let seeded = parent.python(globals);
    assert_eq!(seeded, "(0.13436424411240122, 0.417022004702574)");

    let kept = world.daemon().fork_with(json!({"snapshot_tag": tag, "keep_seeds": true}));
    let renewed = world.daemon().fork(&tag);
    assert_eq!(kept[0].python(globals), seeded);
    assert_ne!(renewed.python(globals), seeded);
    assert_eq!(kept[0].python("cloned.random()"), renewed.python("cloned.random()"));
    // numpy makes normal deviates in pairs, and keeps the second.
    renewed.python("np.random.normal()");
    let children = world.daemon().fork_many(&renewed.branch(), 2);
    assert_all_differ(children.iter().map(|child| child.python("np.random.normal()")));
    assert_all_differ(
        [&parent, &kept[0], &renewed].map(|sandbox| sandbox.python("hooked.random()")),
    );
}

pub fn no_user_code_runs_before_the_kernel_is_reseeded(world: &World) {
    check_kernel_reseeding(world, &world.python(), false);
}

pub fn the_same_holds_with_vmgenid(world: &World) {
    check_kernel_reseeding(world, &world.small(), true);
}

/// A process draws in a tight loop until its hostname changes. If it ran before its renewal,
/// siblings would count different numbers of rounds; if it ran before the reseed, they would draw
/// the same bytes.
fn check_kernel_reseeding(world: &World, tag: &str, has_vmgenid: bool) {
    let parent = world.daemon().fork(tag);
    let log = parent.sh("dmesg");
    assert_eq!(log.contains("reseeded due to virtual machine fork"), has_vmgenid, "{log}");
    parent.python(
        "import os\nname, rounds = os.uname().nodename, 0\nos.mkfifo('/tmp/draws'); looping, say = os.pipe()\n\
         if os.fork() == 0:\n\
         \x20   while os.uname().nodename == name:\n\
         \x20       rounds += 1; os.urandom(8); rounds == 9 and os.write(say, b'!')\n\
         \x20   first = os.urandom(8).hex(), open('/proc/sys/kernel/random/uuid').read().strip()\n\
         \x20   open('/tmp/draws', 'w').write(f'{rounds} {first[0]} {first[1]}'); os._exit(0)\n\
         os.read(looping, 1)",
    );
    let tag = parent.branch();
    drop(parent);
    let children = world.daemon().fork_many(&tag, size(4, 32));
    let reports: Vec<String> =
        children.iter().map(|child| child.python("open('/tmp/draws').read()")).collect();
    let field = |index| reports.iter().map(move |report| report.split(' ').nth(index).unwrap());
    assert!(field(0).all(|rounds| Some(rounds) == field(0).next()), "{reports:?}");
    assert_ne!(field(0).next(), Some("'0"), "the loop never ran");
    assert_all_differ(field(1));
    assert_all_differ(field(2));
}

pub fn names_are_unique_and_match_the_api(world: &World) {
    let children = world.daemon().fork_many(&world.python(), size(3, 8));
    for child in &children {
        let (id, machine_id) = (child.id(), child.info["machine_id"].as_str().unwrap());
        assert_eq!(child.info["hostname"], id);
        let seen =
            child.sh("hostname; cat /etc/hostname /etc/machine-id; echo $WARMFORK_SANDBOX_ID");
        assert_eq!(seen, format!("{id}\n{id}\n{machine_id}\n{id}"));
        let seen = child.python(
            "import os\nos.environ['WARMFORK_SANDBOX_ID'], open('/etc/hosts').read().split()[:2]",
        );
        assert_eq!(seen, format!("('{id}', ['127.0.1.1', '{id}'])"));
    }
    assert_all_differ(children.iter().map(Sandbox::id));
    assert_all_differ(children.iter().map(|child| child.info["machine_id"].as_str()));
}

pub fn a_failed_renewal_fails_the_fork_and_leaves_nothing(world: &World) {
    let parent = world.sandbox();
    // Ids count up, so this lets the first child of a request pass and fails a later one.
    let (serial, suffix) = parent.id().rsplit('-').next().unwrap().split_at(4);
    let next_id = format!("{:04x}{suffix}", u16::from_str_radix(serial, 16).unwrap() + 1);
    parent.python(&format!(
        "import os, warmfork\n@warmfork.after_fork\ndef check():\n\
         \x20   assert os.uname().nodename.endswith('{next_id}'), 'no entropy today'"
    ));
    let tag = parent.branch();
    drop(parent);
    let before = world.footprint();
    let reply = world.daemon().post("/v1/sandboxes", json!({"snapshot_tag": tag, "n": 3}));
    reply.refuses(409, "renewal_failed", "no entropy today");
    assert_eq!(world.daemon().get("/v1/sandboxes").json(200), json!([]));
    // A memory server is the snapshot's, and goes with it.
    world.delete_snapshots(&[&tag]);
    world.await_nothing_since(&before);
}
