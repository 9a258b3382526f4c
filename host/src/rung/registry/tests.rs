use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use super::*;

#[derive(Default)]
struct Flags {
    is_closed: AtomicBool,
    is_dead: AtomicBool,
}

impl ParentState for Arc<Flags> {
    fn is_alive(&self) -> bool {
        !self.is_dead.load(SeqCst)
    }

    fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }
}

fn spec(modules: &str, base: Option<&WarmSpec>) -> WarmSpec {
    let preload = modules.split_whitespace().map(Into::into).collect();
    WarmSpec { preload, base_key: base.map(WarmSpec::key), ..WarmSpec::new("rung") }
}

fn add(registry: &ParentRegistry, spec: &WarmSpec) -> (Lease, Arc<Flags>) {
    let flags = Arc::<Flags>::default();
    (registry.register(ParentHandle::new(spec.clone(), flags.clone())).unwrap(), flags)
}

fn pool(capacity: usize) -> (ParentRegistry, impl Fn(u64)) {
    let (clock, set) = Clock::stopped();
    (ParentRegistry::with_clock(capacity, clock), set)
}

#[test]
fn a_full_pool_lets_go_of_the_least_recently_used_that_nothing_needs() {
    let ((registry, set), [a, b, c, d]) =
        (pool(2), ["a", "b", "c", "d"].map(|name| spec(name, None)));
    let (first, second) = (add(&registry, &a).1, add(&registry, &b).1);
    set(1);
    let lease = registry.acquire(&a.key()).unwrap();
    assert_eq!(lease.borrows(), 2);
    set(2);
    let (held, third) = add(&registry, &c);
    assert_eq!([&first, &second].map(|it| it.is_closed.load(SeqCst)), [false, true]);
    let last = add(&registry, &d);
    assert_eq!(registry.stats().warm_parents, 3);
    drop(held);
    assert!(third.is_closed.load(SeqCst) && registry.stats().warm_parents == 2);

    let (older, newcomer) = add(&registry, &d);
    assert!(
        newcomer.is_closed.load(SeqCst)
            && Arc::ptr_eq(older.state::<Arc<Flags>>().unwrap(), &last.1)
    );
    assert_eq!(registry.drain().len(), 2);
    assert!(first.is_closed.load(SeqCst) && registry.stats().by_kind.is_empty());
}

#[test]
fn idleness_spares_what_is_needed_and_age_does_not() {
    let ((registry, set), [idle, leased, base]) =
        (pool(9), ["a", "b", "c"].map(|name| spec(name, None)));
    let (_lease, flags) = add(&registry, &leased);
    drop((add(&registry, &idle), add(&registry, &base)));
    set(1800);
    let layer = add(&registry, &spec("d", Some(&base)));
    assert_eq!(registry.reap(), [""; 0]);
    set(1801);
    assert_eq!(registry.reap(), [idle.key()]);
    set(3600);
    assert_eq!(registry.reap(), [""; 0]);
    set(3601);
    assert_eq!(registry.reap().len(), 3);
    assert!(flags.is_closed.load(SeqCst) && layer.1.is_closed.load(SeqCst));
}

#[test]
fn a_dead_expired_or_nearly_expired_parent_is_not_lent() {
    let ((registry, set), [dead, idle, old]) =
        (pool(9), ["a", "b", "c"].map(|name| spec(name, None)));
    add(&registry, &dead).1.is_dead.store(true, SeqCst);
    assert!(registry.acquire(&dead.key()).is_none());
    drop(add(&registry, &idle));
    let (_running, flags) = add(&registry, &old);
    set(3500);
    assert!(registry.acquire(&idle.key()).is_none());
    assert!(registry.nearest(&old, Duration::from_secs(100)).is_some());
    assert!(
        registry.nearest(&old, Duration::from_secs(101)).is_none() && !flags.is_closed.load(SeqCst)
    );
}

#[test]
fn the_nearest_parent_has_the_fewest_other_modules_and_the_shortest_chain() {
    let ((registry, _), root) = (pool(9), spec("", None));
    let a = spec("a", Some(&root));
    let (ab_layered, ab_flat, abcd) =
        (spec("b", Some(&a)), spec("a b", None), spec("a b c d", None));
    let elsewhere =
        WarmSpec { extra: [("image".into(), "other".into())].into(), ..spec("a b c", None) };
    for spec in [&root, &a, &ab_layered, &ab_flat, &abcd, &elsewhere] {
        add(&registry, spec);
    }
    let nearest =
        |modules| registry.nearest(&spec(modules, None), Duration::ZERO).unwrap().spec().clone();
    assert_eq!(["a", "b", "a b c", "a z", "z"].map(nearest), [a.clone(), ab_flat, abcd, a, root]);
    let orphan =
        ParentHandle::new(spec("x", Some(&spec("unknown", None))), Arc::<Flags>::default());
    assert!(registry.register(orphan).is_err());
}

#[test]
fn a_close_that_panics_stops_no_other() {
    struct Panics;
    impl ParentState for Panics {
        fn close(&self) {
            panic!("it cannot");
        }
    }
    let (registry, _) = pool(9);
    for name in ["a", "b"] {
        registry.register(ParentHandle::new(spec(name, None), Panics)).unwrap();
    }
    assert_eq!(registry.drain().len(), 2);
}

#[tokio::test]
async fn one_caller_warms_or_builds_while_the_others_wait() {
    let ((registry, _), made, wanted) = (pool(9), AtomicUsize::new(0), spec("", None));
    let make = async || {
        tokio::task::yield_now().await;
        Ok::<_, Error>(made.fetch_add(1, SeqCst))
    };
    let warm =
        async || make().await.map(|_| ParentHandle::new(wanted.clone(), Arc::<Flags>::default()));
    let get = || registry.get_or_warm(&wanted, Duration::ZERO, warm());
    tokio::try_join!(get(), get(), get()).unwrap();
    assert_eq!(made.load(SeqCst), 1);

    let skills = |parts: &'static [&str]| registry.artifact("skills_toolset", parts, make());
    let (first, same) = tokio::try_join!(skills(&["b", "a"]), skills(&["a", "b"])).unwrap();
    assert!(
        Arc::ptr_eq(&first, &same) && registry.acquire("skills_toolset:59b271ae1bbcb1d3").is_some()
    );
    assert_ne!(skills(&[]).await.unwrap(), skills(&[]).await.unwrap());
    assert_eq!(registry.stats().by_kind["skills_toolset"], 1);
}
