//! What all the tasks of one sandbox's network share.

use std::sync::{Arc, Mutex};

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tokio_util::sync::CancellationToken;

use crate::kernel::Tap;
use crate::policy::LivePolicy;
use crate::{Answers, Authority, Policy, dns, tcp, udp};

const OUTBOX_FRAMES: usize = 256;

pub(crate) struct Gateway {
    pub tap: Tap,
    pub policy: LivePolicy,
    pub authority: Arc<Authority>,
    pub answers: Mutex<Answers>,
    pub tcp: tcp::Table,
    pub udp: udp::Table,
    pub dns: dns::Limits,
    /// Frames for the guest that do not come from the tap.
    pub outbox: tokio::sync::Mutex<mpsc::Receiver<Vec<u8>>>,
    post: mpsc::Sender<Vec<u8>>,
    runtime: Handle,
    closed: CancellationToken,
}

/// Ends a task when dropped.
pub(crate) struct Task(pub AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Gateway {
    pub fn new(tap: Tap, policy: Policy, authority: Arc<Authority>) -> Self {
        let (post, outbox) = mpsc::channel(OUTBOX_FRAMES);
        Self {
            tap,
            policy: LivePolicy::new(policy),
            authority,
            answers: Mutex::default(),
            tcp: tcp::Table::default(),
            udp: udp::Table::default(),
            dns: dns::Limits::default(),
            outbox: outbox.into(),
            post,
            runtime: Handle::current(),
            closed: CancellationToken::new(),
        }
    }

    /// Runs `task` until it ends or the gateway is closed.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        self.runtime.spawn(self.closed.clone().run_until_cancelled_owned(task)).abort_handle()
    }

    pub fn close(&self) {
        self.closed.cancel();
    }

    /// Sends a frame to the guest, unless it has stopped reading.
    pub fn reply(&self, frame: Vec<u8>) {
        let _ = self.post.try_send(frame);
    }

    /// The same, but waits for room.
    pub async fn deliver(&self, frame: Vec<u8>) {
        let _ = self.post.send(frame).await;
    }
}
