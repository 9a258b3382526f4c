//! Large transfers, and their limits.

use warmfork_net::Policy;

use crate::guest::Guest;
use crate::world::{REFUSED, allow, eventually, outside, outside_after};

fn moves_megabytes(guest: &mut Guest) {
    for origin in ["http://a.test", "https://a.test"] {
        let upload = format!("ask('{origin}', '/', 'PUT', bytes(5_000_000))['body_length']");
        guest.expect(&upload, 5_000_000);
        guest.expect(&format!("download('{origin}', 5_000_000)"), true);
    }
}

#[test]
fn a_stream_of_frames_carries_megabytes_over_a_narrower_uplink() {
    outside_after("ip link show uplink | grep -q 'mtu 1400'", |world| {
        let network = world.network(allow(&["a.test"]));
        let (mut guest, mut cable) = Guest::with_agent(world);
        cable.plug_into(world, &network);
        moves_megabytes(&mut guest);
    });
}

#[test]
fn a_firewall_that_forwards_nothing_does_not_matter() {
    outside_after(include_str!("../../../../tests/clients/firewall.sh"), |world| {
        let (_network, mut guest) = world.sandbox(allow(&["*"]));
        moves_megabytes(&mut guest);
    });
}

#[test]
fn a_limit_holds_transfers_back_until_it_is_lifted() {
    outside(|world| {
        // At this rate each would take a quarter of an hour.
        let slow = Policy { bytes_per_second: Some(1000), ..allow(&["a.test"]) };
        let (network, mut guest) = world.sandbox(slow);
        guest.expect("download('http://a.test', 500)", true);
        guest.eval("done = []; put = lambda: ask('https://a.test', '/', 'PUT', bytes(10**6)); put");
        guest.eval("up = background(lambda: done.append(put()['body_length'] == 10**6)); up");
        guest
            .eval("down = background(lambda: done.append(download('http://a.test', 10**6))); down");
        let (_network, mut unlimited) = world.sandbox(allow(&["a.test"]));
        moves_megabytes(&mut unlimited);
        guest.expect("len(done)", 0);
        network.set_policy(allow(&["a.test"]));
        guest.expect("up.join(); down.join(); done", [true, true]);
    });
}

#[test]
fn connections_are_counted() {
    outside(|world| {
        let (_network, mut guest) = world.sandbox(allow(&["*"]));
        guest.expect("held = [dial('203.0.113.10', 7) for _ in range(256)]; len(held)", 256);
        guest.dials("a.test", 7, REFUSED);
        let (_network, mut neighbour) = world.sandbox(allow(&["*"]));
        neighbour.dials("a.test", 7, "ok");
        guest.eval("held.clear()");
        eventually(|| guest.eval("dial('a.test', 7)") == "ok");
        guest.expect("all(say(dial('a.test', 7), 'x') == 'x' for _ in range(600))", true);
    });
}
