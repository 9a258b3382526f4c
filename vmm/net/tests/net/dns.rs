use std::fs;
use std::process::Command;

use serde_json::json;

use crate::world::{A, allow, outside};

#[test]
fn allowed_names_are_resolved_by_the_hosts_stub() {
    outside(|world| {
        let (_network, mut guest) = world.sandbox(allow(&["a.test", "missing.test"]));
        for tcp in ["False", "True"] {
            guest.expect(&format!("query('A.Test', tcp={tcp})"), json!([0, A]));
            guest.expect(&format!("query('a.test', kind=28, tcp={tcp})"), [0]);
            guest.expect(&format!("query('missing.test', tcp={tcp})"), [3]);
        }
        assert!(world.queries().contains(&"missing.test".into()));
        guest.expect("socket.getaddrinfo('a.test', 80)[0][4][0]", A);
    });
}

#[test]
fn other_names_never_leave_the_sandbox() {
    outside(|world| {
        let (_network, mut guest) = world.sandbox(allow(&["a.test", "0.0.0.0/0"]));
        for name in ["b.test", "secret.a.test", "a.test.secret.test", "a test", "2130706433"] {
            guest.expect(&format!("query('{name}')"), [3]);
            guest.expect(&format!("query('{name}', kind=16, tcp=True)"), [3]);
        }
        guest.expect("query('a.test')", json!([0, A]));
        assert_eq!(world.queries(), ["a.test"]);
    });
}

#[test]
fn a_name_with_no_ipv6_address_resolves_under_musl() {
    outside(|world| {
        fs::write(world.folder.path().join("resolve.c"), include_str!("resolve.c")).unwrap();
        let mut compiler = Command::new("musl-gcc");
        compiler.args(["-static", "-o", "resolve", "resolve.c"]).current_dir(&world.folder);
        assert!(compiler.status().unwrap().success());
        let (_network, mut guest) = world.sandbox(allow(&["a.test"]));
        guest.expect("subprocess.getoutput('./resolve a.test')", A);
        guest.expect("subprocess.getoutput('./resolve b.test')", "no such name");
    });
}
