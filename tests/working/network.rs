use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::path::Path;
use std::process::Command;

use serde_json::json;
use warmfork_tests::{Finish, Sandbox, assert_fields, size, variable};

use super::noise;
use super::processes::Process;
use crate::building::Workshop;

/// Echoes each connection, on the port and in the family that it is given.
const ECHO: &str = "
import socket, sys, threading
def echo(client):
    while data := client.recv(65536): client.sendall(data)
    client.close()
server = socket.create_server((sys.argv[1], int(sys.argv[2])), family=socket.AF_INET6 if ':' in sys.argv[1] else socket.AF_INET)
print('up', flush=True)
while True: threading.Thread(target=echo, args=server.accept()[:1]).start()";

pub fn serve_echo(sandbox: &Sandbox, address: &str, port: &str) {
    Process::start(sandbox, json!({"args": ["python3", "-c", ECHO, address, port]}))
        .await_output("up");
}

pub fn echoed(address: &str, bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let (stream, mut reply) = (TcpStream::connect(address)?, Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write)));
        (&stream).read_to_end(&mut reply)
    })?;
    Ok(reply)
}

pub fn a_port_is_reached_with_no_network(shop: &Workshop) {
    let sandbox = shop.sandbox_with(json!({"ports": [7000]}));
    assert_fields!(sandbox.info, {"network": null});
    let address = sandbox.info["ports"][0]["address"].as_str().unwrap().to_owned();
    assert!(echoed(&address, b"").is_err(), "a port with no server resets its client");
    serve_echo(&sandbox, "127.0.0.1", "7000");
    assert_eq!(sandbox.sh("tail -n +3 /proc/net/dev | cut -d: -f1 | grep -c eth || true"), "0");
    std::thread::scope(|scope| {
        for bytes in [noise(size(300_000, 5_000_000)), noise(1), noise(70_000)] {
            let address = &address;
            scope.spawn(move || assert!(echoed(address, &bytes).unwrap() == bytes));
        }
    });

    let taken: u16 = address.rsplit(':').next().unwrap().parse().unwrap();
    sandbox.post("ports", json!({"port": 7001, "host_port": taken})).refuses(
        409,
        "port_in_use",
        &address,
    );
    assert_fields!(sandbox.post("ports", json!({"port": 7000})).json(201), {"address": address});
    let mut open = TcpStream::connect(&address).unwrap();
    open.write_all(b"x").and_then(|()| open.read_exact(&mut [0])).unwrap();
    shop.api.delete(&format!("{}/ports/7000", sandbox.path())).json(204);
    assert!(open.read_exact(&mut [0]).is_err());
    shop.api.delete(&format!("{}/ports/7000", sandbox.path())).refuses(
        404,
        "port_not_found",
        "7000",
    );
}

/// Runs a script of `tests/` beside a daemon of its own, on a host that has a firewall and whose
/// only outside is mock servers.
pub fn run_outside(data_dir: &Path, tag: &str, python: &str, arguments: &[&str]) {
    let mut command = Command::new("python3");
    command.current_dir(env!("CARGO_MANIFEST_DIR"));
    command.args(["clients/outside.py", "--setup", ". clients/firewall.sh", "--"]);
    command.args(["python3", "clients/with_daemon.py", python]).args(arguments);
    command.env("WARMFORK_BIN", variable("WARMFORK_BIN")).env("WARMFORK_DATA_DIR", data_dir);
    command.env("WARMFORK_TEST_TAG", tag).env("WARMFORK_MIN_ISOLATION", "process");
    command.finish().ok();
}

pub fn egress_is_what_was_allowed(shop: &Workshop) {
    run_outside(shop.data_dir, &(shop.python)(), "python3", &["clients/egress.py"]);
}
