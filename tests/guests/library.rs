//! The Rust library, and the `microvm` rung behind `ForkableSandbox`.

use serde_json::json;
use warmfork::{Config, Controller, Env, ErrorCode, Isolation, Rung};

use crate::world::World;

pub fn snippets_run_in_children_of_one_parent(world: &World) {
    let tag = world.python();
    let before = world.footprint();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut config = Config::new(world.data_dir()).unwrap();
        config.engine = Some(world.engine.parse().unwrap());
        let controller = Controller::start(config).await.unwrap();
        let rung = controller.rung(Rung::MicroVm);
        assert!(
            rung.capabilities().isolation == Some(Isolation::MicroVm)
                && rung.capabilities().warm_fork
        );

        let mut env = Env::default()
            .var("data", json!({"n": 6}))
            .tool_source("tools", "async def seven(): return 7");
        let (first, second) = tokio::join!(
            rung.execute("np.leak = 1\nprint(data['n'] * await seven())", &env),
            rung.execute("print('so far', end='')\nraise KeyError('k')", &env),
        );
        let (first, second) = (first.unwrap(), second.unwrap());
        assert_eq!((first.stdout.as_str(), first.error, first.rung), ("42\n", None, "microvm"));
        assert_eq!(second.error.as_deref(), Some("execution_error:KeyError: 'k' (line 2)"));
        assert_eq!(second.stdout, format!("so far\n{}", second.error.unwrap()));

        let spec = rung.warm_spec().await.unwrap();
        assert_eq!(spec.extra["snapshot"], tag);
        let parent = rung.warm(&spec).await.unwrap();
        env.output_bytes = 8;
        let cut = rung
            .run_forked(&parent, "print(hasattr(np, 'leak'), 'é' * 9); np.x", &env.var("é", 1))
            .await
            .unwrap();
        assert!(
            cut.stdout.starts_with("False é\n[output truncated]\nexecution_error:AttributeError"),
            "{cut:?}"
        );
        assert!(controller.sandboxes().is_empty());

        let missing = controller.rung_of_snapshot("nonesuch").await.err().unwrap();
        assert_eq!(missing.code(), ErrorCode::SnapshotNotFound);
        controller.shut_down().await;
    });
    world.assert_nothing_since(&before);
}
