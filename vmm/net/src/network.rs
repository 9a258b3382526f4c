use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use tokio::net::{TcpListener, UnixStream};

use crate::frames::{Link, pump};
use crate::gateway::{Gateway, Task};
use crate::kernel::{self, Namespace, Publication, off_thread};
use crate::{Answers, Authority, Error, Policy, Result, lock, tcp};

/// One sandbox's network. Dropping it cuts every connection and frees the namespace.
pub struct Network {
    gateway: Arc<Gateway>,
    listener: Arc<TcpListener>,
    pump: Mutex<Option<Task>>,
    publications: Mutex<Vec<Publication>>,
}

impl Network {
    pub(crate) fn start(namespace: Namespace, policy: Policy, authority: Arc<Authority>) -> Self {
        let gateway = Arc::new(Gateway::new(namespace.tap, policy, authority));
        let listener = Arc::new(namespace.listener);
        gateway.spawn(tcp::accept(gateway.clone(), listener.clone()));
        Self { gateway, listener, pump: Mutex::default(), publications: Mutex::default() }
    }

    /// Applies at once, and resets the open connections that it does not allow. So are those whose
    /// requests it would check or add a credential to, if they were opened without that.
    pub fn set_policy(&self, policy: Policy) {
        self.gateway.policy.set(policy);
    }

    /// Carries a guest's frames, in place of any earlier stream. Connections outlive the change.
    ///
    /// Both ways, a frame is a little-endian `u32` that counts what follows, a `virtio_net_hdr` of
    /// 10 bytes, and Ethernet. A length above [`MAX_FRAME`](crate::MAX_FRAME) closes the stream.
    pub fn carry(&self, stream: UnixStream) {
        self.attach(Link::Stream(stream));
    }

    /// Gives an `eth0` to the network namespace of a process, and carries its frames. A caller who
    /// is not root must have made the user namespace that owns it, or one above that.
    pub async fn join(&self, pidfd: BorrowedFd<'_>) -> Result<()> {
        let pidfd = pidfd.try_clone_to_owned().map_err(Error::during("copying a pidfd"))?;
        self.attach(Link::Tap(off_thread(move || kernel::join(&pidfd)).await?));
        Ok(())
    }

    /// Binds the namespace at `/run/netns/NAME`, where the guest's TCP ports can be reached. It
    /// needs root, and a name that is free.
    pub fn publish(&self, name: &str) -> Result<()> {
        let publication = Publication::new(&*self.listener, name)?;
        lock(&self.publications).push(publication);
        Ok(())
    }

    /// What DNS has told the guest, for the children of its branches to inherit.
    pub fn answers(&self) -> Answers {
        lock(&self.gateway.answers).clone()
    }

    /// Takes `answers` as if DNS had given them. They open addresses, so they must come from a
    /// source that is trusted as much as the policy's.
    pub fn inherit(&self, answers: Answers) {
        lock(&self.gateway.answers).merge(answers);
    }

    fn attach(&self, link: Link) {
        let mut current = lock(&self.pump);
        *current = Some(Task(self.gateway.spawn(pump(self.gateway.clone(), link))));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.gateway.close();
    }
}
