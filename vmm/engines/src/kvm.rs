//! Whether this host has a KVM that can run Linux.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;

#[cfg(not(target_arch = "x86_64"))]
pub use other_cpus::{CpuProfile, CpuidMask, cpuid_masks, host_cpu};
#[cfg(target_arch = "x86_64")]
pub use warmfork_builtin::{CpuProfile, CpuidMask, cpuid_masks, host_cpu};

use crate::Error;

/// Decided by the CPU's flags alone: without them `/dev/kvm` may open and still run no guest.
pub fn cpu_can_virtualise() -> bool {
    let Ok(cpuinfo) = File::open("/proc/cpuinfo") else { return false };
    let mut lines = BufReader::new(cpuinfo).lines().map_while(Result::ok);
    let flags = lines.find(|line| line.starts_with("flags")).unwrap_or_default();
    flags.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
}

/// An open `/dev/kvm`, and the CPU that its guests see.
#[derive(Debug)]
pub struct Kvm {
    pub(crate) device: File,
    pub cpu: CpuProfile,
}

impl Kvm {
    pub fn open() -> Result<Self, Error> {
        if !cfg!(target_arch = "x86_64") {
            return Err(Error::Unavailable("microVMs need an x86-64 CPU".into()));
        }
        if !cpu_can_virtualise() {
            return Err(Error::Unavailable(
                "KVM is unavailable: the CPU shows neither vmx nor svm. Fix: enable virtualisation \
                 in the firmware or nested virtualisation in the hypervisor, or use a bare-metal \
                 host. In a clone of the source, `cargo xtask lab -- COMMAND` runs on an emulated one"
                    .into(),
            ));
        }
        let device = File::options().read(true).write(true).open("/dev/kvm").map_err(|error| {
            let fix = match error.kind() {
                io::ErrorKind::PermissionDenied => {
                    "`sudo warmfork setup host` or `sudo usermod -aG kvm $USER`, then log in again"
                }
                _ => "`sudo modprobe kvm_intel` or `sudo modprobe kvm_amd`",
            };
            Error::Unavailable(format!(
                "KVM is unavailable: cannot open /dev/kvm: {error}. Fix: {fix}"
            ))
        })?;
        let cpu = host_cpu(device.as_fd()).map_err(|error| {
            Error::Unavailable(format!(
                "KVM is unavailable: {error}. Fix: use Linux 5.15 or later, and stop any other \
                 hypervisor"
            ))
        })?;
        Ok(Self { device, cpu })
    }
}

/// The monitor is not compiled for them, so no [`Kvm`] is ever made.
#[cfg(not(target_arch = "x86_64"))]
mod other_cpus {
    const REASON: &str = "microVMs need an x86-64 CPU";

    #[derive(Debug, Clone)]
    pub struct CpuProfile {
        pub vendor: String,
        pub features: Vec<u32>,
        pub tsc_khz: u32,
        pub can_scale_tsc: bool,
    }

    impl CpuProfile {
        pub fn can_run(&self, _: &Self) -> Result<(), String> {
            Err(REASON.into())
        }

        pub fn baseline(&self, _: u8) -> Result<Vec<u32>, String> {
            Err(REASON.into())
        }
    }

    pub struct CpuidMask {
        pub leaf: u32,
        pub subleaf: u32,
        pub flags: u32,
        pub register: usize,
        pub kept: u32,
        pub set: u32,
    }

    pub fn cpuid_masks(
        _: std::os::fd::BorrowedFd<'_>,
        _: &[u32],
    ) -> Result<Vec<CpuidMask>, &'static str> {
        Err(REASON)
    }

    pub fn host_cpu(_: std::os::fd::BorrowedFd<'_>) -> Result<CpuProfile, &'static str> {
        Err(REASON)
    }
}
