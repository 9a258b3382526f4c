//! Chains, compaction, deletion and the space that comes back.

use serde_json::{Value, json};
use warmfork_tests::{Finish, assert_fields, eventually, watch_growth};

use crate::world::World;

pub fn links_guard_a_parent_and_nothing_breaks_a_child(world: &World) {
    let (daemon, root) = (world.daemon(), world.python());
    let before = world.footprint();
    let [a, b, c, d, free, flat] = ["a", "b", "c", "d", "free", "flat"].map(|name| world.tag(name));
    let sandbox = daemon.fork(&root);
    sandbox.branch_with(json!({"tag": a}));
    for (parent, tag) in [(&a, &b), (&b, &c), (&c, &d)] {
        sandbox.rollback(parent);
        sandbox.sh(&format!("echo {tag} >> /srv/chain; sync"));
        sandbox.branch_with(json!({"tag": tag, "mode": "diff", "parent_tag": parent}));
    }
    sandbox.branch_with(json!({"tag": free, "mode": "diff"}));
    assert_fields!(world.info(&c), {
        "chain_depth": 2, "ancestors": [a, b], "dependents": [d], "parent_tag": b,
        "parent_content_hash": world.info(&b)["digest"],
    });
    assert_fields!(world.info(&free), {"chain_depth": 0, "ancestors": [], "based_on": d});
    assert_fields!(world.info(&root), {"dependents": []});

    let compact = |from: &str, to: &str| {
        daemon.post(&format!("/v1/snapshots/{from}/compact"), json!({"to": to}))
    };
    assert_fields!(compact(&d, &flat).json(200), {"branched_from": format!("compact:{d}"), "durable": true});
    compact(&d, &flat).refuses(409, "snapshot_exists", &flat);
    assert_fields!(world.info(&flat), {"chain_depth": 0});
    assert_eq!(["memory", "disk"].map(|role| world.files(&flat, role).len()), [1, 1]);

    let delete = |tag: &str, query: &str| daemon.delete(&format!("/v1/snapshots/{tag}{query}"));
    delete(&a, "").refuses(409, "snapshot_has_dependents", &b);
    delete(&a, "?force=true").json(204);
    assert_fields!(world.info(&b), {"chain_depth": 0, "based_on": root, "dependents": [c]});
    delete(&b, "?cascade=true").json(204);
    assert_eq!([&b, &c, &d].map(|tag| world.listed(tag)), [None, None, None]);
    assert_fields!(world.info(&free), {"based_on": root});
    for survivor in [sandbox, daemon.fork(&free), daemon.fork(&flat)] {
        assert_eq!(
            survivor.sh("echo 3 > /proc/sys/vm/drop_caches; cat /srv/chain"),
            format!("{b}\n{c}\n{d}")
        );
    }
    world.delete_snapshots(&[&free, &flat]);
    world.await_nothing_since(&before);
}

pub fn commands_branch_and_show_the_tree(world: &World) {
    let (sandbox, url) = (world.sandbox(), world.daemon().url());
    let remote = |arguments: &[&str]| world.warmfork(arguments).env("WARMFORK_URL", &url).finish();
    let local = |arguments: &[&str]| world.warmfork(arguments).finish();
    let (id, [top, left, leaf, right]) =
        (sandbox.id(), ["top", "left", "leaf", "right"].map(|name| world.tag(name)));
    for tag in [&top, &left, &leaf] {
        assert_eq!(remote(&["branch", id, "--tag", tag]).ok(), format!("{tag}\n"));
    }
    assert_eq!(remote(&["rollback", id, &top]).ok(), format!("{id}\n"));
    let linked =
        remote(&["branch", id, "--tag", &right, "--parent-tag", &top, "--durable", "--json"]).ok();
    assert_fields!(serde_json::from_str::<Value>(&linked).unwrap(), {"parent_tag": top, "durable": true});

    let tree = local(&["tree", &top]).ok();
    let expected = [
        "TAG ".into(),
        format!("{top} "),
        format!("├ {left} "),
        format!("│ └ {leaf} "),
        format!("└ {right} "),
    ];
    assert_eq!(tree.lines().count(), expected.len(), "{tree}");
    assert!(tree.lines().zip(&expected).all(|(line, start)| line.starts_with(start)), "{tree}");
    assert!(tree.trim_end().ends_with("ready, linked") && tree.contains("iB  "), "{tree}");
    assert!(remote(&["tree"]).ok().contains(&format!("└ {leaf} ")));
    assert_fields!(serde_json::from_str::<Value>(&local(&["info", &right]).ok()).unwrap(), {"ancestors": [top]});

    remote(&["pause", id]).ok();
    assert!(remote(&["ls"]).ok().contains("paused"));
    remote(&["resume", id]).ok();
    local(&["rmi", &top]).fails(1, &[&right, "cascade"]);
    remote(&["rmi", &top, "--cascade"]).ok();
    local(&["rmi", &left, "--force"]).ok();
    assert_eq!(local(&["run", "--tag", &leaf, "-c", "6 * 7"]).ok(), "42\n");
    local(&["rmi", &leaf, &right]).fails(1, &[&format!("{right} not found")]);
}

pub fn space_returns_and_the_leaf_still_forks(world: &World) {
    let (source, count) = (world.sandbox(), world.count(10, 200));
    let grown = watch_growth(world.data_dir());
    source.python("import os; kept = np.arange(1 << 15); log = os.open('/srv/log', os.O_WRONLY | os.O_CREAT | os.O_SYNC)");
    let step = |n| {
        source.python(&format!("kept += 1; os.write(log, b'{n}\\n')"));
        source.branch()
    };
    let mut tags: Vec<_> = (1..=count).map(step).collect();
    let leaf = tags.pop().unwrap();
    world.info(&leaf);
    drop(source);
    // What the leaf shows is about what its first branch changed, and a little for each since.
    let most = (grown() / 2).min(24 << 20);
    tags.iter().for_each(|tag| world.delete_snapshots(&[tag]));
    eventually("the space returns", || grown() <= most);

    let child = world.daemon().fork(&leaf);
    assert_eq!(child.python("int(kept[0])"), count.to_string());
    child.sh(&format!("echo 3 > /proc/sys/vm/drop_caches; seq {count} | cmp /srv/log"));
    drop(child);
    world.delete_snapshots(&[&leaf]);
    eventually("all of it returns", || grown() == 0);
}
