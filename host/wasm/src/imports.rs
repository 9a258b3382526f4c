//! The host's side of `guest/world.wit`, and of WASI. Every argument is untrusted.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use warmfork_snippet::{Ending, Exception};
use wasmtime::component::{HasSelf, Linker, Resource};
use wasmtime::{Engine, Result, bail};
use wasmtime_wasi::p2::bindings::filesystem::{preopens, types::Descriptor};

use crate::state::State;
use crate::stop::{Stop, clip};

const MAX_LIBRARY_READ_BYTES: u32 = 2 << 20;

wasmtime::component::bindgen!({
    path: "guest/world.wit",
    imports: { "next-reply": async | trappable, default: trappable },
    exports: { default: async },
});

pub fn linker(engine: &Engine) -> Result<Linker<State>> {
    let mut linker = Linker::new(engine);
    wasmtime_wasi::p2::add_to_linker_async(&mut linker)?;
    Sandbox::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| state)?;
    preopens::add_to_linker::<_, HasSelf<_>>(linker.allow_shadowing(true), |state| state)?;
    Ok(linker)
}

/// The C library asks for the mounts when it is first given a path, whatever for.
impl preopens::Host for State {
    fn get_directories(&mut self) -> Result<Vec<(Resource<Descriptor>, String)>> {
        Err(Stop::Gap { what: "files".into(), line: None }.into())
    }
}

impl SandboxImports for State {
    fn emit(&mut self, channel: u8, data: Vec<u8>) -> Result<()> {
        let Some(capture) = self.output.get(usize::from(channel)) else {
            bail!("there is no channel {channel}");
        };
        capture.push(&data);
        Ok(())
    }

    fn read_library(&mut self, offset: u32, length: u32) -> Result<Vec<u8>> {
        if length > MAX_LIBRARY_READ_BYTES {
            bail!("no module is {length} bytes long");
        }
        let mut bytes = vec![0; length as usize];
        self.library.read_exact_at(&mut bytes, offset.into())?;
        Ok(bytes)
    }

    fn cpu_nanoseconds(&mut self) -> Result<u64> {
        Ok(self.cpu_time().as_nanos().try_into()?)
    }

    fn begin_call(&mut self, ticket: u32, request: Vec<u8>) -> Result<()> {
        self.calls.begin(ticket, request)
    }

    async fn next_reply(&mut self, nanoseconds: u64) -> Result<Option<(u32, Vec<u8>)>> {
        self.calls.next_reply(Duration::from_nanos(nanoseconds)).await
    }

    fn exited(&mut self, status: u8) -> Result<()> {
        Err(Stop::Ended(Ending::Exited(status.into())).into())
    }

    fn raised(
        &mut self,
        name: String,
        message: String,
        report: String,
        line: Option<u32>,
    ) -> Result<()> {
        let exception = Exception {
            class: clip(name, 256),
            message: clip(message, 16 << 10),
            traceback: clip(report, 32 << 10),
            line,
        };
        Err(Stop::Ended(Ending::Raised(exception)).into())
    }

    fn lacks(&mut self, what: String, line: Option<u32>) -> Result<()> {
        Err(Stop::Gap { what: clip(what, 256).replace(char::is_control, " "), line }.into())
    }
}
