//! The manual's fleet of one machine.

use warmfork_tests::{Finish, example, scratch, shell_with_warmfork};

use crate::network::isolated;

#[test]
fn the_manuals_fleet_starts() {
    isolated(|| {
        let folder = scratch();
        let script = example("docs/fleet.md", "etcd &")
            .replace("/tmp/", &format!("{}/", folder.path().display()))
            .replace("etcd &", "env -i \"$WARMFORK_TEST_ETCD\" &");
        let mut shell = shell_with_warmfork(folder.path(), &script);
        shell.env("WARMFORK_MIN_ISOLATION", "process").current_dir(folder.path());
        let printed = shell.finish().ok();
        assert_eq!(printed.lines().filter(|line| line.ends_with("ready")).count(), 2, "{printed}");
    });
}
