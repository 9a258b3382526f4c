//! Keys that the host adds to requests.

use serde_json::Value;
use warmfork_net::{Credential, Policy};

use crate::guest::Guest;
use crate::world::{RESET, allow, outside};

fn with_key(domain: &str, key: &str, allow_plain_http: bool, rules: &[&str]) -> Policy {
    let headers = vec![("X-Key".into(), key.into())];
    let credential = Credential::new(domain, headers, allow_plain_http).unwrap();
    Policy { credentials: vec![credential], ..allow(rules) }
}

/// The key that the server saw.
#[track_caller]
fn key(guest: &mut Guest, request: &str) -> Value {
    let seen = guest.eval(&format!("ask({request})"));
    assert!(seen.is_object(), "{request}: {seen}");
    seen["headers"]["x-key"].clone()
}

#[test]
fn each_request_of_a_kept_connection_gets_the_current_key() {
    outside(|world| {
        let (network, mut guest) = world.sandbox(with_key("api.test", "one", false, &[]));
        let first = guest.eval("api = web('https://api.test'); ask(api, '/v1?q=1', Own='kept')");
        assert_eq!(first["path"], "/v1?q=1");
        assert_eq!(
            (&first["headers"]["x-key"], &first["headers"]["own"]),
            (&"one".into(), &"kept".into())
        );
        assert_eq!(key(&mut guest, "api, **{'x-key': 'placeholder'}"), "one");
        network.set_policy(with_key("api.test", "two", false, &[]));
        assert_eq!(key(&mut guest, "api"), "two");
        guest.expect("ask(api)['connection']", first["connection"].clone());
        network.set_policy(allow(&["api.test"]));
        guest.expect("socket.socket(fileno=api.sock.detach()).makefile('rb').read()", RESET);
        assert_eq!(key(&mut guest, "'https://api.test'"), Value::Null);
    });
}

#[test]
fn strict_clients_accept_the_certificate() {
    outside(|world| {
        let (_network, mut guest) = world.sandbox(with_key("api.test", "secret", false, &[]));
        std::fs::write(world.folder.path().join("own.pem"), world.authority.certificate_pem())
            .unwrap();
        let seen = guest.eval("json.loads(sh('curl -sS --cacert own.pem https://api.test'))");
        assert_eq!(seen["headers"]["x-key"], "secret");
        guest.eval("strict = ssl.create_default_context(cafile='own.pem'); strict");
        guest.eval("strict.verify_flags |= ssl.VERIFY_X509_STRICT; strict");
        guest.expect("strict.wrap_socket(dial('api.test', 443), server_hostname='api.test')", "ok");
    });
}

#[test]
fn no_other_host_gets_the_key() {
    outside(|world| {
        let (_network, mut guest) = world.sandbox(with_key("api.test", "secret", true, &["*"]));
        assert_eq!(key(&mut guest, "'http://api.test'"), "secret");
        guest.expect("ask('https://api.test', Host='beside-api.test')", 421);
        guest.expect("ask('https://api.test', 'https://beside-api.test/', Host='api.test')", 400);
        guest.expect("ask('https://api.test', Host='api.test@beside-api.test')", 400);
        guest.expect("ask('https://api.test', Host='api.test', host='beside-api.test')", 400);
        guest.expect("ask('https://api.test', '/', 'TRACE')", 405);
        for request in [
            "'https://beside-api.test'",
            "'https://beside-api.test', Host='api.test'",
            "'http://api.test', Host='beside-api.test'",
            "'http://b.test', Host='api.test'",
        ] {
            assert_eq!(key(&mut guest, request), Value::Null, "{request}");
        }
    });
}

#[test]
fn a_key_goes_only_to_a_proven_server_unless_plain_http_is_allowed() {
    outside(|world| {
        let (network, mut guest) = world.sandbox(with_key("api.test", "secret", false, &[]));
        assert_eq!(key(&mut guest, "'http://api.test'"), Value::Null);
        network.set_policy(with_key("api.test:8080", "secret", true, &["api.test"]));
        assert_eq!(key(&mut guest, "'http://api.test:8080'"), "secret");
        assert_eq!(key(&mut guest, "'http://api.test'"), Value::Null);
        network.set_policy(with_key("uncertified.test", "secret", false, &[]));
        guest.expect("ask('https://uncertified.test')", 502);
    });
}

#[test]
fn bodies_stream_and_upgrades_pass() {
    outside(|world| {
        let (_network, mut guest) = world.sandbox(with_key("api.test", "secret", false, &[]));
        guest.expect("ask('https://api.test', '/', 'PUT', bytes(5**10))['body_length']", 9_765_625);
        guest.expect("download('https://api.test', 5_000_000)", true);
        let mut begin = |request: &str, header: &str| {
            let head = format!(r"{request} HTTP/1.1\r\nHost: api.test\r\n{header}\r\n\r\n");
            guest.eval(&format!("s = secure('api.test', 'api.test'); s.send(b'{head}')"));
            let reply = guest.eval(r"head = until(s, '\r\n\r\n'); s.send(b'4\r\nping\r\n'); head");
            // It comes back while the request is still open.
            guest.expect("until(s, 'ping')", "4\r\nping");
            reply.as_str().unwrap().to_owned()
        };
        assert!(begin("POST /chunks", "Transfer-Encoding: chunked").starts_with("HTTP/1.1 200"));
        let upgraded = begin("GET /upgrade", r"Connection: Upgrade\r\nUpgrade: echo");
        assert!(upgraded.starts_with("HTTP/1.1 101") && upgraded.contains("Connection: Upgrade"));
        guest.expect("api = web('https://api.test'); ask(api, '/hangup')['path']", "/hangup");
        guest.expect("len(api.sock.recv(1))", 0);
    });
}
