//! warmfork's own virtual machine monitor: one x86-64 KVM guest per process.
//!
//! The machine is as small as Linux allows. KVM supplies the vCPUs and their local APICs; an I/O
//! APIC, a serial port, and virtio's disk, vsock and balloon live here. Each vCPU has a thread,
//! which also does the device work that it asks for. The main thread serves commands, vsock streams
//! and the disk requests that a limit has held back.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("the built-in monitor runs on x86-64 Linux only");

mod boot;
mod capture;
mod cpu;
mod devices;
mod error;
mod layout;
mod machine;
mod memory;
mod paging;
mod prefault;
mod seccomp;
mod server;
mod state_file;
mod trim;

pub use cpu::baseline::{CpuidMask, cpuid_masks};
pub use cpu::profile::{CpuProfile, host_cpu};
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use devices::fuzzing;
pub use error::Error;
pub use server::serve;
