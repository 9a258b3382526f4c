//! The host's end of a byte stream to or from a guest. It holds a few pieces at most.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use warmfork_protocol::{Bypass, PipeId, PipeOrder, Reply, Request};

use super::calls::Visit;
use crate::Error;
use crate::guest::{CallError, Replies, wrong_answer};

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

/// Why a pipe gave nothing more.
pub(super) enum Broken {
    /// With the guest's `errno`, and its reason.
    Refused(i32, String),
    Sandbox(Error),
}

/// Closed when both halves are dropped.
struct Pipe {
    id: PipeId,
    visit: Visit,
    /// For each piece.
    patience: Option<Duration>,
}

pub(super) struct Reader {
    pipe: Arc<Pipe>,
    /// Asked for while the caller deals with the piece before.
    ahead: Option<Replies>,
}

pub(super) struct Writer {
    pipe: Arc<Pipe>,
    in_flight: VecDeque<Replies>,
    window: usize,
    bypass: Option<UnixStream>,
}

/// `window` is how many pieces may be on their way to the guest.
pub(super) async fn open(
    visit: Visit,
    order: PipeOrder,
    bypass: Option<(Bypass, UnixStream)>,
    (window, patience): (usize, Option<Duration>),
) -> Result<(Reader, Writer), Broken> {
    let pipe = Arc::new(Pipe { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), visit, patience });
    let (far, bypass) = bypass.unzip();
    pipe.settle(pipe.visit.live.guest.agent.send_with(Request::Pipe(pipe.id, order), far)).await?;
    let writer = Writer { pipe: pipe.clone(), in_flight: VecDeque::new(), window, bypass };
    Ok((Reader { pipe, ahead: None }, writer))
}

impl Pipe {
    fn send(&self, order: PipeOrder) -> Replies {
        self.visit.live.guest.agent.send(Request::Pipe(self.id, order))
    }

    async fn settle(&self, replies: Replies) -> Result<Vec<u8>, Broken> {
        self.wait(self.visit.live.guest.reply(replies)).await
    }

    async fn wait(
        &self,
        reply: impl Future<Output = Result<Reply, CallError>>,
    ) -> Result<Vec<u8>, Broken> {
        let reply = match self.patience {
            Some(limit) => self.visit.live.guest.within_running_time(limit, reply).await,
            None => reply.await,
        };
        match reply {
            Ok(Reply::Done) => Ok(Vec::new()),
            Ok(Reply::Bytes(bytes)) => Ok(bytes),
            Ok(Reply::Refused(errno, reason)) => Err(Broken::Refused(errno, reason)),
            Ok(_) => Err(Broken::Sandbox(self.visit.explain(wrong_answer()))),
            Err(error) => Err(Broken::Sandbox(self.visit.explain(error))),
        }
    }
}

impl Drop for Pipe {
    fn drop(&mut self) {
        self.send(PipeOrder::Close);
    }
}

impl Reader {
    /// `None` at a good end.
    pub async fn read(&mut self) -> Result<Option<Vec<u8>>, Broken> {
        let replies = self.ahead.take().unwrap_or_else(|| self.pipe.send(PipeOrder::Read));
        let bytes = self.pipe.settle(replies).await?;
        self.ahead = (!bytes.is_empty()).then(|| self.pipe.send(PipeOrder::Read));
        Ok(self.ahead.is_some().then_some(bytes))
    }
}

impl Writer {
    pub async fn write(&mut self, piece: Vec<u8>) -> Result<(), Broken> {
        self.await_room(self.window - 1).await?;
        self.in_flight.push_back(self.pipe.send(PipeOrder::Write(piece)));
        Ok(())
    }

    /// `None` if there is no bypass.
    pub async fn write_bypassed(&mut self, bytes: &[u8]) -> Option<Result<(), Broken>> {
        let bypass = self.bypass.as_mut()?;
        let write = async {
            Ok(match bypass.write_all(bytes).await {
                Ok(()) => Reply::Done,
                Err(error) => Reply::Refused(error.raw_os_error().unwrap_or(0), error.to_string()),
            })
        };
        Some(self.pipe.wait(write).await.map(drop))
    }

    pub async fn finish(&mut self) -> Result<(), Broken> {
        self.bypass = None;
        self.await_room(0).await?;
        self.pipe.settle(self.pipe.send(PipeOrder::Finish)).await.map(drop)
    }

    async fn await_room(&mut self, left: usize) -> Result<(), Broken> {
        while self.in_flight.len() > left
            && let Some(replies) = self.in_flight.pop_front()
        {
            self.pipe.settle(replies).await?;
        }
        Ok(())
    }
}
