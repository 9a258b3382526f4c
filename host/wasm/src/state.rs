//! What the host keeps for one instance, and the bounds on it.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use wasmtime::component::ResourceTable;
use wasmtime::{ResourceLimiter, Result};
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};

use crate::calls::Calls;
use crate::engine::MAX_TABLE_ELEMENTS;
use crate::output::Capture;

const MAX_RESOURCES: usize = 256;
const MAX_RANDOM_BYTES: u64 = 1 << 20;

pub struct State {
    /// By `Stream as usize`.
    pub output: [Capture; 3],
    pub calls: Calls,
    pub library: Arc<File>,
    pub memory: MemoryBound,
    /// A run stays on one thread. This is that thread's clock at the start.
    pub cpu_origin: Duration,
    wasi: WasiCtx,
    resources: ResourceTable,
}

pub struct MemoryBound {
    pub max_bytes: usize,
    pub refused: bool,
}

impl State {
    pub fn new(library: Arc<File>) -> Self {
        let output: [Capture; 3] = Default::default();
        let wasi = WasiCtx::builder()
            .arg("-c")
            .stdout(output[0].clone())
            .stderr(output[1].clone())
            .max_random_size(MAX_RANDOM_BYTES)
            .allow_tcp(false)
            .allow_udp(false)
            .allow_ip_name_lookup(false)
            .build();
        let mut resources = ResourceTable::new();
        resources.set_max_capacity(MAX_RESOURCES);
        Self {
            output,
            calls: Calls::default(),
            library,
            memory: MemoryBound { max_bytes: usize::MAX, refused: false },
            cpu_origin: Duration::ZERO,
            wasi,
            resources,
        }
    }

    pub fn cpu_time(&self) -> Duration {
        thread_cpu_clock().saturating_sub(self.cpu_origin)
    }
}

pub fn thread_cpu_clock() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl WasiView for State {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.resources }
    }
}

impl ResourceLimiter for MemoryBound {
    fn memory_growing(&mut self, _now: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        self.refused |= desired > self.max_bytes;
        Ok(desired <= self.max_bytes)
    }

    fn table_growing(&mut self, _now: usize, desired: usize, _: Option<usize>) -> Result<bool> {
        Ok(desired <= MAX_TABLE_ELEMENTS)
    }
}
