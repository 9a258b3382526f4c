//! Images in a registry.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde_json::{Value, json};
use warmfork_registry::media_type::{OCI_INDEX, OCI_MANIFEST};
use warmfork_registry::{Client, Descriptor, Repository};
use warmfork_rootfs::{Cache, ErrorKind, ImageOptions, Source};

use crate::bench::{Bench, damage};
use crate::registry::{Fault, Proxy, Registry};

/// A registry that holds `app:v1`.
pub struct Served {
    pub bench: Bench,
    pub proxy: Proxy,
    registry: Registry,
}

impl Served {
    pub fn start() -> Self {
        let (bench, registry) = (Bench::with_layout(), Registry::start());
        let served = Self { bench, proxy: Proxy::to(registry.address()), registry };
        served.push("oci:layout:v1", ":v1");
        served
    }

    fn push(&self, arguments: &str, tag: &str) {
        self.bench
            .skopeo_copy(&format!("{arguments} docker://{}/app{tag}", self.registry.address()));
    }

    pub fn name(&self, version: &str) -> String {
        format!("{}/app{version}", self.proxy.address())
    }

    fn repository(&self, version: &str) -> Repository {
        let name = format!("{}/app{version}", self.registry.address());
        Client::new(self.bench.settings.clone()).repository(&name.parse().unwrap())
    }

    fn descriptor(&self, version: &str) -> Descriptor {
        self.repository(version).manifest().unwrap().0
    }

    fn requests_for(&self, pattern: &str) -> usize {
        self.proxy.heads().iter().filter(|head| head.contains(pattern)).count()
    }

    fn put_index(&self, tag: &str, entries: &[(&str, &str)]) {
        let entry = |(version, platform): &(&str, &str)| {
            let mut parts = platform.split('/');
            let mut entry = json!(self.descriptor(version));
            entry["platform"] =
                json!({"os": parts.next(), "architecture": parts.next(), "variant": parts.next()});
            entry
        };
        let manifests: Vec<Value> = entries.iter().map(entry).collect();
        let index = json!({"schemaVersion": 2, "manifests": manifests}).to_string();
        self.repository(tag).put_manifest(OCI_INDEX, index.as_bytes()).unwrap();
    }

    /// Returns once a part of the first layer has arrived, which [`Fault::StallAfter`] keeps so.
    pub fn wait_for_partial_layer(&self) {
        let name = format!("blobs/{}.partial", &self.bench.first_layer()[7..]);
        let partial = self.bench.cache.dir().join(name);
        wait_until(|| fs::metadata(&partial).is_ok_and(|stat| stat.len() > 0));
    }
}

pub fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(50);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_rebuild_asks_once_for_a_tag_and_never_for_a_digest() {
    let served = Served::start();
    let first = served.bench.assert_v1(&served.name(":v1"));
    assert!(served.bench.said().contains("Downloading layer 3 of 3"));
    let requests = served.requests_for("");

    let pinned = served.name(&format!("@{}", served.descriptor(":v1").digest));
    assert_eq!(served.bench.assert_v1(&pinned).path, first.path);
    assert_eq!(served.requests_for(""), requests);
    assert_eq!(served.bench.assert_v1(&served.name(":v1")).path, first.path);
    assert_eq!((served.requests_for(""), served.requests_for("HEAD ")), (requests + 1, 1));
    assert_eq!(served.bench.said(), "");
}

#[test]
fn a_moved_tag_is_followed_and_shares_its_layers() {
    let served = Served::start();
    served.push("oci:layout:base", ":latest");
    let base = served.bench.image(&served.name("")).unwrap();
    served.push("oci:layout:v1", ":latest");
    assert_ne!(served.bench.assert_v1(&served.name("")).path, base.path);
    assert_eq!(served.requests_for(&served.bench.first_layer()), 1);
}

#[test]
fn dockers_media_types_and_zstd_layers_are_read() {
    let served = Served::start();
    for (flags, name, layer_type) in [
        ("--format v2s2", "-docker", "docker.image.rootfs"),
        ("--dest-compress-format zstd", "-zstd", "+zstd"),
    ] {
        // By way of a folder, or skopeo would reuse the gzip layers that the registry has.
        served.bench.skopeo_copy(&format!("--dest-compress {flags} oci:layout:v1 dir:d{name}"));
        served.push(&format!("--preserve-digests dir:d{name}"), name);
        let manifest = String::from_utf8(served.repository(name).manifest().unwrap().1).unwrap();
        assert!(manifest.contains(layer_type), "{manifest}");
        served.bench.assert_v1(&served.name(name));
    }
}

#[test]
fn an_index_gives_this_hosts_image_or_names_the_others() {
    let served = Served::start();
    served.bench.sh("umoci config --image layout:base --tag other --architecture riscv64");
    served.push("oci:layout:other", ":other");
    let others =
        [(":other", "unknown/unknown"), (":other", "linux/riscv64"), (":other", "windows/amd64")];
    served.put_index(":none", &others);
    served.put_index(
        ":all",
        &[&others[..], &[(":other", "linux/amd64/v3"), (":v1", "linux/amd64")]].concat(),
    );

    served.bench.assert_v1(&served.name(":all"));
    served.bench.assert_refused(&served.name(":none"), "is for linux/riscv64, windows/amd64, and");
    served.bench.assert_refused(&served.name(":other"), "is for linux/riscv64, and");
}

#[test]
fn what_is_missing_or_no_image_is_refused_by_name() {
    let served = Served::start();
    served.bench.assert_refused(&served.name(":v2"), "has no manifest app:v2");
    for (field, kind, why) in [
        ("/artifactType", "application/vnd.warmfork.snapshot.v1", "`warmfork pull`"),
        ("/config/mediaType", "application/vnd.cncf.helm.config.v1+json", "helm"),
        ("/layers/0/mediaType", "application/wasm", "application/wasm"),
    ] {
        let mut manifest = served.bench.manifest("oci:layout:v1");
        manifest["artifactType"] = Value::Null;
        *manifest.pointer_mut(field).unwrap() = kind.into();
        served
            .repository(":odd")
            .put_manifest(OCI_MANIFEST, manifest.to_string().as_bytes())
            .unwrap();
        served.bench.assert_refused(&served.name(":odd"), why);
    }
}

#[test]
fn a_private_image_needs_its_password() {
    let (mut bench, registry) = (Bench::with_layout(), Registry::with_password("me", "secret"));
    let name = format!("docker://{}/app", registry.address());
    bench.skopeo_copy(&format!("--dest-creds me:secret oci:layout:v1 {name}"));
    bench.assert_refused(&name, "docker login");
    registry.write_login(&bench.path(""), "me", "secret");
    bench.settings.docker_config = Some(bench.path(""));
    bench.assert_v1(&name);
}

#[test]
fn a_tag_seen_before_outlasts_its_registry() {
    let served = Served::start();
    served.bench.assert_v1(&served.name(":v1"));
    served.proxy.fail("", 99, Fault::Unavailable);
    served.bench.assert_v1(&served.name(":v1"));
    assert!(served.bench.said().contains("as it was last seen"));
    assert_eq!(served.bench.image(&served.name(":v2")).unwrap_err().kind(), ErrorKind::Download);

    served.proxy.heal();
    served.proxy.fail("", 99, Fault::Answer("403 Forbidden".into()));
    served.bench.assert_refused(&served.name(":v1"), "denied");
}

#[test]
fn a_wrong_digest_and_a_cut_stream_leave_no_image() {
    let served = Served::start();
    let layer = served.bench.first_layer();
    served.proxy.fail(&layer, 1, Fault::CutAfter(100_000));
    served.proxy.fail(&layer, 99, Fault::CutAfter(0));
    assert_eq!(served.bench.image(&served.name(":v1")).unwrap_err().kind(), ErrorKind::Download);

    served.proxy.heal();
    damage(&served.registry.blob_path(&layer));
    served.bench.assert_refused(&served.name(":v1"), "wrong digest");
    assert!(served.bench.shelf("converted").is_empty());
    assert!(!served.bench.shelf("blobs").iter().any(|name| name.contains(&layer[7..])));
}

#[test]
fn a_damaged_cached_layer_is_fetched_again() {
    let served = Served::start();
    let layer = served.bench.first_layer();
    fs::remove_file(served.bench.assert_v1(&served.name(":v1")).path).unwrap();
    damage(&served.bench.cache.dir().join("blobs").join(&layer[7..]));
    served.bench.assert_v1(&served.name(":v1"));
    assert!(served.bench.said().contains("is damaged"));
    assert_eq!(served.requests_for(&layer), 2);
}

#[test]
fn builds_at_once_fetch_a_shared_layer_once() {
    let served = Served::start();
    served.push("oci:layout:base", ":base");
    thread::scope(|scope| {
        for tag in [":v1", ":base", ":v1", ":base"] {
            scope.spawn(|| served.bench.image(&served.name(tag)).unwrap());
        }
    });
    assert_eq!(served.requests_for(&served.bench.first_layer()), 1);
    assert_eq!(served.bench.shelf("converted").len(), 2);
}

#[test]
fn a_layer_is_converted_and_a_later_one_fetched_while_another_hangs() {
    let served = Served::start();
    let layers = served.bench.manifest("oci:layout:v1")["layers"].clone();
    let digest = |index: usize| layers[index]["digest"].as_str().unwrap();
    served.proxy.fail(digest(1), 1, Fault::StallAfter(0));
    thread::scope(|scope| {
        scope.spawn(|| served.bench.assert_v1(&served.name(":v1")));
        wait_until(|| served.bench.said().contains("Unpacking layer 1"));
        wait_until(|| served.bench.shelf("blobs").contains(&digest(2)[7..].into()));
        served.proxy.heal();
    });
}

#[test]
fn a_killed_build_leaves_the_cache_whole_and_is_resumed() {
    if let Ok(name) = env::var("IMAGE_OF_THE_KILLED_BUILD") {
        let (cache, source) = (Cache::at(Cache::default_dir().unwrap()), Source::parse(&name));
        cache.image(&source.unwrap(), &ImageOptions::default(), &|_| {}).unwrap();
        return;
    }
    let served = Served::start();
    served.proxy.fail(&served.bench.first_layer(), 1, Fault::StallAfter(100_000));
    // It goes through a mirror, so that the settings in the environment are tried too.
    let origin = served.registry.address();
    let mut build = Command::new(env::current_exe().unwrap())
        .arg("a_killed_build_leaves_the_cache_whole")
        .env_clear()
        .env("IMAGE_OF_THE_KILLED_BUILD", format!("{origin}/app:v1"))
        .env("WARMFORK_REGISTRY_MIRRORS", format!("{origin}=http://{}, ", served.proxy.address()))
        .env("WARMFORK_CACHE_DIR", served.bench.cache.dir())
        .env("DOCKER_CONFIG", served.bench.path(""))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    served.wait_for_partial_layer();
    build.kill().unwrap();
    build.wait().unwrap();
    assert!(served.bench.shelf("converted").is_empty());

    served.bench.assert_v1(&served.name(":v1"));
    assert!(served.requests_for("range: bytes=") > 0);
    let names = [served.bench.shelf("blobs"), served.bench.shelf("builds")].concat();
    assert!(!names.iter().any(|name| name.ends_with(".partial")), "{names:?}");
}
