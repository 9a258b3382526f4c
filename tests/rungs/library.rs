//! The Rust library: closures as callbacks, the lineage query, and rungs of a caller's own.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::json;
use warmfork::{
    Call, Callbacks, Capabilities, Config, Controller, Env, Error, ErrorCode, FanOut,
    ForkableSandbox, Isolation, ParentHandle, ParentRegistry, Router, RunError, Rung,
    SnippetResult, WarmSpec,
};

use crate::shared_data_dir;

const LOWER_RUNGS: [Rung; 4] = [Rung::Monty, Rung::Wasm, Rung::ForkServer, Rung::Container];

async fn controller(floor: Isolation) -> Controller {
    let mut config = Config::new(shared_data_dir()).unwrap();
    config.min_isolation = Some(floor);
    Controller::start(config).await.unwrap()
}

fn counted(name: &str) -> (Callbacks, Arc<AtomicUsize>) {
    let count = Arc::new(AtomicUsize::new(0));
    let seen = count.clone();
    (
        Callbacks::default().with_sync(name, move |_| {
            std::future::ready(Ok(seen.fetch_add(1, Ordering::SeqCst).into()))
        }),
        count,
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn closures_serve_concurrent_children_of_one_parent() {
    let controller = controller(Isolation::Process).await;
    for rung in LOWER_RUNGS.map(|rung| controller.rung(rung)) {
        // No call returns until all eight children have made theirs.
        let (barrier, (told, reports)) =
            (Arc::new(tokio::sync::Barrier::new(8)), counted("FINAL_VAR"));
        let meet = move |call: Call| {
            let barrier = barrier.clone();
            async move {
                barrier.wait().await;
                Ok(call.args[0].clone())
            }
        };
        let callbacks = told.with("meet", meet).with("fail", async |_| panic!("a secret"));
        let code = "FINAL_VAR('n', await meet(n))\nawait fail()";
        let runs = (0..8).map(|n| {
            let (rung, env) =
                (rung.clone(), Env::default().var("n", n).callbacks(callbacks.clone()));
            tokio::spawn(async move { rung.execute(code, &env).await })
        });
        for (n, run) in runs.collect::<Vec<_>>().into_iter().enumerate() {
            let result = run.await.unwrap().unwrap();
            assert_eq!((result.answer(), result.rung), (Some(&json!(n)), rung.name()));
            assert_eq!(
                result.error.as_deref(),
                Some("execution_error:RuntimeError: bridge_error:Panic (line 2)")
            );
        }
        assert_eq!(
            (reports.load(Ordering::SeqCst), controller.registry().stats().by_kind[rung.name()]),
            (8, 1)
        );
    }
    let fan_out = FanOut::new("q", ["FINAL_VAR('out', candidates[branch_index])"; 2]);
    let result =
        controller.fan_out(fan_out, async |query| Ok(vec![query.into(), json!(2)])).await.unwrap();
    assert_eq!(
        result.branches.iter().map(|branch| &branch.output).collect::<Vec<_>>(),
        [&json!("q"), &json!(2)]
    );
    controller.shut_down().await;
    assert_eq!(controller.registry().stats().warm_parents, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_parent_with_the_wanted_modules_is_found_or_built_on_the_nearest() {
    let controller = controller(Isolation::Process).await;
    for rung in [Rung::ForkServer, Rung::Container].map(|rung| controller.rung(rung)) {
        let with = async |modules: &[&str]| {
            rung.parent_with(&modules.iter().map(|it| it.to_string()).collect(), Duration::ZERO)
                .await
        };
        let (first, root) = (with(&["xml.dom"]).await.unwrap(), with(&[]).await.unwrap());
        let second = with(&["sqlite3", "xml.dom"]).await.unwrap();
        assert_eq!(
            (&first.spec().base_key, &second.spec().base_key),
            (&Some(root.spec().key()), &Some(first.spec().key()))
        );
        assert_eq!(second.spec().preload, BTreeSet::from(["sqlite3".into()]));
        assert_eq!(with(&["sqlite3"]).await.unwrap().spec(), second.spec());

        // An object of the root's is at the same address in each, so they are copies of it.
        let code = "import sys\nprint(id(np), [name for name in ('sqlite3', 'xml.dom') if name in sys.modules])";
        let mut seen = Vec::new();
        for parent in [&root, &first, &second] {
            seen.push(rung.run_forked(parent, code, &Env::default()).await.unwrap().stdout);
        }
        let address = seen[0].split(' ').next().unwrap();
        assert_eq!(
            seen,
            ["[]", "['xml.dom']", "['sqlite3', 'xml.dom']"]
                .map(|names| format!("{address} {names}\n"))
        );
        let missing = with(&["nonesuch"]).await.unwrap_err();
        assert!(
            missing.code() == ErrorCode::BuildFailed && missing.to_string().contains("nonesuch"),
            "{missing}"
        );
        assert!(root.is_alive());
    }
    let routed = controller
        .router()
        .run("print(sqlite3.__name__)", &Env::default().preload("sqlite3"))
        .await
        .unwrap();
    assert_eq!((routed.stdout.as_str(), routed.rung), ("sqlite3\n", "forkserver"));
    controller.shut_down().await;
}

/// A real rung under another name, which goes wrong in a chosen way.
struct Faulty {
    inner: Arc<dyn ForkableSandbox>,
    isolation: Option<Isolation>,
    rejects_late: bool,
}

#[async_trait::async_trait]
impl ForkableSandbox for Faulty {
    fn name(&self) -> &'static str {
        "faulty"
    }

    fn capabilities(&self) -> Capabilities {
        let mut offered = self.inner.capabilities();
        (offered.isolation, offered.preference_rank) = (self.isolation, -100);
        offered
    }

    async fn check_available(&self) -> Result<(), Error> {
        self.inner.check_available().await
    }

    fn registry(&self) -> &ParentRegistry {
        self.inner.registry()
    }

    async fn warm_spec(&self) -> Result<WarmSpec, Error> {
        self.inner.warm_spec().await
    }

    async fn warm(&self, spec: &WarmSpec) -> Result<ParentHandle, Error> {
        self.inner.warm(spec).await
    }

    async fn run_forked(
        &self,
        parent: &ParentHandle,
        code: &str,
        env: &Env,
    ) -> Result<SnippetResult, RunError> {
        let result = self.inner.run_forked(parent, code, env).await;
        if self.rejects_late {
            Err(RunError::Rejected { backend: "faulty", reason: "too late".into() })
        } else {
            result
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_router_trusts_no_rung_to_keep_the_rules() {
    let controller = controller(Isolation::Process).await;
    let router = |isolation, rejects_late| {
        let faulty =
            Arc::new(Faulty { inner: controller.rung(Rung::Monty), isolation, rejects_late });
        Router::new(vec![controller.rung(Rung::Monty), faulty], Isolation::Process)
    };
    let (callbacks, fired) = counted("charge");
    let env = Env::default().callbacks(callbacks);
    let late = router(Some(Isolation::Process), true);
    assert_eq!(
        late.run("print(1)", &env).await.unwrap().passed_by,
        [("faulty", "too late".into())]
    );
    assert!(!late.rewards().contains_key("faulty"));
    let error = late.run("charge()", &env).await.unwrap_err();
    assert_eq!((error.code(), fired.load(Ordering::SeqCst)), (ErrorCode::Internal, 1));

    let unconfined = router(None, false);
    assert_eq!(
        unconfined.clone().pin("faulty").run("charge()", &env).await.unwrap_err().code(),
        ErrorCode::Unavailable
    );
    assert!(unconfined.run("1", &env).await.is_ok() && unconfined.rewards().keys().eq(["monty"]));
    let alone =
        Faulty { inner: controller.rung(Rung::Monty), isolation: None, rejects_late: false };
    assert!(alone.execute("charge()", &env).await.is_err());

    let strict = self::controller(Isolation::Container).await;
    let parent =
        controller.rung(Rung::Monty).parent_with(&BTreeSet::new(), Duration::ZERO).await.unwrap();
    assert!(strict.rung(Rung::Monty).run_forked(&parent, "charge()", &env).await.is_err());
    assert_eq!(fired.load(Ordering::SeqCst), 1);
    controller.shut_down().await;
}
