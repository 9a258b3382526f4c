//! Snapshots between workers and the object store.

use std::os::unix::fs::FileExt;

use rustix::process::Signal;
use serde_json::json;
use warmfork_tests::{assert_fields, eventually, signal};

use crate::network::isolated;
use crate::world::*;

const MIB: u64 = 1 << 20;

#[test]
fn files_come_from_a_peer_and_else_from_the_store_and_are_checked() {
    isolated(|| {
        let world = World::new();
        let (mut a, mut b) = (world.worker("a", &[]), world.worker("b", &[]));
        build_base(&a, "base");
        sync(&b, "base");
        let (files, sent) =
            (world.store.files("main"), a.status()["bytes_to_store"].as_u64().unwrap());
        build_layer(&a, ("base", "top"), 10);
        sync(&b, "top");
        let layer = a.status()["bytes_to_store"].as_u64().unwrap() - sent;
        assert!((10 * MIB..10 * MIB + sent / 2).contains(&layer), "{layer} after {sent}");

        check_layer(&b.pinned().fork("top"), "top");
        assert_eq!(b.downloaded(), [sent + layer, 0]);
        a.stop(Signal::INT);
        b.stop(Signal::INT);

        let c = world.worker("c", &[]);
        check_layer(&c.fork("top"), "top");
        assert_eq!(c.downloaded(), [0, sent + layer]);

        // A copy that is damaged is fetched again.
        let info = c.get("/v1/snapshots/top/info").json(200);
        let path =
            info["files"].as_array().unwrap().iter().max_by_key(|it| it["stored_bytes"].as_u64());
        let path = path.unwrap()["path"].as_str().unwrap();
        let spoil = || {
            warmfork_tests::tool("chmod", &["u+w", path]);
            std::fs::File::options()
                .write(true)
                .open(path)
                .unwrap()
                .write_all_at(b"decay", 5000)
                .unwrap();
        };
        spoil();
        check_layer(&c.fork("top"), "top");
        assert!(c.downloaded()[1] > sent + layer + 10 * MIB);

        let folder = world.store.files("main").into_iter().find(|it| !files.contains(it)).unwrap();
        world.store.overwrite(&format!("{folder}/1"), "something else");
        spoil();
        c.post("/v1/sandboxes", json!({"snapshot_tag": "top"})).refuses(
            409,
            "snapshot_damaged",
            &format!("{folder}/1"),
        );
        assert_eq!(c.fork("base").sh("echo whole"), "whole");
    })
}

#[test]
fn the_cache_is_bounded_and_keeps_what_is_in_use() {
    isolated(|| {
        let world = World::new();
        let a = world.worker("a", &[SHORT_LEASE]);
        build_base(&a, "base");
        let base = a.status()["stored_bytes"].as_u64().unwrap();
        let b = world.worker("b", &[SHORT_LEASE, &format!("--cache-mib={}", base / MIB + 10)]);
        let tags = ["used", "one", "two", "three"];
        tags.iter().for_each(|tag| drop(build_layer(&a, ("base", tag), 4)));
        let in_use = b.pinned().fork("used");
        tags[1..].iter().for_each(|tag| check_layer(&b.pinned().fork(tag), tag));
        eventually("the cache has shrunk", || {
            b.status()["stored_bytes"].as_u64().unwrap() <= base + 10 * MIB
        });
        let before = b.downloaded();
        ["used", "three"].iter().for_each(|tag| check_layer(&b.pinned().fork(tag), tag));
        assert_eq!(b.downloaded(), before);
        check_layer(&b.pinned().fork("one"), "one");
        assert!(b.downloaded()[0] > before[0] + 4 * MIB);
        check_layer(&in_use, "used");
    })
}

#[test]
fn an_upload_outlasts_a_stall_a_failure_and_a_crash_on_s3() {
    isolated(|| {
        let mut world = World::new();
        let (mut a, mut b) = (world.worker("a", &[SHORT_LEASE]), world.worker("b", &[SHORT_LEASE]));
        build_base(&a, "base");
        sync(&a, "base");
        let running = b.pinned().fork("base");

        signal(world.store.pid(), Signal::STOP);
        assert_fields!(build_layer(&a, ("base", "stalled"), 10), {"status": "ready", "durable": false});
        check_layer(&b.pinned().fork("stalled"), "stalled");
        assert_fields!(b.get("/v1/snapshots/stalled/info").json(200), {"durable": false});
        world.store.kill();
        b.post("/v1/snapshots/stalled/sync", json!({})).refuses(
            503,
            "unavailable",
            "the object store s3://",
        );
        assert_eq!(running.sh("echo on"), "on");
        world.store.start();
        eventually("it is durable", || {
            b.get("/v1/snapshots/stalled/info").json(200)["durable"] == true
        });

        a.stop(Signal::TERM);
        a.command.env("WARMFORK_DIE_AT", "upload.sent");
        a.start();
        let recipe = "base = 'base'\n[[step]]\nrun = 'head -c 9000000 /dev/urandom > /cut; md5sum /cut > /cut.md5'";
        a.post("/v1/builds", json!({"tag": "cut", "recipe": recipe})).json(202);
        a.wait();
        b.sees(1);
        assert_fields!(b.get("/v1/snapshots/cut/info").json(200), {"status": "failed", "durable": false});
        b.post("/v1/sandboxes", json!({"snapshot_tag": "cut"})).refuses(
            409,
            "snapshot_damaged",
            "before it was durable",
        );
        a.command.env_remove("WARMFORK_DIE_AT");
        a.start();
        sync(&b, "cut");
        assert_eq!(a.status()["bytes_to_store"], 0);

        drop(running);
        a.stop(Signal::INT);
        b.stop(Signal::INT);
        let c = world.worker("c", &[]);
        ["stalled", "cut"].iter().for_each(|tag| check_layer(&c.fork(tag), tag));
    })
}

#[test]
fn a_tag_keeps_its_durable_snapshot_until_the_next_is_durable() {
    isolated(|| {
        let world = World::new();
        let (mut a, b) = (world.worker("a", &[SHORT_LEASE]), world.worker("b", &[SHORT_LEASE]));
        build_base(&a, "base");
        build_layer(&a, ("base", "top"), 1);
        sync(&a, "top");
        let sum = a.pinned().fork("top").sh("cat /top.md5");
        a.stop(Signal::TERM);
        a.command.env("WARMFORK_DIE_AT", "upload.sent");
        a.start();
        let recipe = "base = 'base'\n[[step]]\nrun = 'echo newer > /top.md5'";
        a.post("/v1/builds", json!({"tag": "top", "recipe": recipe, "replace": true})).json(202);
        a.wait();
        b.sees(1);
        // Long enough for the collector.
        std::thread::sleep(std::time::Duration::from_secs(6));
        assert_eq!(b.fork("top").sh("cat /top.md5"), sum);
    })
}

#[test]
fn the_collector_spares_files_that_a_new_tag_takes_up() {
    isolated(|| {
        let world = World::new();
        // With so long a lease it never collects.
        let mut a = world.worker("a", &["--lease-secs=3600"]);
        build_base(&a, "first");
        sync(&a, "first");
        let (files, mut tag) = (world.store.files("main"), "first");
        // Before it dooms them, and before it strikes them.
        for step in ["chosen", "confirmed"] {
            a.delete(&format!("/v1/snapshots/{tag}")).json(204);
            let mut collector = world.unstarted("main", step, &[SHORT_LEASE]);
            collector.command.env("WARMFORK_STOP_AT", format!("collect.{step}"));
            collector.start();
            eventually("the collector has stopped", || collector.state() == 'T');
            tag = step;
            build_base(&a, tag);
            sync(&a, tag);
            eventually("its round is over", || {
                signal(collector.pid(), Signal::CONT);
                collector.log().contains("collect.struck")
            });
            collector.stop(Signal::KILL);
            assert!(files.iter().all(|file| world.store.files("main").contains(file)));
        }
        a.stop(Signal::INT);
        assert_eq!(world.worker("fresh", &[]).pinned().fork(tag).sh("echo whole"), "whole");
    })
}

/// What an early child and a volume ask of a store. Those need a microVM, and have a folder in the lab.
#[test]
fn spans_and_blocks_are_read_on_s3() {
    use warmfork_objects::{Bucket, Headers, Table};
    isolated(|| {
        let world = World::new();
        for (name, value) in crate::services::Store::variables() {
            // SAFETY: this process runs one test, which has started no thread.
            unsafe { std::env::set_var(name, value) };
        }
        #[expect(deprecated, reason = "as in the binary")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let file = std::sync::Arc::new(tempfile::tempfile().unwrap());
        let noise: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(9 << 20).collect();
        std::io::Write::write_all(&mut &*file, &noise).unwrap();
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let bucket = Bucket::open(&world.store.url("main")).unwrap();
            let (table, headers) = (Table::of(&file).unwrap().into(), Headers::default());
            bucket.upload("files/one", (&file, &table), &drop).await.unwrap();
            for span in table.spans_of([0, 5, 6, 127, 128, 143].into_iter()) {
                let read = bucket.read_span("files/one", (&table, &headers), span).await;
                assert!(read.unwrap() == table.pack(&file, span).unwrap());
            }
            bucket.put("blocks/a/b", b"block".into()).await.unwrap();
            assert_eq!(bucket.get("blocks/a/b", 5).await.unwrap().unwrap(), b"block");
            bucket.delete_all(bucket.objects_in("blocks").await.unwrap()).await.unwrap();
            assert_eq!(bucket.get("blocks/a/b", 5).await.unwrap(), None);
        });
    })
}
