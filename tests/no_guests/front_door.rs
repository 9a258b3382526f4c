//! The token, TLS and the audit log.

use std::fs;
use std::path::Path;

use serde_json::Value;
use warmfork_tests::{Daemon, Finish, assert_fields, eventually, scratch, tool, warmfork};

use crate::daemon;

const TOKEN: &str = "0123456789abcdef0123";

pub fn write(folder: &Path, name: &str, bytes: impl AsRef<[u8]>) -> String {
    fs::write(folder.join(name), bytes).unwrap();
    folder.join(name).to_str().unwrap().into()
}

/// As a Windows editor would save it.
pub fn from_windows(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

#[test]
fn every_path_but_health_needs_the_token() {
    let (daemon, _folder) = daemon(|command, folder| {
        command
            .args(["--token-file", &write(folder, "token", from_windows(&format!("{TOKEN}\n")))]);
    });
    daemon.get("/healthz").json(200);
    daemon.get("/healthz/").refuses(404, "route_not_found", "/healthz/");
    for path in
        ["/version", "/metrics", "/openapi.json", "/v1/sandboxes", "/nowhere", "/v1/snapshots/t"]
    {
        daemon.get(path).refuses(401, "unauthorized", "missing bearer token");
    }
    let with =
        |value: String| daemon.send("GET", "/version", &[&format!("Authorization: {value}")], "");
    with(format!("Bearer {TOKEN}")).json(200);
    with(format!("Bearer  {TOKEN} ")).json(200);
    with(format!("bearer {TOKEN}")).json(200);
    with(format!("Digest {TOKEN}")).refuses(401, "unauthorized", "missing bearer token");
    assert_eq!(daemon.get("/version").header("www-authenticate"), Some("Bearer"));
    with(format!("Bearer {TOKEN}0")).refuses(401, "unauthorized", "invalid bearer token");
}

#[test]
fn an_unsafe_start_is_refused() {
    let folder = scratch();
    let serve = |arguments: &[&str]| Daemon::command(folder.path()).args(arguments).finish();
    let two_lines = format!("{TOKEN}\n{TOKEN}");
    let tokens: [(&[u8], _); 4] = [
        (b"short\n", "under 16 bytes"),
        (b"CHANGE_ME_before_use", "placeholder"),
        (two_lines.as_bytes(), "one line"),
        (b"\xff\xfe0\x001\x00", "not UTF-8"),
    ];
    for (token, cause) in tokens {
        serve(&["--token-file", &write(folder.path(), "token", token)]).fails(1, &[cause]);
    }
    serve(&["--token-file", "/no/token"]).fails(1, &["/no/token"]);
    serve(&["--tls-cert", "cert.pem"]).fails(2, &["--tls-key"]);
    serve(&["--branch-concurrency", "0"]).fails(2, &["branch-concurrency"]);
    let not_pem = write(folder.path(), "not.pem", "hello");
    serve(&["--tls-cert", &not_pem, "--tls-key", &not_pem]).fails(1, &["no PEM certificate"]);
    warmfork(folder.path(), &["serve", "--bind", "0.0.0.0:0"]).finish().fails(1, &["--token-file"]);
}

/// A key and its certificate, which is its own authority.
fn self_signed() -> String {
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout - -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    tool("openssl", &request.split(' ').collect::<Vec<_>>())
}

#[test]
fn tls_replaces_http_and_its_certificate_is_renewed() {
    let pem = self_signed();
    let (daemon, folder) = daemon(|command, folder| {
        let both = write(folder, "windows.pem", from_windows(&pem));
        command.env("FORKD_TLS_CERT", &both).env("FORKD_TLS_KEY", &both);
    });
    let (trusted, url) =
        (write(folder.path(), "trusted.pem", &pem), format!("https://{}", daemon.address));
    for version in ["1.2", "1.3"] {
        let options =
            ["-sS", "--cacert", &trusted, &format!("--tlsv{version}"), "--tls-max", version];
        assert_eq!(
            tool("curl", &[&options[..], &[&format!("{url}/healthz")]].concat()),
            r#"{"ok":true}"#
        );
    }
    let list = |url: &str| warmfork(folder.path(), &["ls", "--json", "--url", url]);
    assert_eq!(list(&url).env("SSL_CERT_FILE", &trusted).finish().ok(), "[]\n");
    list(&url).finish().fails(1, &["certificate"]);
    list(&daemon.url()).finish().fails(1, &["cannot reach"]);

    write(folder.path(), "windows.pem", "half of one");
    eventually("it is refused", || daemon.log().contains("kept the certificate"));
    list(&url).env("SSL_CERT_FILE", &trusted).finish().ok();
    let renewed = write(folder.path(), "windows.pem", self_signed());
    eventually("it is taken", || daemon.log().contains("reloaded the certificate"));
    list(&url).env("SSL_CERT_FILE", &renewed).finish().ok();
    list(&url).env("SSL_CERT_FILE", &trusted).finish().fails(1, &["certificate"]);
}

#[test]
fn the_audit_log_has_a_line_for_each_request() {
    let (daemon, folder) = daemon(|command, folder| {
        command
            .env("FORKD_AUDIT_LOG", folder.join("logs/audit"))
            .env("FORKD_TOKEN_FILE", write(folder, "token", TOKEN));
    });
    let (agent, token) =
        (r#"User-Agent: a "quoted" \ agent"#, format!("Authorization: Bearer {TOKEN}"));
    let named = daemon.with("X-Request-Id: mine-1");
    let own = named.send("DELETE", "/v1/sandboxes/s?secret=1", &[agent, &token], "");
    let made_up = daemon.with("X-Request-Id: not \"plain\"").get("/version");
    assert_eq!(own.header("x-request-id"), Some("mine-1"));
    assert_eq!(made_up.header("x-request-id").unwrap().len(), 16);
    let log = fs::read_to_string(folder.path().join("logs/audit")).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(lines.len(), 2);
    assert_fields!(lines[0], {"method": "DELETE", "path": "/v1/sandboxes/s", "status": 404, "ua": r#"a "quoted" \ agent"#});
    assert_fields!(lines[0], {"request_id": "mine-1", "token": "token-file", "tenant": null});
    assert_fields!(lines[1], {"path": "/version", "status": 401, "ua": "", "token": null, "request_id": made_up.header("x-request-id")});
    assert!(
        lines[0]["latency_us"].is_u64()
            && lines[0]["ts"].as_str().unwrap().len() == "2026-01-01T00:00:00Z".len()
    );
    assert!(!log.contains(TOKEN) && !daemon.log().contains(TOKEN));

    let [current, rotated] = ["logs/audit", "logs/audit.1"].map(|name| folder.path().join(name));
    fs::rename(&current, &rotated).unwrap();
    daemon.get("/healthz").json(200);
    assert_eq!(fs::read_to_string(rotated).unwrap(), log);
    assert!(fs::read_to_string(current).unwrap().contains("/healthz"));
}
