//! What can be done with volumes without a microVM.

use std::path::Path;
use std::process::Command;

use serde_json::json;
use warmfork_tests::{Finish, assert_fields, variable};

use crate::network::isolated;
use crate::world::*;

const PYTHON: &str = "
import warmfork
client = warmfork.Client()
made = client.create_volume('py', size_mib=32, mode='async', max_loss_secs=9)
assert (made.mode, made.max_loss_secs, made.sandbox) == ('async', 9, None), made
assert client.fork_volume('py', 'py2') == client.volume('py2') == client.volumes()[1]
client.delete_volume('py')
def refusal(call):
    try: call()
    except warmfork.WarmforkError as error: return type(error).__name__
mounts = [{'name': 'py2', 'path': '/data'}]
print(refusal(lambda: client.create_volume('py2')), refusal(lambda: client.fork('base', volumes=mounts)))
with client.fork('base', explain=True) as sandbox:
    print(sandbox.info.worker, sandbox.info.placement[:6], sandbox.info.restored, sandbox.info.volumes)
";

const TYPESCRIPT: &str = "
const { Client } = await import(process.argv[1]);
const client = new Client();
const made = await client.createVolume('ts', { sizeMib: 32, mode: 'async', maxLossSecs: 9 });
await client.forkVolume('ts', 'ts2');
await client.deleteVolume('ts');
const refusal = await client.createVolume('ts2').catch((error) => error.name);
const { info } = await client.fork('base', { explain: true });
console.log(made.maxLossSecs, (await client.volume('ts2')).forkedFrom, (await client.volumes()).length, refusal);
console.log(info.worker, info.placement.slice(0, 6), info.restored, info.volumes);
";

#[test]
fn volumes_are_named_across_the_fleet_and_kept_from_other_tenants() {
    isolated(|| {
        let world = World::new();
        let [a, b] = ["a", "b"].map(|name| world.worker(name, &[]));
        let made = a.post("/v1/volumes", json!({"name": "home"})).json(201);
        assert_fields!(made, {"size_mib": 10240, "mode": "sync", "committed_at_unix": null});
        assert_eq!(b.get("/v1/volumes/home").json(200), made);
        b.post("/v1/volumes", json!({"name": "home"})).refuses(409, "volume_exists", "home");
        b.post("/v1/volumes/home/fork", json!({"name": "home"})).refuses(409, "volume_exists", "");
        for (request, cause) in [
            (json!({"name": "../other"}), "name"),
            (json!({"name": "tiny", "size_mib": 15}), "size_mib"),
            (json!({"name": "mixed", "max_loss_secs": 3}), "async"),
        ] {
            a.post("/v1/volumes", request).refuses(400, "invalid_argument", cause);
        }

        let tenant = b.bearing_only(TENANT);
        tenant.get("/v1/volumes/home").refuses(404, "volume_not_found", "home");
        tenant.post("/v1/volumes", json!({"name": "home", "size_mib": 600})).json(201);
        let over = tenant.post("/v1/volumes/home/fork", json!({"name": "copy"}));
        over.refuses(403, "quota_exceeded", "storage_mib");
        tenant.delete("/v1/volumes/home").json(204);
        assert_eq!(field(&listed(&a, "/v1/volumes"), "name"), ["home"]);

        build_base(&a, "base");
        let create = |path: &str| {
            let volumes = json!([{"name": "home", "path": path}]);
            b.post("/v1/sandboxes", json!({"snapshot_tag": "base", "volumes": volumes}))
        };
        create("/proc/data").refuses(400, "invalid_argument", "/proc/data");
        create("/data").refuses(503, "unavailable", "microVM");
        assert_fields!(a.get("/v1/volumes/home").json(200), {"sandbox": null});
    })
}

#[test]
fn both_sdks_know_volumes_and_placements() {
    isolated(|| {
        let world = World::new();
        let a = world.worker("a", &[]);
        build_base(&a, "base");
        let output = |client: &mut Command| {
            client.env("WARMFORK_URL", a.url()).env("WARMFORK_TOKEN", ADMIN);
            client.env("NO_PROXY", "*").env("no_proxy", "*").finish().ok()
        };
        let python = Path::new(&variable("WARMFORK_TEST_CLIENTS")).join("sdk/bin/python");
        let printed = output(
            Command::new(python).env("PYTHONPATH", "../sdk/python/src").args(["-c", PYTHON]),
        );
        assert_eq!(printed, "Conflict Unavailable\na a cost None []\n");
        let package = std::fs::canonicalize("../sdk/typescript/dist/index.js").unwrap();
        let node = ["--input-type=module", "-e", TYPESCRIPT];
        let printed = output(Command::new("node").args(node).arg(package));
        assert_eq!(printed, "9 ts 2 Conflict\na a cost null []\n");
    })
}
