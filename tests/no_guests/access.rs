//! Named tokens, and what each role may do.

use std::fs;

use serde_json::json;
use tempfile::TempDir;
use warmfork_tests::{Daemon, Finish, eventually, scratch};

use crate::daemon;
use crate::front_door::{from_windows, write};

const RUN: &str = "the-token-that-runs";
const BUILD: &str = "the-token-that-builds";
const ADMIN: &str = "the-token-of-an-admin";
/// The second is the SHA-256 of [`BUILD`].
const ACCESS: &str = r#"
[tokens.runner]
token = "the-token-that-runs"
role = "run"

[tokens.builder]
sha256 = "c8f60081ba2780a59fdd5abd00f08ba5e91357bbbb99730e26098cf731b16afa"
role = "build"
"#;

fn guarded() -> (Daemon, TempDir) {
    daemon(|command, folder| {
        command.args(["--access-file", &write(folder, "access.toml", from_windows(ACCESS))]);
        command.args(["--token-file", &write(folder, "token", ADMIN)]);
    })
}

#[test]
fn each_route_needs_its_role() {
    let (daemon, _folder) = guarded();
    let description = daemon.bearing(RUN).get("/openapi.json").json(200);
    let refused_to = |token: &str| {
        let mut refused = Vec::new();
        for (route, operations) in description["paths"].as_object().unwrap() {
            for method in operations.as_object().unwrap().keys().map(|it| it.to_uppercase()) {
                let path = route.replace(['{', '}'], "");
                assert!(daemon.send(&method, &path, &[], "").status == 401 || path == "/healthz");
                let reply = daemon.bearing(token).send(&method, &path, &[], "");
                refused.extend((reply.status == 403).then(|| format!("{method} {route}")));
            }
        }
        refused.sort();
        refused.join(", ")
    };
    assert_eq!(refused_to(ADMIN), "");
    assert_eq!(
        refused_to(BUILD),
        "DELETE /v1/pools/{tag}, DELETE /v1/workers/{name}/drain, GET /v1/workers, \
         POST /v1/workers/{name}/drain, PUT /v1/pools/{tag}"
    );
    assert_eq!(
        refused_to(RUN),
        "DELETE /v1/builds/{id}, DELETE /v1/pools/{tag}, DELETE /v1/workers/{name}/drain, \
         GET /v1/builds, GET /v1/builds/{id}, GET /v1/builds/{id}/log, GET /v1/workers, \
         POST /graph/sandbox, POST /v1/builds, POST /v1/snapshots, \
         POST /v1/snapshots/{tag}/compact, POST /v1/workers/{name}/drain, PUT /v1/pools/{tag}"
    );
    let port = json!({"port": 80, "host_port": 8080});
    daemon.bearing(BUILD).post("/v1/sandboxes/any/ports", port).refuses(
        403,
        "permission_denied",
        "host_port",
    );
}

#[test]
fn only_an_admin_names_a_path_or_learns_of_one() {
    let (daemon, folder) = guarded();
    write(folder.path(), "private", "");
    let near = folder.path().join("privat").display().to_string();
    let recipe = |text: String| ("/v1/builds", json!({"tag": "t", "recipe": text}));
    let copy = |table: &str| recipe(format!("[[{table}]]\ncopy = '{near}'\nto = '/'"));
    for (route, request) in [
        ("/v1/snapshots", json!({"tag": "t", "rootfs": near})),
        ("/v1/snapshots", json!({"tag": "t", "kernel": near})),
        ("/v1/snapshots", json!({"tag": "t", "image": format!("oci:{near}")})),
        ("/v1/builds", json!({"tag": "t", "image": near})),
        ("/v1/builds", json!({"tag": "t", "image": format!("docker-archive:{near}")})),
        ("/v1/builds", json!({"tag": "t", "folder": near})),
        recipe(format!("rootfs = '{near}'")),
        recipe(format!("kernel = '{near}'")),
        recipe("image = 'oci-archive:relative'".into()),
        copy("step"),
        copy("after_ready"),
    ] {
        let reply = daemon.bearing(BUILD).post(route, request);
        reply.refuses(403, "permission_denied", "a path on the server");
        assert!(!reply.text.contains("private"), "{}", reply.text);
    }
    let (route, request) = copy("step");
    daemon.bearing(ADMIN).post(route, request).refuses(400, "invalid_argument", "mean `private`");
}

#[test]
fn tokens_change_without_a_restart_and_a_bad_file_changes_nothing() {
    let (daemon, folder) = guarded();
    let status = |token: &str| daemon.bearing(token).get("/v1/sandboxes").status;
    let newcomer = "the-token-of-a-newcomer";
    let replaced = ACCESS.replace(RUN, newcomer).replace("\"run\"", "\"run\"\ntenant = 'new'");
    write(folder.path(), "access.toml", replaced + "[tenants.new]");
    eventually("the old token is void", || status(RUN) == 401);
    assert_eq!([status(newcomer), status(BUILD)], [200, 200]);
    assert!(folder.path().join("data/tenants/new").is_dir());

    write(folder.path(), "token", "another-token-of-an-admin");
    eventually("the admin's is void", || status(ADMIN) == 401);
    assert_eq!(status("another-token-of-an-admin"), 200);

    fs::remove_file(folder.path().join("access.toml")).unwrap();
    eventually("that is logged", || daemon.log().contains("kept the tokens"));
    assert_eq!([status(newcomer), status(RUN), daemon.get("/version").status], [200, 401, 401]);

    fs::remove_file(folder.path().join("token")).unwrap();
    write(folder.path(), "access.toml", "");
    eventually("an empty file lets nobody in", || status(newcomer) == 401);
    assert_eq!(daemon.get("/version").status, 401);
}

#[test]
fn a_mistake_in_the_file_is_named_without_any_token() {
    let folder = scratch();
    let table = |lines: &str| format!("[tokens.a]\n{}", lines.replace("TOKEN", RUN));
    for (text, cause) in [
        (table("token = 'TOKEN\nrole = 'run'"), "line 2"),
        (table("token = TOKEN\nrole = 'run'"), "line 2"),
        (table("role = 'TOKEN'"), "one of `run`, `build`, `admin`"),
        (table("TOKEN = 'run'"), "unknown field"),
        (table("token = 'TOKEN'\nrole = 'run'\ntennant = 'b'"), "`tennant`"),
        (table("token = 'TOKEN'"), "missing field `role`"),
        (table("role = 'run'"), "either `token` or `sha256`"),
        (table("role = 'run'\nsha256 = 'TOKEN'"), "64 hexadecimal"),
        (table("role = 'run'\ntoken = 'short'"), "under 16 bytes"),
        (table("role = 'run'\ntoken = 'TOKEN'\ntenant = 'b'"), "no [tenants.NAME]"),
        (table("role = 'admin'\ntoken = 'TOKEN'\ntenant = 'b'\n[tenants.b]"), "leave `tenant` out"),
        (
            table("role = 'run'\ntoken = 'TOKEN'\n[tokens.b]\nrole = 'admin'\ntoken = 'TOKEN'"),
            "same token",
        ),
        (format!("[tokens]\na = '{RUN}'"), "invalid type"),
        ("[tenants.'../up']".into(), "not a tenant's name"),
        ("[tenants.a]\nsandboxes = -1".into(), "line 2"),
    ] {
        let path = write(folder.path(), "access.toml", text);
        let refusal = Daemon::command(folder.path()).args(["--access-file", &path]).finish();
        refusal.fails(1, &[&path, cause]);
        assert!(!refusal.stderr.contains(RUN), "{refusal:?}");
    }
}
