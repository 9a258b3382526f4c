//! The sandbox's network, from inside. In a VM that is a tap, whose frames a process of the agent's
//! carries over vsock, so that a guest with no network has no device to pay for.

mod connections;
mod pump;
mod tap;

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use warmfork_protocol::NETWORK_VSOCK_PORT;

use crate::boot::AGENT_DIR;
use crate::host::listen_on_vsock;
use crate::identity::own_file;
use crate::process::keep_only;

const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 42, 0, 2);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 42, 0, 1);
/// Where distributions keep the certificates that they trust.
const BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];
const BUNDLE_VARIABLES: [&str; 5] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "NODE_EXTRA_CA_CERTS",
];

#[derive(Default)]
pub struct Network {
    pump: Option<Pid>,
    has_resolver: bool,
}

impl Network {
    /// Without a kernel of its own, the host makes the device.
    pub fn connect(&mut self, has_own_kernel: bool) -> Result<()> {
        if !std::mem::replace(&mut self.has_resolver, true) {
            writeln!(own_file("resolv.conf", has_own_kernel)?, "nameserver {GATEWAY}")?;
        }
        match self.pump {
            Some(_) => connections::reset_all().context("resetting inherited connections"),
            None if has_own_kernel => self.start_pump().context("making eth0"),
            None => Ok(()),
        }
    }

    pub fn disconnect(&mut self) -> Result<()> {
        if let Some(pump) = self.pump.take() {
            connections::reset_all().context("resetting connections")?;
            // The tap goes with it.
            kill_process(pump, Signal::KILL)?;
            waitpid(Some(pump), WaitOptions::empty())?;
            unmount("/etc/resolv.conf", UnmountFlags::DETACH)?;
            fs::remove_file(Path::new(AGENT_DIR).join("resolv.conf"))?;
            self.has_resolver = false;
        }
        Ok(())
    }

    pub fn reaped(&mut self, pid: Pid) {
        self.pump.take_if(|pump| *pump == pid);
    }

    fn start_pump(&mut self) -> std::io::Result<()> {
        let (tap, listener) = (tap::create()?, listen_on_vsock(NETWORK_VSOCK_PORT)?);
        // SAFETY: the agent has one thread, so the child's copy of its memory is consistent.
        match unsafe { libc::fork() } {
            -1 => return Err(std::io::Error::last_os_error()),
            0 => {
                if let Ok([tap, listener]) = keep_only([tap.as_fd(), listener.as_fd()]) {
                    pump::run(&tap, &listener);
                }
                // SAFETY: `_exit` runs nothing of the agent's, whose copy this process is.
                unsafe { libc::_exit(1) }
            }
            pid => self.pump = Pid::from_raw(pid),
        }
        Ok(())
    }
}

/// Stores the image's certificates with this one, and gives the variables that name them.
pub fn trust(certificate: &str) -> Result<BTreeMap<String, String>> {
    let own = BUNDLES.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default();
    let path = format!("{AGENT_DIR}/certificates.pem");
    fs::write(&path, [certificate.as_bytes(), b"\n", &own].concat())
        .context("storing the certificates")?;
    Ok(BUNDLE_VARIABLES.iter().map(|name| (name.to_string(), path.clone())).collect())
}
