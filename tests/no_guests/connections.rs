//! Who may connect, under which name, and how slowly.

use std::fs::{self, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;
use warmfork_tests::{
    Daemon, Finish, eventually, limit_descriptors, scaled, scratch, tool, variable, warmfork,
};

use crate::daemon;

/// All that the daemon says before it hangs up, to a client that sends these pieces.
fn hear(daemon: &Daemon, pieces: impl IntoIterator<Item = String> + Send) -> String {
    let (stream, mut reply) = (TcpStream::connect(&daemon.address).unwrap(), Vec::new());
    stream.set_read_timeout(Some(Duration::from_secs(scaled(60)))).unwrap();
    let read = std::thread::scope(|scope| {
        scope.spawn(|| pieces.into_iter().try_for_each(|it| (&stream).write_all(it.as_bytes())));
        let read = (&stream).read_to_end(&mut reply);
        let _ = stream.shutdown(std::net::Shutdown::Both);
        read
    });
    assert!(!read.is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock), "it never hung up");
    String::from_utf8_lossy(&reply).into()
}

fn dripping(piece: &str) -> impl Iterator<Item = String> + Send {
    std::iter::repeat(piece.to_owned()).inspect(|_| std::thread::sleep(Duration::from_millis(100)))
}

#[test]
fn a_web_page_cannot_drive_it() {
    let (daemon, _folder) = daemon(|command, _| _ = command.args(["--allow-host", "Proxy.test"]));
    let ask = |headers: &str| {
        hear(&daemon, [format!("GET /version HTTP/1.1\r\nConnection: close\r\n{headers}\r\n\r\n")])
    };
    for own in [
        "Host: localhost:8889",
        "Host: [::1]:1",
        "Host: 127.0.0.1",
        "Host: proxy.TEST.",
        "Host: proxy.test\r\nOrigin: https://proxy.test",
    ] {
        assert!(ask(own).starts_with("HTTP/1.1 200"), "{own}");
    }
    for (foreign, code) in [
        ("Host: page.test:8889", "foreign_host"),
        ("Host: page.test\r\nOrigin: http://page.test", "foreign_host"),
        ("Host: localhost.page.test", "foreign_host"),
        ("Host: 127.0.0.1.page.test", "foreign_host"),
        ("Host: localhost:8889\r\nOrigin: http://page.test", "foreign_origin"),
        ("Host: localhost:8889\r\nOrigin: http://localhost:3000", "foreign_origin"),
        ("Host: localhost:8889\r\nOrigin: null", "foreign_origin"),
        ("Host: localhost:8889\r\nSec-Fetch-Site: cross-site", "foreign_origin"),
    ] {
        let reply = ask(foreign);
        assert!(reply.starts_with("HTTP/1.1 403") && reply.contains(code), "{foreign}: {reply}");
    }
}

#[test]
fn slow_and_oversized_requests_are_cut_off() {
    let (daemon, _folder) = daemon(|command, _| _ = command.args(["--client-timeout-secs", "1"]));
    let head = "PUT /kv/page HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n".to_owned();
    assert_eq!(hear(&daemon, []), "");
    assert_eq!(hear(&daemon, [head.clone()].into_iter().chain(dripping("x"))), "");
    let reply = hear(&daemon, [format!("{head}Content-Length: 9\r\n\r\nhalf")]);
    assert!(reply.starts_with("HTTP/1.1 408") && reply.contains("request_timeout"), "{reply}");
    hear(
        &daemon,
        [format!("{head}Content-Length: 99999\r\n\r\n")].into_iter().chain(dripping("x")),
    );
    assert_eq!(daemon.get("/kv/page").status, 404);
    assert!(
        !hear(&daemon, [format!("{head}X: {}\r\n\r\n", "x".repeat(1 << 20))]).contains(" 201 ")
    );
    assert_eq!(daemon.get("/kv/page").status, 404);
}

#[test]
fn idle_connections_leave_descriptors_for_the_rest() {
    let (daemon, _folder) = daemon(|command, _| limit_descriptors(command, 400));
    // A reply shows that it has its place.
    let idle = [(); 100].map(|()| {
        let mut stream = TcpStream::connect(&daemon.address).unwrap();
        stream.write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        stream.read_exact(&mut [0]).unwrap();
        stream
    });
    let ask = || hear(&daemon, ["GET /healthz HTTP/1.0\r\n\r\n".to_owned()]);
    assert_eq!(ask(), "");
    drop(idle);
    eventually("there is room again", || ask().contains(" 200 "));
}

#[test]
fn a_body_that_keeps_coming_may_take_longer_than_the_limit() {
    let (daemon, _folder) = daemon(|command, _| _ = command.args(["--client-timeout-secs", "5"]));
    let (piece, count) = ("x".repeat(4096), scaled(60) as usize);
    let head = format!(
        "PUT /kv/page HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
        piece.len() * count
    );
    let reply = hear(&daemon, [head].into_iter().chain(dripping(&piece).take(count)));
    assert!(reply.starts_with("HTTP/1.1 201"), "{reply}");
}

#[test]
fn a_unix_socket_serves_its_owner_or_a_group() {
    let folder = scratch();
    let socket = folder.path().join("a b.sock");
    let (url, data) = (format!("unix:{}", socket.display()), folder.path().join("data"));
    let serve = || warmfork(&data, &["serve", "--min-isolation", "process", "--bind", &url]);
    let mode = || fs::metadata(&socket).unwrap().permissions().mode() & 0o777;
    let first = Daemon::start(&mut serve());
    assert_eq!(mode(), 0o600);
    serve().finish().fails(1, &["cannot listen", "in use"]);

    let by_curl = ["-sS", "--unix-socket", &first.address, "http://any.test/v1/sandboxes"];
    assert_eq!(tool("curl", &by_curl), "[]");
    assert_eq!(warmfork(&data, &["ls", "--json", "--url", &url]).finish().ok(), "[]\n");
    let mut sdk =
        Command::new(Path::new(&variable("WARMFORK_TEST_CLIENTS")).join("sdk/bin/python"));
    let both = "import asyncio, warmfork as w\n\
        print(w.Client().sandboxes(), asyncio.run(w.AsyncClient().sandboxes()))";
    sdk.args(["-Bc", both]).env("PYTHONPATH", "../sdk/python/src").env("WARMFORK_URL", &url);
    assert_eq!(sdk.finish().ok(), "[] []\n");

    // A killed daemon leaves its socket, and the next takes its place.
    first.stop(Signal::KILL);
    fs::set_permissions(folder.path(), Permissions::from_mode(0o2750)).unwrap();
    let second = Daemon::start(&mut serve());
    assert_eq!(mode(), 0o660);

    // One that is still finishing a request leaves its successor's alone.
    let mut slow = std::os::unix::net::UnixStream::connect(&socket).unwrap();
    write!(slow, "PUT /kv/key HTTP/1.1\r\nContent-Length: 1\r\nExpect: 100-continue\r\n\r\n")
        .unwrap();
    slow.read_exact(&mut [0]).unwrap();
    warmfork_tests::signal(second.pid(), Signal::TERM);
    let connects = || std::os::unix::net::UnixStream::connect(&socket).is_ok();
    eventually("it has stopped listening", || !connects());
    let third = std::thread::scope(|scope| {
        let third = scope.spawn(|| Daemon::start(&mut serve()));
        eventually("its successor listens", connects);
        drop(slow);
        third.join().unwrap()
    });
    assert!(connects());
    assert!(third.stop(Signal::TERM).success() && !socket.exists());

    fs::write(&socket, "kept").unwrap();
    serve().finish().fails(1, &["cannot listen"]);
    assert_eq!(fs::read_to_string(&socket).unwrap(), "kept");
}
