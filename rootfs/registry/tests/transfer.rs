//! Pushes to and pulls from a real registry, over a good network and a bad one.

mod support;

use std::fs;
use std::time::Duration;

use support::registry::{Fault, Proxy, Registry};
use support::{blob, content, open, pull, push, quick};
use warmfork_registry::{Client, Descriptor, Error, Settings, media_type};

fn filled() -> (Registry, Proxy) {
    let registry = Registry::start();
    push(&open(quick(), registry.address())).unwrap();
    let proxy = Proxy::to(registry.address());
    (registry, proxy)
}

fn resumed(proxy: &Proxy) -> usize {
    proxy.heads().iter().filter(|head| head.contains("range: bytes=")).count()
}

#[test]
fn what_was_pushed_is_pulled_by_tag_and_by_digest() {
    let registry = Registry::start();
    let repository = open(quick(), registry.address());
    assert!(!repository.has_blob(&blob().digest).unwrap());
    assert!(matches!(repository.manifest(), Err(Error::NotFound { .. })));
    let digest = push(&repository).unwrap();
    assert!(repository.has_blob(&blob().digest).unwrap());
    assert_eq!(repository.current_digest().unwrap().as_ref(), Some(&digest));

    let pinned = format!("{}/team/app:gone@{digest}", registry.address()).parse().unwrap();
    let pinned = Client::new(quick()).repository(&pinned);
    let (descriptor, manifest) = pinned.manifest().unwrap();
    assert_eq!(descriptor, Descriptor::of(media_type::OCI_MANIFEST, &manifest));
    assert_eq!(repository.manifest_by_digest(&digest).unwrap().1, manifest);
    pull(&repository).unwrap();
}

#[test]
fn busy_servers_cuts_and_stalls_are_outlasted() {
    let (_registry, proxy) = filled();
    proxy.fail("manifests", 2, Fault::Unavailable);
    proxy.fail("manifests", 1, Fault::Answer("429 Wait\r\nRetry-After: 0".into()));
    proxy.fail("manifests", 1, Fault::CutAfter(500));
    // More cuts than attempts: one that follows progress does not count.
    proxy.fail("GET /v2/team/app/blobs", 7, Fault::CutAfter(20_000));
    proxy.fail("GET /v2/team/app/blobs", 1, Fault::StallAfter(20_000));
    pull(&open(Settings { stall: Duration::from_secs(2), ..quick() }, proxy.address())).unwrap();
    assert!(resumed(&proxy) >= 8);

    proxy.fail("PUT", 2, Fault::Unavailable);
    push(&open(quick(), proxy.address())).unwrap();
}

#[test]
fn a_later_client_resumes_a_cut_download() {
    let (registry, proxy) = filled();
    let dir = tempfile::tempdir().unwrap();
    let to = dir.path().join("blob.tar");
    proxy.fail("blobs", 1, Fault::CutAfter(100_000));
    let hasty = open(Settings { attempts: 1, ..quick() }, proxy.address());
    let error = hasty.download(&blob(), &to).unwrap_err();
    assert!(matches!(&error, Error::Unreachable { why, .. } if why.contains("was cut")), "{error}");
    assert!(!to.exists() && dir.path().join("blob.tar.partial").exists());

    open(quick(), proxy.address()).download(&blob(), &to).unwrap();
    assert!(fs::read(&to).unwrap() == content());
    assert!(registry.requests().iter().any(|request| request.ends_with(" 206")));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn damaged_leftovers_are_replaced() {
    let (registry, _) = filled();
    for (name, size) in [("a.partial", 10), ("a.partial", 400_000), ("a", 300_000)] {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(name), vec![7; size]).unwrap();
        open(quick(), registry.address()).download(&blob(), &dir.path().join("a")).unwrap();
        assert!(fs::read(dir.path().join("a")).unwrap() == content());
    }
}

#[test]
fn downloads_to_one_file_fetch_once() {
    let (_registry, proxy) = filled();
    let dir = tempfile::tempdir().unwrap();
    let repository = open(quick(), proxy.address());
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| repository.download(&blob(), &dir.path().join("a")).unwrap());
        }
    });
    assert_eq!(proxy.heads().len(), 1);
}

#[test]
fn wrong_content_is_refused_and_not_kept() {
    let (registry, _) = filled();
    let repository = open(quick(), registry.address());
    let dir = tempfile::tempdir().unwrap();
    let refusal = |blob: Descriptor| match repository.download(&blob, &dir.path().join("a")) {
        Err(Error::BadContent(message)) => message,
        other => panic!("{other:?}"),
    };
    assert!(refusal(Descriptor { size: 10, ..blob() }).contains("wrong size"));
    assert!(
        refusal(Descriptor { digest: "sha256:../a".into(), ..blob() }).contains("not a digest")
    );
    fs::write(registry.blob_path(&blob().digest), vec![0; content().len()]).unwrap();
    assert!(refusal(blob()).contains("wrong digest"));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);

    let (descriptor, manifest) = repository.manifest().unwrap();
    fs::write(registry.blob_path(&descriptor.digest), [&manifest[..], b" "].concat()).unwrap();
    let error = repository.manifest_by_digest(&descriptor.digest).unwrap_err();
    assert!(error.to_string().contains("wrong digest"), "{error}");
}

#[test]
fn a_mirror_is_asked_first_and_never_pushed_to() {
    let (_origin_server, origin) = filled();
    let (_mirror_server, mirror) = filled();
    let mirrors =
        vec![format!("{}=http://{}/", origin.address(), mirror.address()).parse().unwrap()];
    let repository = open(Settings { mirrors, ..quick() }, origin.address());
    pull(&repository).unwrap();
    assert_eq!((origin.heads().len(), mirror.heads().len()), (0, 2));
    push(&repository).unwrap();
    assert_eq!(mirror.heads().len(), 2);

    mirror.fail("manifests", 9, Fault::Answer("404 Not Found".into()));
    mirror.fail("blobs", 9, Fault::Unavailable);
    pull(&repository).unwrap();
    origin.fail("blobs", 9, Fault::Unavailable);
    let message = pull(&repository).unwrap_err().to_string();
    assert!(message.contains(origin.address()) && message.contains(mirror.address()), "{message}");
}

#[test]
fn loopback_goes_around_the_proxy() {
    let (registry, proxy) = filled();
    let through = ureq::Proxy::new(&format!("http://{}", proxy.address())).ok();
    pull(&open(Settings { proxy: through, ..quick() }, registry.address())).unwrap();
    assert!(proxy.heads().is_empty());
}
