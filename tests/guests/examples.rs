//! The recipes in `examples/`, each built as it is written, and the workloads of `tests/sdk` on them.

use std::path::Path;
use std::process::Command;
use std::time::UNIX_EPOCH;

use serde_json::{Value, json};
use warmfork_tests::{Finish, Sandbox, assert_fields, eventually, variable};

use crate::working::network::run_outside;
use crate::world::{World, assert_all_differ};

/// Gives the snapshot's tag. With `stand_in`, that test image replaces the recipe's public one.
#[track_caller]
fn build(world: &World, example: &str, stand_in: Option<&str>) -> String {
    let (tag, recipe) = (world.tag(example), format!("../examples/{example}/warmfork.toml"));
    let mut command = world.warmfork(&["build", "-f", &recipe, "--tag", &tag]);
    if let Some(image) = stand_in {
        command.args(["--image", &format!("oci:{}:{image}", variable("WARMFORK_TEST_IMAGES"))]);
    }
    command.finish().ok();
    tag
}

fn sdk_python() -> String {
    format!("{}/sdk/bin/python", variable("WARMFORK_TEST_CLIENTS"))
}

fn run_workload(world: &World, name: &str, tag: &str) {
    world.info(tag);
    let (before, mut workload) = (world.footprint(), Command::new(sdk_python()));
    workload.args(["sdk/workloads.py", name, tag]).env_remove("WARMFORK_TOKEN");
    workload.env("WARMFORK_DATA_DIR", world.data_dir());
    assert_eq!(workload.env("WARMFORK_URL", world.daemon().url()).finish().ok(), "all checked\n");
    // Forks may have had the snapshot compacted, which gives it a new layer.
    eventually("only the snapshot is left", || {
        let info = world.info(tag);
        let own = info["files"].as_array().unwrap().iter().map(|it| it["path"].as_str().unwrap());
        let now = world.footprint().without_blobs(own.map(Path::new));
        // The Firecrackers that stand by for it keep one server: its cgroup and its folder.
        let left = now.since(&before);
        left.len() <= 2 && left.iter().all(|path| path.contains("/memory-"))
    });
}

pub fn rollouts_are_searched_and_graded_through_the_sdk(world: &World) {
    run_outside(
        world.data_dir(),
        &world.python(),
        &sdk_python(),
        &["sdk/workloads.py", "rollouts"],
    );
}

pub fn data_analysis_has_its_modules_and_plots(world: &World) {
    let tag = build(world, "data-analysis", None);
    let sandbox = world.daemon().fork(&tag);
    let loaded = "import sys; 'pandas' in sys.modules, 'matplotlib.pyplot' in sys.modules";
    assert_eq!(sandbox.python(loaded), "(True, True)");
    sandbox.sh("ls /var/cache/matplotlib/fontlist-*.json");

    let totals = "units = pandas.read_csv('sales.csv').groupby('region').units.sum()";
    assert_eq!(sandbox.python(&format!("{totals}; units.tolist()")), "[405, 245]");
    let plot = "figure, axes = matplotlib.pyplot.subplots(figsize=(2, 2), dpi=40)\n\
                axes.bar(units.index, units.values); axes.set_yticks([])\n\
                figure.savefig('/tmp/units.png')\n\
                matplotlib.get_backend().lower(), open('/tmp/units.png', 'rb').read(4)";
    assert_eq!(sandbox.python(plot), r"('agg', b'\x89PNG')");
    drop(sandbox);
    run_workload(world, "analysis", &tag);
    world.delete_snapshots(&[&tag]);
}

/// What the code returned. It must succeed.
#[track_caller]
fn javascript(sandbox: &Sandbox, code: &str) -> Value {
    let reply = sandbox.eval(code);
    assert_fields!(reply, {"error": null, "exit_code": 0, "result": reply["result_json"]});
    serde_json::from_str(reply["result_json"].as_str().unwrap()).unwrap()
}

pub fn node_answers_evals(world: &World) {
    let tag = build(world, "node", Some("node"));
    let siblings = world.daemon().fork_many(&tag, 2);
    // Before any other call, which could move one sibling's generator on.
    let draw = "return [Math.random(), require('crypto').randomUUID()]";
    let draws: Vec<_> = siblings.iter().map(|sibling| javascript(sibling, draw)).collect();
    for generator in 0..2 {
        assert_all_differ(draws.iter().map(|draw| draw[generator].to_string()));
    }

    let (sandbox, other) = (&siblings[0], &siblings[1]);
    let pong = sandbox.post("ping", json!({})).json(200);
    assert_fields!(pong, {"agent_lang": "node", "warmup_ready": true});
    for (code, expected) in [
        ("return Object.keys(require.cache).includes('/srv/modules/slugify.js')", json!(true)),
        ("return require('slugify')('Hello, Wörld!')", json!("hello-world")),
        ("return {list: [6 * 7, 'é', null]}", json!({"list": [42, "é", null]})),
        ("return await new Promise(done => setTimeout(done, 1, 'late'))", json!("late")),
        ("globalThis.kept = 6", Value::Null),
    ] {
        assert_eq!(javascript(sandbox, code), expected, "{code}");
    }

    let thrown = sandbox.eval("throw new RangeError('too far')");
    assert_fields!(thrown, {"exit_code": 1});
    assert!(thrown["error"].as_str().unwrap().contains("too far"), "{thrown}");
    assert_eq!(javascript(sandbox, "return kept * 7"), 42);
    assert_eq!(javascript(other, "return typeof kept"), "undefined");
    drop(siblings);
    world.delete_snapshots(&[&tag]);
}

/// The fields of the one row that `statements` give, over TCP. They must succeed.
#[track_caller]
fn row(database: &Sandbox, statements: &str) -> Vec<String> {
    let reply = database.exec(&["psql", "--host", "127.0.0.1", "-qtAc", statements]);
    assert_fields!(reply, {"exit_code": 0});
    reply["stdout"].as_str().unwrap().trim().split('|').map(String::from).collect()
}

/// Writes a row and a table named after `index`, and gives a random UUID.
fn check_seed_and_write(database: &Sandbox, index: usize) -> String {
    let statements = format!(
        "CREATE TABLE only_{index} (); INSERT INTO accounts VALUES ('fork {index}', 0); \
         SELECT sum(balance), extract(epoch FROM now()), gen_random_uuid() FROM accounts"
    );
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let (before, fields, after) = (now(), row(database, &statements), now());
    assert_eq!(fields[0], "150");
    let time: f64 = fields[1].parse().unwrap();
    assert!((before - 0.5..after + 0.5).contains(&time), "{time} is not in {before}..{after}");
    fields[2].clone()
}

pub fn postgres_gives_each_fork_its_own_database(world: &World) {
    let tag = build(world, "postgres", Some("postgres"));
    let databases = world.daemon().fork_many(&tag, 4);
    assert_all_differ(std::thread::scope(|scope| {
        let start = |(index, database)| scope.spawn(move || check_seed_and_write(database, index));
        let queries: Vec<_> = databases.iter().enumerate().map(start).collect();
        queries.into_iter().map(|query| query.join().unwrap()).collect::<Vec<_>>()
    }));
    let changes = "SELECT (SELECT string_agg(name, ',') FROM accounts WHERE name LIKE 'fork%'), \
                   string_agg(relname, ',') FROM pg_class WHERE relname LIKE 'only%'";
    for (index, database) in databases.iter().enumerate() {
        assert_eq!(row(database, changes), [format!("fork {index}"), format!("only_{index}")]);
    }
    drop(databases);

    let mut example = Command::new("python3");
    example.arg("../examples/postgres/test_example.py").env_remove("WARMFORK_TOKEN");
    let finished =
        example.env("WARMFORK_URL", world.daemon().url()).env("WARMFORK_TAG", &tag).finish();
    assert!(finished.status == Some(0) && finished.stderr.contains("Ran 3 tests"), "{finished:?}");
    run_workload(world, "postgres", &tag);
    world.delete_snapshots(&[&tag]);
}

pub fn the_manuals_branches_run(world: &World) {
    use warmfork_tests::{example, shell_with_warmfork, variable};
    let (sandbox, url, tag) = (world.sandbox(), world.daemon().url(), world.tag("step"));
    let script = example("docs/branching.md", "warmfork rollback").replace("step-1", &tag);
    let mut shell = shell_with_warmfork(world.data_dir(), &script);
    let printed = shell.env("ID", sandbox.id()).env("WARMFORK_URL", &url).finish().ok();
    assert!(printed.contains(&format!(" {tag} ")), "{printed}");
    assert_eq!(sandbox.python("'x' in globals()"), "False");

    let program =
        example("docs/sdks.md", "from warmfork import").replace("\"python\"", &format!("{tag:?}"));
    let mut python =
        std::process::Command::new(format!("{}/sdk/bin/python", variable("WARMFORK_TEST_CLIENTS")));
    python.env("PYTHONPATH", "../sdk/python/src").env("WARMFORK_URL", &url);
    assert_eq!(python.args(["-c", &program]).finish().ok(), "42\n");

    let program = example("docs/sdks.md", "await using").replace("\"python\"", "TAG");
    let (_import, program) = program.split_once('\n').unwrap();
    assert!(include_str!("../sdk/typescript/manual.mts").ends_with(program), "{program}");
    let mut node = Command::new("node");
    node.env("WARMFORK_TEST_TAG", &tag).env("WARMFORK_URL", url);
    assert_eq!(node.arg("sdk/dist/manual.mjs").finish().ok(), "42\n");

    let listed = world.daemon().get("/v1/snapshots").json(200);
    let branches = listed.as_array().unwrap().iter().filter(|it| it["based_on"] == *tag);
    let tags: Vec<_> = branches.map(|it| it["tag"].as_str().unwrap()).chain([&*tag]).collect();
    world.delete_snapshots(&tags);
}
