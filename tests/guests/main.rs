//! The suite on real guests. Each test runs once on each engine.
//!
//! A test is a function of a [`World`], named in the list below. Arguments filter by name.

#[path = "../building/mod.rs"]
mod building;
#[path = "../churn/mod.rs"]
mod churn;
#[path = "../conformance/mod.rs"]
mod conformance;
#[path = "../recovery/mod.rs"]
mod recovery;
#[path = "../soak/mod.rs"]
mod soak;
#[path = "../working/mod.rs"]
mod working;

mod bad_input;
mod branch;
mod cli;
mod clients;
mod clock;
mod cpu;
mod crashes;
mod disk;
mod early;
mod eval;
mod examples;
mod exec;
mod faults;
mod fleet;
mod forkd;
mod hostile;
mod hosts;
mod identity;
mod jail;
mod ladder;
mod layers;
mod library;
mod lifetimes;
mod lineage;
mod operating;
mod paging;
mod power;
mod resources;
mod rest;
mod runner;
mod scale;
mod sdks;
mod slow;
mod standby;
mod storage_faults;
mod transitions;
mod volumes;
mod workers;
mod workspaces;
mod world;

use std::process::ExitCode;

use world::World;

type Test = (&'static str, fn(&World));

macro_rules! tests {
    ($($module:ident: [$($test:ident),+ $(,)?]),+ $(,)?) => {
        &[$($((concat!(stringify!($module), "::", stringify!($test)), $module::$test)),+),+]
    };
}

const TESTS: &[Test] = tests![
    // Early, so that its snapshot ages while the others run.
    clock: [a_busy_guest_runs_on_after_its_snapshot],
    crashes: [
        served_memory_and_deleted_tags_are_adopted,
        a_reused_pid_is_never_signalled,
        a_kill_on_a_full_disk_loses_and_leaks_nothing,
    ],
    hostile: [an_agents_double_harms_only_its_own_sandbox],
    hosts: [sandboxes_outlive_systemds_restarts_and_each_other, setup_grants_what_a_plain_user_lacks],
    scale: [churn_with_faults_leaves_nothing, a_crowd_all_answers, a_soak_loses_and_leaks_nothing],
    examples: [
        postgres_gives_each_fork_its_own_database,
        node_answers_evals,
        the_manuals_branches_run, data_analysis_has_its_modules_and_plots,
        rollouts_are_searched_and_graded_through_the_sdk,
    ],
    faults: [
        a_killed_vm_is_lost_and_never_an_exit_code,
        a_hung_monitor_is_lost_and_a_wedged_guest_is_not,
        a_full_host_disk_is_not_blamed_on_the_code,
        a_killed_server_or_launcher_loses_only_its_sandboxes,
        a_guest_out_of_memory_stays_reachable,
        a_memory_limit_below_the_guests_size_works,
        a_crash_or_a_shutdown_is_the_codes_doing,
        a_second_daemons_sandboxes_end_with_it,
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
        a_guest_sees_no_virtualisation, a_baseline_hides_newer_features,
    ],
    identity: [
        siblings_draw_different_numbers,
        seeds_can_be_kept_and_hooks_run,
        no_user_code_runs_before_the_kernel_is_reseeded,
        the_same_holds_with_vmgenid,
        names_are_unique_and_match_the_api,
        a_failed_renewal_fails_the_fork_and_leaves_nothing,
    ],
    standby: [a_monitor_stands_by_and_its_guest_runs_only_on_request, what_was_written_but_not_changed_is_shared_again,
        a_guest_that_writes_while_it_is_trimmed_loses_nothing],
    disk: [
        siblings_do_not_share_writes,
        a_fork_copies_neither_memory_nor_disk,
        memory_and_disk_come_from_one_instant,
        a_killed_build_leaves_its_image_clean,
    ],
    branch: [
        every_mode_and_option_is_forkds,
        the_interpreter_and_its_processes_survive,
        a_guest_that_never_settles_is_one_instant,
        a_stream_survives_many_branches,
        branches_of_a_busy_sandbox_take_turns,
        the_tree_search_example_solves_its_task,
    ],
    layers: [
        a_branch_stores_only_what_changed,
        children_of_layers_share_clean_pages,
        memory_above_the_hole_survives_a_diff,
        random_steps_agree_with_a_model,
    ],
    lineage: [
        links_guard_a_parent_and_nothing_breaks_a_child,
        commands_branch_and_show_the_tree,
        space_returns_and_the_leaf_still_forks,
    ],
    transitions: [
        a_rollback_keeps_the_id,
        a_pause_frees_the_vm_and_a_resume_goes_on,
        files_survive_rounds_of_pauses_and_a_restart,
        a_sandbox_is_deleted_in_any_state,
    ],
    workspaces: [every_route_is_forkds, a_restart_keeps_their_state],
    paging: [
        compressed_memory_is_fetched_working_set_first,
        a_dead_handler_fails_its_child,
        a_dead_memory_server_fails_only_its_children,
    ],
    resources: [
        the_kernel_loads_what_containers_need,
        a_container_runs_in_a_guest_and_in_its_branch,
        modules_travel_in_a_pack_of_any_image,
        freed_memory_goes_back_to_the_host,
        a_fresh_child_has_little_to_report,
        a_branch_after_freeing_and_refilling_reads_back,
    ],
    storage_faults: [
        a_full_disk_fails_only_the_branch,
        a_daemon_killed_in_a_branch_leaves_whole_tags,
        a_mismatch_is_named_before_launch,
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
        a_build_needs_no_word_from_the_console,
        commands_drive_a_daemon,
        setup_installs_a_firecracker_that_works,
        an_older_firecracker_is_kept_for_its_snapshots,
        selftest_passes_and_leaves_nothing,
        bench_measures_this_host,
    ],
    forkd: [a_root_filesystem_made_for_forkd_builds, its_cli_makes_a_diff],
    clients: [the_python_client_works, the_mcp_server_works, the_node_client_works],
    ladder: [a_callback_fires_once_across_a_branch_or_a_pause, the_floor_keeps_snippets_in_microvms_and_layers_add_modules],
    lifetimes: [
        an_idle_sandbox_pauses_after_its_work_and_wakes_on_demand,
        a_secret_is_branched_only_by_leave,
        limits_hold_and_children_inherit_them,
        a_limited_disk_is_no_faster_than_its_limits,
        streams_go_on_through_branches,
        forkds_recipes_reach_a_guest_in_its_namespace,
        a_pool_gives_renewed_guests,
        creates_are_sized_admitted_and_sent_again,
    ],
    sdks: [
        the_official_mcp_client_branches,
        the_typescript_sdk_branches,
        schemathesis_checks_the_replies_that_need_a_microvm,
        forkds_sandbox_speaks_to_the_agent_listener,
    ],
    fleet: [
        a_branch_is_forked_on_another_worker_and_outlives_its_own,
        a_sandbox_is_restored_once_and_drained_whole,
        a_killed_workers_sandboxes_are_restored_as_they_were,
    ],
    early: [a_child_answers_before_its_download_and_later_ones_share_pages, an_early_child_outlasts_its_tag_and_the_store],
    volumes: [
        a_volume_outlives_its_sandbox_and_is_forked,
        the_manuals_volume_is_forked,
        no_synced_write_is_lost_and_a_former_owner_is_refused,
        open_files_outlast_the_store_a_restart_and_a_drain,
    ],
    operating: [
        a_tenants_microvm_is_counted_while_it_runs,
        forks_and_branches_are_timed_and_a_loss_is_told,
    ],
    library: [snippets_run_in_children_of_one_parent],
    clock: [
        the_clock_is_right_in_an_image_with_no_shell,
        a_new_certificate_is_accepted_at_once,
        an_old_busy_snapshot_wakes_with_its_timer,
    ],
];

macro_rules! on_microvms {
    ($($module:ident::$test:ident,)+) => {
        &[$((concat!("conformance::", stringify!($test)), |world| ladder::conform(world, conformance::$module::$test))),+]
    };
}

const CONFORMANCE: &[Test] = conformance_tests!(on_microvms);

macro_rules! in_workshop {
    ($suite:ident, $($module:ident::$test:ident,)+) => {
        &[$((concat!(stringify!($suite), "::", stringify!($test)), |world| world.in_workshop($suite::$module::$test))),+]
    };
}

const BUILDING: &[Test] = building_tests!(in_workshop, building);
const WORKING: &[Test] = working_tests!(in_workshop, working);

macro_rules! at_site {
    ($($module:ident::$test:ident,)+) => {
        &[$((concat!("recovery::", stringify!($test)), |world| world.at_site(recovery::$module::$test))),+]
    };
}

const RECOVERY: &[Test] = recovery_tests!(at_site);

/// These run with the data folder on a filesystem that has reflinks.
const ON_XFS: &[Test] = tests![
    disk: [siblings_do_not_share_writes, memory_and_disk_come_from_one_instant],
    layers: [a_branch_stores_only_what_changed, reflinks_and_fiemap_spare_the_copying_and_the_reading],
    lineage: [space_returns_and_the_leaf_still_forks],
    transitions: [files_survive_rounds_of_pauses_and_a_restart],
    storage_faults: [a_full_disk_fails_only_the_branch],
];

fn main() -> ExitCode {
    let plain = RECOVERY.iter().chain(TESTS).chain(CONFORMANCE).chain(BUILDING).chain(WORKING);
    runner::run_all(plain.map(|test| (test, false)).chain(ON_XFS.iter().map(|test| (test, true))))
}
