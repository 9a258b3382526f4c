//! The `wasm` rung: CPython on wasmtime, pre-initialised and instantiated copy-on-write.
//!
//! The guest has clocks, entropy and the imports of `guest/world.wit`. It has no files, sockets or
//! environment.

mod calls;
mod componentize;
mod engine;
mod imports;
mod instance;
mod output;
mod parent;
mod payload;
mod state;
mod stop;
mod ticker;

pub use parent::Parent;
pub use payload::{check, is_cached};
