//! What can be reached.

use warmfork_net::Policy;

use crate::guest::Guest;
use crate::world::{A, B, REFUSED, RESET, allow, outside};

#[test]
fn a_cidr_opens_its_addresses_and_ports() {
    outside(|world| {
        let (network, mut guest) = world.sandbox(Policy::default());
        guest.dials(A, 80, REFUSED);
        network.set_policy(allow(&["203.0.113.0/28", "203.0.113.20:8080"]));
        guest.expect(&format!("ask('http://{A}')['address']"), A);
        guest.expect(&format!("ask('http://{B}:8080')['address']"), B);
        guest.dials(B, 80, REFUSED);
        guest.dials("203.0.113.30", 8080, REFUSED);
        // Allowed, but nothing listens there.
        guest.dials(A, 81, REFUSED);
        guest.expect(&format!("ask('http://{A}', Host='any.test')['address']"), A);
    });
}

#[test]
fn a_domain_opens_the_addresses_that_dns_gave_for_it() {
    outside(|world| {
        let (network, mut guest) = world.sandbox(allow(&["a.test", "b.test:443"]));
        guest.dials(A, 80, REFUSED);
        guest.expect("ask('http://a.test')['address']", A);
        guest.expect("ask('https://a.test')['address']", A);
        guest.expect("ask('https://b.test')['address']", B);
        guest.dials("b.test", 80, REFUSED);
        guest.dials("www.a.test", 80, "no such name");
        network.set_policy(allow(&["*.a.test"]));
        guest.expect("ask('https://www.a.test')['address']", A);
        guest.dials("a.test", 80, "no such name");
        guest.dials("beside-a.test", 80, "no such name");
    });
}

#[test]
fn another_name_at_an_allowed_address_is_not_reached() {
    outside(|world| {
        let (_network, mut guest) = world.sandbox(allow(&["a.test"]));
        guest.expect("secure('a.test', 'a.test')", "ok");
        guest.expect("secure('a.test', 'beside-a.test')", RESET);
        guest.expect("ask('http://a.test', Host='beside-a.test')", 403);
        guest.expect(&format!("ask('http://{A}')"), 403);
        guest.expect("kept = web('http://a.test'); ask(kept)['address']", A);
        guest.expect("ask(kept, Host='beside-a.test')", 403);
        guest.expect("ask('http://a.test', 'http://beside-a.test/', Host='a.test')", 400);
        // The greeting ends the wait for the guest's first bytes, but not the check of them.
        guest.expect("late = dial('a.test', 25); until(late, '\\n')", "220 hello\r\n");
        guest.expect("say(late, 'GET / HTTP/1.1\\r\\nHost: beside-a.test\\r\\n\\r\\n')", RESET);
        guest.expect("slow = dial('a.test', 7); say(slow, 'GE')", "GE");
        guest.expect("say(slow, 'T / HTTP/1.1\\r\\n')", RESET);
        guest.expect("say(dial('a.test', 7), '\\x16\\x03\\x01\\x00\\x04\\x01\\0\\0\\0')", RESET);
    });
}

#[test]
fn protocols_that_name_no_host_pass() {
    outside(|world| {
        let (_network, mut guest) = world.sandbox(allow(&["a.test"]));
        guest.expect("mail = dial('a.test', 25); until(mail, '\\n')", "220 hello\r\n");
        guest.expect("say(mail, 'EHLO me\\r\\n')", "EHLO me\r\n");
        guest.expect("say(dial('a.test', 7), '\\0\\0\\0\\x08')", "\0\0\0\x08");
        guest.expect("half = dial('a.test', 7); half.send(b'last'); half.shutdown(1)", ());
        guest.expect("half.makefile().read()", "last");
    });
}

#[test]
fn a_new_policy_cuts_only_what_it_forbids() {
    outside(|world| {
        let (network, mut guest) = world.sandbox(allow(&["*"]));
        guest
            .expect("a, b = dial('a.test', 7), dial('b.test', 7); say(a, 'a') + say(b, 'b')", "ab");
        guest.expect("own = secure('a.test', 'a.test'); own", "ok");
        guest.expect("other = secure('a.test', 'beside-a.test'); other", "ok");
        network.set_policy(allow(&["a.test"]));
        guest.expect("b.recv(1)", RESET);
        guest.expect("socket.socket(fileno=other.detach()).makefile('rb').read()", RESET);
        guest.expect("say(own, 'GET / HTTP/1.1\\r\\n\\r\\n')[:12]", "HTTP/1.1 200");
        guest.expect("say(a, 'still')", "still");
        guest.dials(B, 7, REFUSED);
        network.set_policy(Policy::default());
        guest.expect("a.recv(1)", RESET);
        guest.dials(A, 7, REFUSED);
    });
}

#[test]
fn no_rule_opens_the_host_or_its_link() {
    outside(|world| {
        let mut host = Guest::on_host();
        host.eval("listen(7007)");
        let places = [
            ("host.test", "198.51.100.2", 7007),
            ("link-local.test", "169.254.77.7", 7),
            ("subnet.test", "10.42.0.9", 7),
        ];
        let mut rules = vec!["*", "0.0.0.0/0", "10.0.0.0/8", "loopback.test", "10.42.0.1"];
        rules.extend(places.iter().flat_map(|&(name, address, _)| [name, address]));
        let (_network, mut guest) = world.sandbox(allow(&rules));
        for (name, address, port) in places {
            host.expect(&format!("say(dial('{address}', {port}), 'here')"), "here");
            guest.eval(&format!("query('{name}')"));
            guest.dials(address, port, REFUSED);
        }
        guest.dials("10.42.0.1", 7007, REFUSED);
        guest.expect("query('loopback.test')", [0]);
        host.eval("own = socket.socket(type=socket.SOCK_DGRAM); own.bind(('', 7007))");
        guest.expect("say(udp('198.51.100.2', 7007), 'x')", REFUSED);
        guest.expect("say(udp('169.254.77.7'), 'x')", REFUSED);
        guest.dials(A, 7, "ok");
    });
}

#[test]
fn a_private_address_needs_a_private_cidr_or_an_exact_domain() {
    outside(|world| {
        let (network, mut guest) = world.sandbox(allow(&["private.a.test"]));
        guest.expect("ask('https://private.a.test')['address']", "10.9.0.10");
        for rule in ["*", "0.0.0.0/0", "10.0.0.0/7", "*.a.test"] {
            network.set_policy(allow(&[rule]));
            guest.dials("10.9.0.10", 80, REFUSED);
        }
        guest.expect("query('private.a.test')", [0]);
        network.set_policy(allow(&["10.9.0.0/16"]));
        guest.dials("10.9.0.10", 80, "ok");
    });
}

#[test]
fn udp_goes_only_where_an_address_is_allowed() {
    outside(|world| {
        let (network, mut guest) = world.sandbox(allow(&[A, "b.test"]));
        guest.expect(&format!("peer = udp('{A}'); say(peer, 'ping')"), "ping");
        guest.expect("say(peer, 'abcdefg' * 3000) == 'abcdefg' * 3000", true);
        guest.expect("say(udp('b.test'), 'ping')", REFUSED);
        guest.expect(&format!("say(udp('{A}', 9), 'ping')"), REFUSED);
        // More sockets than are kept at once.
        guest.expect(&format!("all(say(udp('{A}'), 'x') == 'x' for _ in range(200))"), true);
        network.set_policy(Policy::default());
        guest.expect("say(peer, 'ping')", REFUSED);
    });
}
