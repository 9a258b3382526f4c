//! What a worker says when it cannot join, and whom it lets in.

use std::process::Command;

use serde_json::json;
use warmfork_tests::{Api, Daemon, Finish, eventually};

use crate::network::{Process, ROUTER, isolated};
use crate::services::make_certificates;
use crate::world::*;

fn refuses(world: &World, (name, value): (&str, &str), words: &[&str]) {
    let failed = world.unstarted("main", "new", &[]).command.env(name, value).finish();
    failed.fails(1, words);
    assert!(!failed.stderr.contains("hidden"), "{failed:?}");
}

#[test]
fn a_wrong_url_certificate_or_name_is_named() {
    isolated(|| {
        let world = World::new();
        let a = world.worker("a", &[]);
        let (cluster, store) = ("WARMFORK_CLUSTER", "WARMFORK_OBJECT_STORE");
        refuses(&world, (cluster, "http://example:2379"), &["etcd://HOST:PORT"]);
        refuses(
            &world,
            (cluster, &format!("etcd://user:hidden@{ROUTER}:2379")),
            &["etcd://HOST:PORT"],
        );
        refuses(
            &world,
            (cluster, &format!("etcd://{ROUTER}:9")),
            &["cannot reach etcd", ":9", "refused"],
        );
        refuses(
            &world,
            (cluster, &format!("etcd://{ROUTER}:2379/other")),
            &["snapshots of another fleet"],
        );
        refuses(&world, (store, "ftp://bucket"), &["s3://BUCKET"]);
        refuses(&world, (store, "file:///no/such/folder"), &["/no/such/folder"]);
        refuses(&world, (store, &world.store.url("other")), &["is not this fleet's object store"]);
        refuses(&world, ("WARMFORK_WORKER_NAME", "a"), &["is already named a", &a.host.address]);
        refuses(&world, ("WARMFORK_CLUSTER_CERT", "etcd.pem"), &["etcd.pem", "warmfork-worker"]);
        refuses(
            &world,
            ("WARMFORK_CLUSTER_KEY", "etcd.key"),
            &["cannot use etcd.key with worker.pem"],
        );
        let mut plain = world.unstarted("main", "new", &[]);
        ["CA", "CERT", "KEY"]
            .iter()
            .for_each(|it| _ = plain.command.env_remove(format!("WARMFORK_CLUSTER_{it}")));
        plain.command.finish().fails(1, &["off loopback", "--cluster-ca"]);

        // The first endpoint is dead.
        let mut b = world.unstarted("main", "b", &[]);
        b.command.env(cluster, format!("etcd://{ROUTER}:9,{ROUTER}:2379/main"));
        b.start();
        a.sees(2);

        let strangers = world.folder().join("strangers");
        std::fs::create_dir(&strangers).unwrap();
        make_certificates(&strangers);
        let call = |identity: &str| {
            let words = format!(
                "-s --noproxy * --cacert ca.pem --resolve warmfork-worker:8890:{} https://warmfork-worker:8890/v1/sandboxes {identity}",
                a.host.address
            );
            let mut curl = Command::new("curl");
            curl.args(words.split_whitespace())
                .args(["-H", &format!("Authorization: Bearer {ADMIN}")]);
            curl.current_dir(world.folder()).finish().stdout
        };
        assert_eq!(
            [call(""), call("--cert strangers/worker.pem --key strangers/worker.key")],
            ["", ""]
        );
        assert!(call("--cert worker.pem --key worker.key").contains("this port is for workers"));
    })
}

#[test]
fn the_daemon_set_names_only_settings_that_exist() {
    let help = warmfork_tests::warmfork("/none".as_ref(), &["serve", "--help"]).finish().ok();
    let words = include_str!("../../packaging/daemonset.yaml").split([' ', ',', '\n']);
    let names: Vec<_> = words.filter(|word| word.starts_with("WARMFORK_")).collect();
    assert!(names.contains(&"WARMFORK_CLUSTER"));
    for name in names.into_iter().filter(|name| *name != "WARMFORK_CACHE_DIR") {
        assert!(help.contains(&format!("[env: {name}=")), "{name}");
    }
}

#[test]
fn a_wrong_bucket_or_credential_is_named_on_s3() {
    isolated(|| {
        let world = World::new();
        refuses(&world, ("WARMFORK_OBJECT_STORE", "s3://absent"), &["s3://absent", "NoSuchBucket"]);
        refuses(&world, ("AWS_SECRET_ACCESS_KEY", "hidden-and-wrong"), &["SignatureDoesNotMatch"]);
        refuses(&world, ("AWS_ACCESS_KEY_ID", "unknown"), &["InvalidAccessKeyId"]);
        refuses(&world, ("AWS_ENDPOINT_URL", &format!("http://{ROUTER}:9")), &[":9/", "refused"]);
        world.worker("a", &[]).sees(1);
    })
}

#[test]
fn on_loopback_a_fleet_needs_only_etcd_and_a_folder() {
    isolated(|| {
        let (world, folder) = (World::new(), warmfork_tests::scratch());
        let words = "--listen-client-urls http://127.0.0.1:4379 --advertise-client-urls http://127.0.0.1:4379 \
            --listen-peer-urls http://127.0.0.1:4380 --data-dir plain-etcd";
        let mut etcd = Command::new(warmfork_tests::variable("WARMFORK_TEST_ETCD"));
        etcd.env_clear().args(words.split_whitespace()).current_dir(world.folder());
        let _etcd = Process(etcd.stderr(std::process::Stdio::null()).spawn().unwrap());
        let etcd = Api { address: "127.0.0.1:4379".into(), headers: Vec::new() };
        eventually("etcd answers", || {
            etcd.try_send("POST", "/v3/kv/range", &json!({"key": "AA=="})).contains("revision")
        });

        let store = format!("--object-store=file://{}", folder.path().display());
        let serve = ["serve", "--bind=127.0.0.1:0", "--cluster=etcd://127.0.0.1:4379", &store];
        let [one, two] = ["one", "two"]
            .map(|name| Daemon::start(&mut world.command(&world.folder().join(name), &serve)));
        build_base(&one, "base");
        sync(&two, "base");
        assert_eq!(two.fork("base").sh("echo hello"), "hello");
        let workers = listed(&two, "/v1/workers");
        let peer = Api { address: field(&workers, "address").remove(0), headers: Vec::new() };
        peer.get("/v1/sandboxes").refuses(401, "unauthorized", "for workers");

        let alone = Daemon::start(&mut world.command(&world.folder().join("alone"), &serve[..2]));
        alone.get("/v1/workers").refuses(404, "no_fleet", "--cluster");
        let front =
            ["front", &format!("--bind={ROUTER}:0"), &format!("--region=open={}", one.url())];
        world.command(folder.path(), &front).finish().fails(1, &["asks for no token"]);
    })
}
