//! Alone in its file, because it sets environment variables.

mod loopback;

use loopback::{response, serve};
use warmfork_rootfs::{Cache, ErrorKind};

fn unsigned_archive(path: &str) -> String {
    if path.ends_with("/Release") {
        return response("200 OK", "Codename: bookworm\nComponents: main\nArchitectures: amd64\n");
    }
    response("404 Not Found", "")
}

#[test]
fn nothing_is_made_from_an_unsigned_mirror() {
    // SAFETY: this is the process's only test, and it has started no thread yet.
    unsafe { std::env::set_var("no_proxy", "127.0.0.1") };
    let mirror = format!("{}/debian", serve(unsigned_archive));
    // SAFETY: the only other thread is the server's, which never reads the environment.
    unsafe { std::env::set_var("WARMFORK_DEBIAN_MIRROR", mirror) };

    let dir = tempfile::tempdir().unwrap();
    let cache = Cache::at(dir.path().into());
    let image_error = cache.default_image(&[], &|_| {}).unwrap_err();
    for error in [image_error, cache.default_kernel(&|_| {}).unwrap_err()] {
        assert_eq!(error.kind(), ErrorKind::Download);
        assert!(error.to_string().contains("is not signed"), "{error}");
    }
    assert!(!cache.status().image_cached && !cache.status().kernel_cached);
}
