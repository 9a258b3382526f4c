//! The tests that a small run leaves out in the lab, where each takes a minute or more.

use warmfork_tests::size;

use crate::world::{is_in_lab, skip_unless};

/// Every module keeps a test that always runs.
const SLOW_IN_THE_LAB: &[&str] = &[
    "branch::a_guest_that_never_settles_is_one_instant",
    "branch::a_stream_survives_many_branches",
    "branch::the_tree_search_example_solves_its_task",
    "cli::bench_measures_this_host",
    "cli::selftest_passes_and_leaves_nothing",
    "conformance::a_runaway_ends_in_a_typed_result",
    "cpu::a_baseline_hides_newer_features",
    "crashes::a_kill_on_a_full_disk_loses_and_leaks_nothing",
    "crashes::served_memory_and_deleted_tags_are_adopted",
    "disk::a_killed_build_leaves_its_image_clean",
    "early::an_early_child_outlasts_its_tag_and_the_store",
    "examples::data_analysis_has_its_modules_and_plots",
    "examples::postgres_gives_each_fork_its_own_database",
    "examples::the_manuals_branches_run",
    "fleet::a_killed_workers_sandboxes_are_restored_as_they_were",
    "fleet::a_sandbox_is_restored_once_and_drained_whole",
    "hosts::sandboxes_outlive_systemds_restarts_and_each_other",
    "layers::memory_above_the_hole_survives_a_diff",
    "paging::a_dead_handler_fails_its_child",
    "recovery::a_kill_at_any_moment_loses_and_leaks_nothing",
    "recovery::a_network_is_restored",
    "recovery::what_is_not_adopted_is_reported_as_lost",
    "resources::a_branch_after_freeing_and_refilling_reads_back",
    "resources::modules_travel_in_a_pack_of_any_image",
    "scale::a_soak_loses_and_leaks_nothing",
    "scale::churn_with_faults_leaves_nothing",
    "sdks::schemathesis_checks_the_replies_that_need_a_microvm",
    "sdks::the_official_mcp_client_branches",
    "sdks::the_typescript_sdk_branches",
    "storage_faults::a_full_disk_fails_only_the_branch",
    "volumes::no_synced_write_is_lost_and_a_former_owner_is_refused",
    "volumes::open_files_outlast_the_store_a_restart_and_a_drain",
    "volumes::the_manuals_volume_is_forked",
];

pub fn skip_if_slow(test: &str) {
    let is_left_out = size(true, false) && is_in_lab() && SLOW_IN_THE_LAB.contains(&test);
    skip_unless(!is_left_out, "it is slow in the lab: name it, or pass --full");
}
