//! From the pool to the drop, through resumes and branches.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use warmfork_net::{Answers, Error, Networks, Policy, unpublish, unpublish_abandoned};

use crate::guest::{Guest, raw_link};
use crate::world::{A, REFUSED, RESET, allow, eventually, is_root, outside, outside_after};

fn descriptors() -> Vec<String> {
    let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
    links.flat_map(|it| fs::read_link(it.path())).map(|it| it.display().to_string()).collect()
}

fn taps() -> usize {
    descriptors().iter().filter(|path| path.ends_with("/tun")).count()
}

fn shell(script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn connections_outlive_a_new_stream() {
    outside(|world| {
        let network = world.network(allow(&["a.test"]));
        let mut earlier = raw_link(world, &network);
        let (mut guest, mut cable) = Guest::with_agent(world);
        cable.plug_into(world, &network);
        earlier.read_to_end(&mut Vec::new()).unwrap();
        guest.expect("kept = dial('a.test', 7); say(kept, 'one\\n')", "one\n");
        cable.plug_into(world, &network);
        guest.expect("say(kept, 'two')", "two");
    });
}

#[test]
fn a_branchs_child_is_reset_and_reconnects_by_inherited_answers() {
    outside(|world| {
        let [source, child] = [(); 2].map(|()| world.network(allow(&["a.test"])));
        let (mut guest, mut cable) = Guest::with_agent(world);
        cable.plug_into(world, &source);
        guest.expect("x, y = dial('a.test', 7), dial('a.test', 7); say(x, '\\0')", "\0");
        cable.plug_into(world, &child);
        guest.expect("say(x, 'again')", RESET);
        guest.dials(A, 7, REFUSED);
        let stored = serde_json::to_string(&source.answers()).unwrap();
        child.inherit(serde_json::from_str::<Answers>(&stored).unwrap());
        guest.dials(A, 7, "ok");
        cable.plug_into(world, &source);
        guest.expect("say(y, 'mine\\n')", "mine\n");
    });
}

#[test]
fn a_drop_frees_everything_and_the_host_is_never_changed() {
    outside(|world| {
        let state = || shell("ip -4 -o address; ip -4 route show table all; ip -o link");
        let (before, open) = (state(), descriptors().len());
        let (network, mut guest) = world.sandbox(allow(&["a.test", "203.0.113.20"]));
        guest
            .expect("held = [dial('10.42.0.1', 53), dial('a.test', 7), udp('203.0.113.20')]; 1", 1);
        guest.expect("say(held[2], 'x') + ask(kept := web('http://a.test'))['path']", "x/");
        assert_eq!(state(), before);
        drop(network);
        // The guest's pipes and pidfd remain.
        eventually(|| descriptors().len() == open + 3);
        guest.expect("'eth0' in dict(socket.if_nameindex()).values()", false);
    });
}

#[test]
fn the_pool_fills_after_its_first_use_and_takes_nothing_back() {
    outside(|world| {
        let networks = Networks::new(2);
        let take = || {
            world
                .runtime
                .block_on(networks.take(Policy::default(), world.authority.clone()))
                .unwrap()
        };
        world.runtime.block_on(Networks::check()).unwrap();
        eventually(|| taps() == 0);
        let first = take();
        eventually(|| taps() == 3);
        let second = take();
        eventually(|| taps() == 4);
        drop((first, second));
        eventually(|| taps() == 2);
        drop(networks);
        eventually(|| taps() == 0);
    });
}

#[test]
fn a_published_namespace_reaches_the_guest() {
    outside(|world| {
        let (network, mut guest) = world.sandbox(Policy::default());
        assert!(matches!(network.publish("../child"), Err(Error::Invalid { .. })));
        if !is_root() {
            return assert!(matches!(network.publish("child"), Err(Error::Unavailable(_))));
        }
        network.publish("child").unwrap();
        guest.eval("listen(8888)");
        let client = "import socket; s = socket.create_connection(('10.42.0.2', 8888), 60); \
            s.send(b'hi'); print(s.recv(2))";
        assert_eq!(shell(&format!("ip netns exec child python3 -c \"{client}\"")), "b'hi'\n");

        let (other, path) = (world.network(Policy::default()), Path::new("/run/netns/child"));
        assert!(other.publish("child").unwrap_err().to_string().contains("exists already"));
        unpublish("child").unwrap();
        other.publish("child").unwrap();
        drop(network);
        shell("ip netns add child-abandoned && ip netns add foreign");
        unpublish_abandoned("child");
        assert_eq!(shell("ls /run/netns | grep -e child -e foreign"), "child\nforeign\n");
        drop(other);
        assert!(!path.exists());
        unpublish("child").unwrap();
    });
}

#[test]
fn the_hosts_own_namespace_is_never_joined() {
    outside(|world| {
        let (network, host) = (world.network(Policy::default()), Guest::on_host());
        let error = world.runtime.block_on(network.join(host.pidfd())).unwrap_err();
        assert!(error.to_string().contains("host's own"), "{error}");
    });
}

#[test]
fn a_host_without_tun_is_told_the_fix() {
    outside_after("mount -t tmpfs none /dev/net", |world| {
        let error = world.runtime.block_on(Networks::check()).unwrap_err();
        assert!(error.to_string().contains("modprobe tun"), "{error}");
    });
}

#[test]
fn a_user_who_can_make_no_namespace_is_told_the_fix() {
    // The kernel gives no user namespace to a process whose own user has no name in its namespace.
    const INNER: &str = "WITHOUT_NAMESPACES";
    if std::env::var_os(INNER).is_some() {
        let error =
            tokio::runtime::Runtime::new().unwrap().block_on(Networks::check()).unwrap_err();
        return assert!(error.to_string().contains("allow user namespaces"), "{error}");
    }
    let (program, name) = (std::env::current_exe().unwrap(), "can_make_no_namespace");
    let said = shell(&format!("{INNER}=1 unshare --user '{}' {name}", program.display()));
    assert!(said.contains(" 1 passed"), "{said}");
}

#[test]
fn overlaps_are_named() {
    let setup = "ip route add 10.42.0.128/25 dev uplink; ip route add 10.43.0.0/24 dev uplink
        echo nameserver 10.42.0.53 >> /etc/resolv.conf";
    outside_after(setup, |_| {
        let expected =
            ["the resolver 10.42.0.53 in /etc/resolv.conf", "the route to 10.42.0.128/25"];
        assert_eq!(Networks::overlaps(), expected);
    });
}
