mod loopback;

use std::fs;

use loopback::{response, serve};
use warmfork_rootfs::{ErrorKind, download};

const SHA256_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

fn site(path: &str) -> String {
    match path {
        "/file" => response("200 OK", "abc"),
        "/moved" => response("302 Found\r\nLocation: /file", ""),
        "/altered" => response("200 OK", "abd"),
        "/cut" => response("200 OK", "abcdef").replace("abcdef", "abc"),
        _ => response("404 Not Found", ""),
    }
}

#[test]
fn follows_a_redirect_and_keeps_a_verified_file() {
    let dir = tempfile::tempdir().unwrap();
    let to = dir.path().join("new/file");
    download(&format!("{}/moved", serve(site)), SHA256_OF_ABC, &to, &|_| {}).unwrap();
    assert_eq!(fs::read(to).unwrap(), b"abc");
}

#[test]
fn a_failure_names_its_cause_and_leaves_the_old_file() {
    let dir = tempfile::tempdir().unwrap();
    let to = dir.path().join("file");
    fs::write(&to, "old").unwrap();
    let url = serve(site);
    for (path, cause) in [("altered", "SHA-256"), ("absent", "404"), ("cut", "cannot download")] {
        let error = download(&format!("{url}/{path}"), SHA256_OF_ABC, &to, &|_| {}).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Download);
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(fs::read(&to).unwrap(), b"old");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }
    let error = download(&format!("{url}/file"), "abc", &to, &|_| {}).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadInput);
}
