//! Any worker answers for every sandbox.

use serde_json::json;
use warmfork_tests::{Finish, JSON, assert_fields, output_of};

use crate::network::isolated;
use crate::world::*;

#[test]
fn calls_streams_and_callbacks_reach_their_owner() {
    isolated(|| {
        let world = World::new();
        let [a, b, c] = world.three(&[]);
        build_base(&b, "base");
        let own =
            b.pinned().fork_with(json!({"snapshot_tag": "base", "labels": {"run": "1"}})).remove(0);
        let far = a.sandbox(own.id());
        assert_fields!(far.info, {"worker": "b", "status": "running"});

        sync(&c, "base");
        let writes = world.etcd.revision();
        (0..60).for_each(|n| assert_eq!(far.sh(&format!("echo {n}")), n.to_string()));
        // Workers that have just started elect two collectors, and each tells of a tenant's usage.
        assert!(world.etcd.revision() - writes <= 5);

        let bytes: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(24 << 20).collect();
        let file = format!("{}/files?path=/tmp/a%20b", own.path());
        a.put_bytes(&file, &bytes).json(200);
        assert!(c.get(&file).bytes == bytes);
        c.get(&format!("{}/files?path=/none", own.path())).refuses(404, "file_not_found", "/none");

        let script = "echo first; read line; echo $line";
        let process =
            far.post("processes", json!({"args": ["sh", "-c", script], "stdin": true})).json(201);
        let process =
            format!("{}/processes/{}", own.path(), process["id"].to_string().trim_matches('"'));
        let mut output = c.follow(&format!("{process}/output?follow=true"));
        assert_eq!(output_of(&[output.event()], "stdout"), "first\n");
        a.send("POST", &format!("{process}/stdin"), &[], "second\n").json(204);
        assert_eq!(output_of(&[output.event()], "stdout"), "second\n");

        let mut run = a.converse(
            "/v1/run",
            json!({"code": "print(await ask(6))", "callbacks": ["ask"], "rung": "monty"}),
        );
        let call = format!("/v1/calls/{}", run.call()["id"].as_str().unwrap());
        c.post(&call, json!({"result": 42})).json(204);
        assert_fields!(run.result(), {"stdout": "42\n"});
        b.post(&call, json!({"result": 1})).refuses(404, "call_not_found", "no such call");

        let others = c.pinned().fork_many("base", 2);
        a.send("PATCH", &others[0].path(), &[JSON], r#"{"labels": {"run": "1"}}"#).json(200);
        assert_eq!(listed(&a, "/v1/sandboxes").len(), 3);
        assert_eq!(listed(&b.pinned(), "/v1/sandboxes").len(), 1);
        let deleted = a.delete("/v1/sandboxes?label=run%3D1").json(200);
        assert_eq!(deleted["deleted"].as_array().unwrap().len(), 2);
        assert_eq!(field(&listed(&b, "/v1/sandboxes"), "id"), [others[1].id()]);
        far.post("ping", json!({})).refuses(404, "sandbox_not_found", own.id());

        let workspace = json!({"name": "w", "snapshot_tag": "base"});
        let mut statuses = std::thread::scope(|scope| {
            let create =
                |api: &warmfork_tests::Api| api.post("/v1/workspaces", workspace.clone()).status;
            [&*b, &*c].map(|api| scope.spawn(move || create(api))).map(|call| call.join().unwrap())
        });
        statuses.sort();
        assert_eq!(statuses, [201, 409]);
        a.post("/v1/workspaces", workspace).refuses(409, "workspace_exists", "w");
        assert_eq!(field(&listed(&b, "/v1/workspaces"), "name"), ["w"]);
        a.delete("/v1/workspaces/w").json(204);
        c.get("/v1/workspaces/w").refuses(404, "workspace_not_found", "w");
        let build = &listed(&a, "/v1/builds")[0];
        assert_fields!(c.get(&format!("/v1/builds/{}", build["id"].as_str().unwrap())).json(200), {"tag": "base"});

        let nodes = world
            .command(&a.data_dir, &["nodes", "--url", &a.url(), "--token", ADMIN])
            .finish()
            .ok();
        let names: Vec<_> = nodes.lines().map(|line| line.split(' ').next().unwrap()).collect();
        assert_eq!(names, ["NAME", "a", "b", "c"]);
        a.with("Warmfork-Worker: d").get("/v1/pools").refuses(404, "worker_not_found", "\"d\"");
    })
}

#[test]
fn roles_tenants_and_quotas_hold_across_workers() {
    isolated(|| {
        let world = World::new();
        let workers = world.three(&[]);
        let [a, b, c] = &workers;
        build_base(&a.with("Warmfork-Tenant: lab"), "own");
        build_base(a, "base");
        let (tenant, runner) =
            (b.bearing_only(TENANT), b.bearing_only(RUNNER).with("Warmfork-Worker: a"));
        assert_eq!(field(&listed(&tenant, "/v1/snapshots"), "tag"), ["own"]);
        let admins = a.pinned().fork("base");
        tenant.get(&admins.path()).refuses(404, "sandbox_not_found", admins.id());
        tenant.with("Warmfork-Worker: a").get(&admins.path()).refuses(
            404,
            "sandbox_not_found",
            admins.id(),
        );
        runner.with("Warmfork-Role: admin").delete("/v1/snapshots/base").refuses(
            403,
            "permission_denied",
            "build",
        );
        for api in [&runner, &**c] {
            api.post("/peer/held", json!([])).refuses(404, "route_not_found", "/peer/held");
        }

        // Twelve at once, over all the workers, against a quota of five.
        let apis = workers
            .each_ref()
            .map(|it| it.bearing_only(TENANT).with(&format!("Warmfork-Worker: {}", it.name)));
        let create =
            |index: usize| apis[index % 3].post("/v1/sandboxes", json!({"snapshot_tag": "own"}));
        let replies: Vec<_> = std::thread::scope(|scope| {
            let calls: Vec<_> = (0..12).map(|index| scope.spawn(move || create(index))).collect();
            calls.into_iter().map(|call| call.join().unwrap()).collect()
        });
        let (made, refused): (Vec<_>, Vec<_>) =
            replies.into_iter().partition(|it| it.status == 201);
        refused.iter().for_each(|reply| reply.refuses(403, "quota_exceeded", "sandboxes is 5"));
        assert!((1..=5).contains(&made.len()), "{}", made.len());
        (made.len()..5).for_each(|index| drop(create(index).json(201)));
        (0..3).for_each(|index| create(index).refuses(403, "quota_exceeded", "5 in use"));
        for index in 0..3 {
            let victim = &field(&listed(&tenant, "/v1/sandboxes"), "id")[0];
            tenant.delete(&format!("/v1/sandboxes/{victim}")).json(204);
            create(index).json(201);
        }
    })
}

#[test]
fn an_idempotency_key_holds_across_workers_and_their_loss() {
    isolated(|| {
        let world = World::new();
        let mut workers = world.three(&[SHORT_LEASE]);
        build_base(&workers[0], "base");
        let create = |api: &warmfork_tests::Api, key: &str, n: usize| {
            api.with(&format!("Idempotency-Key: {key}"))
                .post("/v1/sandboxes", json!({"snapshot_tag": "base", "n": n}))
        };
        let replies: Vec<_> = std::thread::scope(|scope| {
            let calls: Vec<_> = workers
                .iter()
                .map(|it| &**it)
                .map(|api| scope.spawn(move || create(api, "one", 3)))
                .collect();
            calls.into_iter().map(|call| call.join().unwrap()).collect()
        });
        assert!(replies.iter().all(|reply| reply.json(201) == replies[0].json(201)));
        assert_eq!(
            replies.iter().filter(|it| it.header("idempotent-replayed").is_some()).count(),
            2
        );
        assert_eq!(listed(&workers[2], "/v1/sandboxes").len(), 3);
        create(&workers[1], "one", 2).refuses(409, "idempotency_conflict", "another body");

        // The worker that was asked dies once the sandboxes are made, and before it answers.
        let [_, b, c] = &mut workers;
        c.stop(rustix::process::Signal::TERM);
        c.command.env("WARMFORK_DIE_AT", "create.placed");
        c.start();
        c.sees(3);
        let doomed = c.with("Idempotency-Key: two");
        assert_eq!(
            doomed.try_send("POST", "/v1/sandboxes", &json!({"snapshot_tag": "base", "n": 2})),
            ""
        );
        c.wait();
        let made = field(&listed(b, "/v1/sandboxes"), "id");
        let again: Vec<_> = serde_json::from_value(create(b, "two", 2).json(201)).unwrap();
        assert_eq!((made.len(), listed(b, "/v1/sandboxes").len()), (5, 5));
        assert!(again.len() == 2 && field(&again, "id").iter().all(|id| made.contains(id)));
    })
}
