//! The suite on real guests. Each test runs once on each engine.
//!
//! A test is a function of a [`World`], named in the list below. Arguments filter by name.

mod bad_input;
mod cli;
mod clients;
mod clock;
mod cpu;
mod disk;
mod eval;
mod exec;
mod faults;
mod identity;
mod jail;
mod library;
mod rest;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Instant;

use world::{Skip, World};

const ENGINES: [&str; 2] = ["builtin", "firecracker"];

type Test = (&'static str, fn(&World));

macro_rules! tests {
    ($($module:ident: [$($test:ident),+ $(,)?]),+ $(,)?) => {
        &[$($((concat!(stringify!($module), "::", stringify!($test)), $module::$test)),+),+]
    };
}

const TESTS: &[Test] = tests![
    // First, so that its snapshot ages while the others run.
    clock: [a_busy_guest_runs_on_after_its_snapshot],
    faults: [
        a_killed_vm_is_lost_and_never_an_exit_code,
        a_hung_monitor_is_lost_and_a_wedged_guest_is_not,
        a_full_host_disk_is_not_blamed_on_the_code,
        a_killed_server_or_launcher_loses_only_its_sandboxes,
        a_guest_out_of_memory_stays_reachable,
        a_memory_limit_below_the_guests_size_works,
        a_crash_or_a_shutdown_is_the_codes_doing,
        a_killed_daemon_leaves_nothing,
    ],
    jail: [
        each_monitor_is_confined,
        a_plain_user_gets_namespaces,
        a_plain_user_with_a_delegated_cgroup_gets_limits,
        a_plain_user_without_user_namespaces_is_told,
    ],
    bad_input: [
        wrong_requests_name_their_cause,
        a_damaged_snapshot_is_refused_by_name,
        a_failed_build_leaves_nothing,
        missing_kvm_or_firecracker_is_named_first,
    ],
    cpu: [
        a_fork_computes_on_every_cpu,
        vector_registers_and_timers_survive_a_fork,
        a_guest_sees_no_virtualisation,
    ],
    identity: [
        siblings_draw_different_numbers,
        seeds_can_be_kept_and_hooks_run,
        no_user_code_runs_before_the_kernel_is_reseeded,
        the_same_holds_with_vmgenid,
        names_are_unique_and_match_the_api,
        a_failed_renewal_fails_the_fork_and_leaves_nothing,
    ],
    disk: [
        siblings_do_not_share_writes_on_ext4,
        siblings_do_not_share_writes_on_xfs,
        a_fork_copies_neither_memory_nor_disk,
        memory_and_disk_come_from_one_instant,
    ],
    exec: [
        statuses_and_output_are_forkds,
        the_guest_looks_like_a_container,
        a_timeout_kills_the_whole_tree,
        a_background_job_holds_nothing_up,
        output_is_capped_and_says_so,
        calls_overlap_and_survive_a_snapshot,
        cpu_time_tells_work_from_waiting,
    ],
    eval: [
        expressions_answer_as_in_forkd,
        statements_keep_their_names_and_print,
        a_timeout_keeps_the_names,
        a_dead_interpreter_is_replaced_and_reported,
        calls_run_side_by_side,
    ],
    rest: [
        sandboxes_are_listed_and_deleted,
        snapshots_are_described_and_deleted,
        many_sandboxes_come_from_one_request,
        a_client_that_leaves_a_create_leaks_nothing,
    ],
    cli: [
        run_prints_each_childs_answer,
        run_passes_on_the_exit_status,
        ctrl_c_leaves_nothing_behind,
        build_adds_packages_and_preloads,
        commands_drive_a_daemon,
        setup_installs_a_firecracker_that_works,
    ],
    clients: [the_python_client_works, the_mcp_server_works, the_node_client_works],
    library: [snippets_run_in_children_of_one_parent],
    clock: [
        the_clock_is_right_in_an_image_with_no_shell,
        a_new_certificate_is_accepted_at_once,
        an_old_busy_snapshot_wakes_with_its_timer,
    ],
];

#[derive(Default, Clone, Copy)]
struct Counts {
    passed: usize,
    failed: usize,
    skipped: usize,
}

fn main() -> ExitCode {
    let filters: Vec<String> = std::env::args()
        .skip(1)
        .flat_map(|list| list.split(',').map(String::from).collect::<Vec<_>>())
        .collect();
    let required = std::env::var("WARMFORK_REQUIRE_ENGINES").unwrap_or_default();
    let required: Vec<_> =
        required.split(',').map(str::trim).filter(|name| !name.is_empty()).collect();
    assert!(
        required.iter().all(|name| ENGINES.contains(name)),
        "no such engine among {required:?}"
    );

    let worlds = World::for_engines(ENGINES);
    let mut counts = [Counts::default(); ENGINES.len()];
    for (name, test) in TESTS {
        for (world, counts) in worlds.iter().zip(&mut counts) {
            let name = format!("{name} [{}]", world.engine);
            if filters.is_empty() || filters.iter().any(|filter| name.contains(filter)) {
                let started = Instant::now();
                let verdict = run(*test, world, required.contains(&world.engine), counts);
                println!("test {name} ... {verdict} ({} s)", started.elapsed().as_secs());
            }
        }
    }
    drop(worlds);

    let mut total = Counts::default();
    for (engine, Counts { passed, failed, skipped }) in ENGINES.iter().zip(counts) {
        println!(
            "on the {engine} engine, {passed} passed, {failed} failed and {skipped} were skipped"
        );
        total = Counts {
            passed: total.passed + passed,
            failed: total.failed + failed,
            skipped: total.skipped + skipped,
        };
    }
    println!("{} passed, {} failed, {} skipped", total.passed, total.failed, total.skipped);
    ExitCode::from(u8::from(total.failed > 0))
}

fn run(test: fn(&World), world: &World, is_required: bool, counts: &mut Counts) -> String {
    let (count, verdict) = match world.absence() {
        Some(reason) if is_required => {
            (&mut counts.failed, format!("FAILED: it is required, and {reason}"))
        }
        Some(reason) => (&mut counts.skipped, format!("SKIPPED: {reason}")),
        None => match catch_unwind(AssertUnwindSafe(|| test(world)))
            .map_err(|panic| panic.downcast())
        {
            Ok(()) => (&mut counts.passed, "ok".into()),
            Err(Ok::<Box<Skip>, _>(skip)) => (&mut counts.skipped, format!("SKIPPED: {}", skip.0)),
            Err(Err(_)) => (&mut counts.failed, "FAILED".into()),
        },
    };
    *count += 1;
    verdict
}
