//! How wasmtime is set up.

use warmfork_snippet::Failure;
use wasmtime::{Config, Enabled, Engine, PoolingAllocationConfig, WasmBacktraceDetails};

use crate::stop::broken;

/// Runs beyond this many wait their turn.
pub const MAX_RUNS: u32 = 256;
pub const MAX_TABLE_ELEMENTS: usize = 1 << 15;
const MIB: usize = 1 << 20;
const GUEST_STACK_BYTES: usize = 8 * MIB;

/// An engine that maps each instance anew. It loads the same compiled code as [`pooled`].
pub fn plain() -> Result<Engine, Failure> {
    Engine::new(&config()).map_err(broken("cannot start wasmtime"))
}

/// An engine that reuses its mappings, if the host grants a terabyte of address space for them.
pub fn pooled() -> Result<Engine, Failure> {
    Engine::new(config().allocation_strategy(pool())).or_else(|_| plain())
}

fn config() -> Config {
    let mut config = Config::new();
    config
        .epoch_interruption(true)
        .max_wasm_stack(GUEST_STACK_BYTES)
        .async_stack_size(GUEST_STACK_BYTES + MIB)
        .async_stack_zeroing(true)
        // However sparse the heap is, it is to be mapped and not copied.
        .memory_guaranteed_dense_image_size(256 << 20)
        .wasm_backtrace_max_frames(None)
        .wasm_backtrace_details(WasmBacktraceDetails::Disable)
        .generate_address_map(false)
        .native_unwind_info(false);
    config
}

fn pool() -> PoolingAllocationConfig {
    // One more for the instance that is made ahead.
    let instances = MAX_RUNS + 1;
    let mut pool = PoolingAllocationConfig::new();
    pool.total_component_instances(instances)
        .total_core_instances(instances * 64)
        .total_memories(instances)
        .total_stacks(instances)
        .total_tables(instances * 4)
        .table_elements(MAX_TABLE_ELEMENTS)
        .async_stack_keep_resident(64 << 10)
        .max_unused_warm_slots(4);
    // Where the kernel can list the dirty pages, restoring them costs less than faulting them in.
    if PoolingAllocationConfig::is_pagemap_scan_available() {
        pool.pagemap_scan(Enabled::Auto)
            .linear_memory_keep_resident(4 * MIB)
            .table_keep_resident(MIB);
    }
    pool
}
