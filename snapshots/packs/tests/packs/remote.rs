//! Pushes and pulls, with Debian's docker-registry.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::{env, fs};

use warmfork_packs::{Error, ErrorKind, Import, Transfer, prune};
use warmfork_registry::{Client, Descriptor, Repository, media_type};
use warmfork_snapshots::Store;

use crate::registry::{Fault, Proxy, Registry};
use crate::snapshots::{BLOCK, MIB, assert_same};
use crate::{Host, Imported, names_in, plainly, quiet};

impl Host {
    fn push(&self, tag: &str, reference: &str) -> Result<Transfer, Error> {
        warmfork_packs::push(&self.store, tag, reference, &quiet)
    }

    fn pull(&self, reference: &str) -> Imported {
        warmfork_packs::pull(&self.store, reference, plainly(), &quiet)
    }

    /// The running test again, as a process that pushes `app` or pulls: see [`is_child`].
    fn child(&self, verb: &str, reference: &str) -> Command {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        command.env("PACKS_CHILD", format!("{verb} {reference} {}", self.path("data").display()));
        command.env("DOCKER_CONFIG", self.folder.path());
        command
    }
}

/// Does a child's one transfer, if this is one.
fn is_child() -> bool {
    let Ok(order) = env::var("PACKS_CHILD") else { return false };
    let [verb, reference, data] = order.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!() };
    let (store, say) = (Store::open(Path::new(data)).unwrap(), |line: &str| println!("{line}"));
    let outcome = match verb {
        "push" => warmfork_packs::push(&store, "app", reference, &say).map(drop),
        _ => warmfork_packs::pull(&store, reference, plainly(), &say).map(drop),
    };
    println!("{:?}", outcome.map_err(|error| (error.kind(), error.to_string())));
    true
}

fn at(address: &str, tag: &str) -> String {
    format!("{address}/team/app:{tag}")
}

fn repository(reference: &str) -> Repository {
    Client::from_env().unwrap().repository(&reference.parse().unwrap())
}

fn parts_of(reference: &str) -> Vec<Descriptor> {
    let manifest = repository(reference).manifest().unwrap().1;
    let mut manifest: serde_json::Value = serde_json::from_slice(&manifest).unwrap();
    serde_json::from_value::<Vec<_>>(manifest["layers"].take()).unwrap().split_off(1)
}

/// A registry with `app` at the tag `1`, its source, and its parts.
fn pushed() -> (Registry, Host, Vec<Descriptor>) {
    let (registry, source) = (Registry::start(), Host::new());
    source.with_everything("app", &source.small("base", 1));
    source.push("app", &at(registry.address(), "1")).unwrap();
    let parts = parts_of(&at(registry.address(), "1"));
    (registry, source, parts)
}

fn bytes_of(parts: &[Descriptor]) -> u64 {
    parts.iter().map(|part| part.size).sum()
}

#[test]
fn a_registry_and_a_file_hold_the_same_artifact_and_skopeo_moves_it_between_them() {
    let (registry, source, _) = pushed();
    let (original, file) = (source.store.snapshot("app").unwrap(), source.pack("app"));
    let (copied, saved) =
        (at(registry.address(), "2").replace("team", "other"), source.path("saved"));
    let [file_url, saved_url] = [&file, &saved].map(|it| format!("oci-archive:{}", it.display()));
    let copied_url = format!("docker://{copied}");
    for route in [[&file_url, &copied_url], [&copied_url, &saved_url]] {
        let flags =
            ["copy", "--insecure-policy", "--src-tls-verify=false", "--dest-tls-verify=false"];
        let output =
            Command::new("skopeo").args(flags).args(route).output().expect("install skopeo");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    let pulled = [at(registry.address(), "1"), copied].map(|it| Host::new().pull(&it));
    let unpacked = [file, saved].map(|it| Host::new().unpack(&it, plainly()));
    let all: Vec<_> = pulled.into_iter().chain(unpacked).map(Result::unwrap).collect();
    for (copy, transfer) in &all {
        assert_same(copy, &original);
        assert_eq!((&copy.summary, transfer), (&all[0].0.summary, &all[0].1));
    }
}

#[test]
fn only_missing_layers_move_or_are_compressed() {
    let (registry, source, target) = (Registry::start(), Host::new(), Host::new());
    let [base, child] = ["base", "child"].map(|tag| at(registry.address(), tag));
    source.small("base", 1);
    let whole = source.push("base", &base).unwrap();
    assert_eq!(target.pull(&base).unwrap().1, whole);

    // The puller has never compressed the base, and still need not.
    let branch = target.branch("child", &target.store.snapshot("base").unwrap(), 1);
    let compressed = Mutex::new(0);
    let count = |_: &str| *compressed.lock().unwrap() += 1;
    let pushed = warmfork_packs::push(&target.store, "child", &child, &count).unwrap();
    assert_eq!(*compressed.lock().unwrap(), 4, "two layers and two maps");
    assert!(pushed.moved_bytes < 3 * BLOCK && pushed.skipped_bytes > MIB / 4, "{pushed:?}");
    assert_eq!(target.push("child", &child).unwrap().moved_bytes, 0);

    let before = registry.requests().len();
    let (copy, pulled) = source.pull(&child).unwrap();
    assert_same(&copy, &branch);
    let fetched = registry.requests().split_off(before);
    assert_eq!(fetched.iter().filter(|it| it.contains("/blobs/")).count(), 2 + 4, "{fetched:?}");
    assert_eq!(pulled, pushed);

    let elsewhere = child.replace("team", "other");
    assert_eq!(target.push("child", &elsewhere).unwrap().skipped_bytes, 0);
    assert_same(&Host::new().pull(&elsewhere).unwrap().0, &branch);
}

#[test]
fn an_interrupted_push_shows_nothing_and_resumes() {
    let ((_first, source, parts), registry) = (pushed(), Registry::start());
    let (proxy, (last, earlier)) = (Proxy::to(registry.address()), parts.split_last().unwrap());
    let reference = at(proxy.address(), "1");
    let upload = format!("%3A{}", last.digest.trim_start_matches("sha256:"));
    proxy.fail(&upload, 99, Fault::Answer("503 Wait\r\nRetry-After: 0".into()));
    assert_eq!(source.push("app", &reference).unwrap_err().kind(), ErrorKind::Unreachable);
    assert_eq!(Host::new().pull(&reference).unwrap_err().kind(), ErrorKind::BadInput);
    proxy.heal();
    let resumed = source.push("app", &reference).unwrap();
    assert_eq!((resumed.moved_bytes, resumed.skipped_bytes), (last.size, bytes_of(earlier)));
    assert_same(&Host::new().pull(&reference).unwrap().0, &source.store.snapshot("app").unwrap());
}

#[test]
fn a_killed_pull_resumes_and_prune_spares_a_running_one() {
    if is_child() {
        return;
    }
    let ((registry, source, parts), target) = (pushed(), Host::new());
    let (proxy, (last, earlier)) = (Proxy::to(registry.address()), parts.split_last().unwrap());
    let reference = at(proxy.address(), "1");
    proxy.fail(&last.digest, 1, Fault::StallAfter(10));
    let mut child = target.child("pull", &reference).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    let has_got_there = lines.any(|line| line.contains(&format!("part {} of", earlier.len())));
    let pruned = prune(&target.store);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(has_got_there && pruned.unwrap() == 0 && target.store.tags().unwrap().is_empty());

    // As a controller does when it starts.
    target.store.collect().unwrap();
    proxy.heal();
    let (copy, resumed) = target.pull(&reference).unwrap();
    assert_same(&copy, &source.store.snapshot("app").unwrap());
    assert_eq!((resumed.moved_bytes, resumed.skipped_bytes), (last.size, bytes_of(earlier)));
    let fetches =
        |part: &Descriptor| proxy.heads().iter().filter(|it| it.contains(&part.digest)).count();
    assert!(earlier.iter().all(|part| fetches(part) == 1));
    assert_eq!(names_in(&target.path("data/pulls")), [""; 0]);
}

#[test]
fn prune_takes_what_a_failed_pull_kept() {
    let ((registry, _source, parts), target) = (pushed(), Host::new());
    let (proxy, (last, earlier)) = (Proxy::to(registry.address()), parts.split_last().unwrap());
    proxy.fail(&last.digest, 99, Fault::Answer("503 Wait\r\nRetry-After: 0".into()));
    assert_eq!(target.pull(&at(proxy.address(), "1")).unwrap_err().kind(), ErrorKind::Unreachable);
    assert_eq!(prune(&target.store).unwrap(), bytes_of(earlier));
    target.assert_empty();
}

#[test]
fn a_registry_with_a_password() {
    if is_child() {
        return;
    }
    let (registry, source, target) =
        (Registry::with_password("ada", "secret"), Host::new(), Host::new());
    let (original, reference) = (source.small("app", 1), at(registry.address(), "1"));
    for (host, verb) in [(&source, "push"), (&target, "pull")] {
        let said =
            || String::from_utf8(host.child(verb, &reference).output().unwrap().stdout).unwrap();
        let denied = said();
        assert!(denied.contains("BadInput") && denied.contains("denied access"), "{denied}");
        registry.write_login(host.folder.path(), "ada", "secret");
        assert!(said().contains("Ok(())"));
    }
    assert_same(&target.store.snapshot("app").unwrap(), &original);
}

#[test]
fn refusals_leave_nothing() {
    let ((registry, _source, parts), target) = (pushed(), Host::new());
    let assert_refused = |outcome: Imported, words: &str| {
        let error = outcome.expect_err(words);
        assert!(error.to_string().contains(words), "{error}");
        assert_eq!(error.kind(), ErrorKind::BadInput);
        target.assert_empty();
    };
    let [pack, image] = ["1", "image"].map(|tag| at(registry.address(), tag));
    let options = Import { check: &|_, _| Err("another CPU".into()), ..plainly() };
    assert_refused(warmfork_packs::pull(&target.store, &pack, options, &quiet), "another CPU");
    let is_part =
        |line: &String| line.starts_with("GET") && parts.iter().any(|it| line.contains(&it.digest));
    assert!(!registry.requests().iter().any(is_part));

    let config = Descriptor::of(media_type::OCI_CONFIG, b"{}");
    let manifest = serde_json::json!({ "schemaVersion": 2, "config": config, "layers": [] });
    repository(&image).put_blob(&config.digest, b"{}").unwrap();
    repository(&image)
        .put_manifest(media_type::OCI_MANIFEST, manifest.to_string().as_bytes())
        .unwrap();
    assert_refused(target.pull(&image), "warmfork build --image");
    assert_refused(target.pull(&format!("http://{pack}")), "leave out the scheme");

    let last = parts.last().unwrap();
    fs::write(registry.blob_path(&last.digest), vec![1; last.size as usize]).unwrap();
    assert_refused(target.pull(&pack), "wrong digest");
}
