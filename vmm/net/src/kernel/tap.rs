use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::{io, mem};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// A tap whose frames start with a `virtio_net_hdr`. It is deleted when dropped.
pub(crate) struct Tap(AsyncFd<Device>);

struct Device(Option<OwnedFd>);

impl Tap {
    /// Makes it in the namespace in which `tun` was opened.
    pub(super) fn create(tun: OwnedFd, name: &str) -> io::Result<Self> {
        // SAFETY: it is plain data, for which zeros are valid.
        let mut request: libc::ifreq = unsafe { mem::zeroed() };
        for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
            *slot = byte as _;
        }
        let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_TUN_EXCL;
        request.ifr_ifru.ifru_flags = flags as _;
        let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4);
        // SAFETY: this request takes an `ifreq`, which outlives the call.
        if unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } == -1 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: this request takes a number.
        if unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) } == -1 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: a `Device` owns its descriptor, and keeps it until it is dropped.
        Ok(Self(unsafe { AsyncFd::register_with_interest(Device(Some(tun)), Interest::READABLE) }?))
    }

    /// Loses no frame if it is cancelled.
    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = |device: &Device| Ok(rustix::io::read(device.fd(), &mut *buffer)?);
        self.0.async_io(Interest::READABLE, read).await
    }

    /// A tap never makes its writer wait. What it refuses is lost, as on a wire.
    pub fn send(&self, frame: &[u8]) {
        let _ = rustix::io::write(self.0.get_ref().fd(), frame);
    }
}

impl Device {
    fn fd(&self) -> &OwnedFd {
        self.0.as_ref().expect("only `drop` takes it")
    }
}

impl AsRawFd for Device {
    fn as_raw_fd(&self) -> RawFd {
        self.fd().as_raw_fd()
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // Deleting a link waits for RCU grace periods, which is too long for a worker thread.
        if let (Some(fd), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn_blocking(move || drop(fd));
        }
    }
}
