//! The host's end of a guest's volumes. Nothing that a pump asks for is believed.

use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::task::AbortHandle;
use warmfork_protocol::{
    BlockRequest, MAX_TRANSFER_BYTES, Request, Tally, VOLUME_VSOCK_PORT, VolumeOrder,
};
use warmfork_vmm::Vm;

use super::{CallError, Enclosure, Guest, Waking};
use crate::fleet::Attachment;
use crate::{Error, Limits, Outcome, lock};

const EIO: u32 = 5;

impl Guest {
    /// Returns whether it had to be mounted anew.
    pub async fn mount(
        &self,
        (slot, path): (u8, &str),
        volume: &Arc<Attachment>,
        waking: Waking,
    ) -> Result<bool, CallError> {
        let Enclosure::Vm(vm) = self.enclosure.clone() else {
            return Err(CallError::Failed("only a microVM has volumes".into()));
        };
        lock(&self.volume_servers).remove(&slot).inspect(AbortHandle::abort);
        let mut tally = None;
        if waking == Waking::Unchanged {
            let greeted = tokio::time::timeout(self.patience, greet(&*vm, slot)).await;
            tally =
                greeted.ok().flatten().map(|(_, tally)| tally).filter(|it| volume.is_known_to(*it));
        }
        let token = tally.map_or_else(|| volume.change_writer(), |tally| tally.token);
        let order = async |order| self.command(Request::Volume(order), 24 * self.patience).await;
        if tally.is_none() {
            order(VolumeOrder::Plug { slot, token, bytes: volume.bytes }).await?;
        }
        self.serve_volume(vm, (slot, token), volume.clone());
        order(VolumeOrder::Mount { slot, path: path.into() }).await.map(|()| tally.is_none())
    }

    /// Has it write back what it has cached of its volumes.
    pub async fn sync_volumes(&self) -> Result<(), CallError> {
        let limits = Limits::default().timeout(6 * self.patience).for_agent(self.patience / 5);
        let limits = limits.map_err(CallError::Host)?;
        let sync = self.run(Request::Volume(VolumeOrder::Sync(limits)), limits.timeout, None, None);
        // Sooner than `run` would end a guest that is silent.
        match self.within(limits.timeout, sync).await?.outcome {
            Outcome::Exited(0) => Ok(()),
            outcome => Err(CallError::Failed(format!("writing its volumes back: {outcome:?}"))),
        }
    }

    fn serve_volume(&self, vm: Arc<dyn Vm>, (slot, token): (u8, u64), volume: Arc<Attachment>) {
        let (mut is_open, patience) = (self.volumes_are_open.subscribe(), self.patience);
        let server = tokio::spawn(async move {
            let serve = async || loop {
                let greeted = tokio::time::timeout(patience, greet(&*vm, slot)).await;
                if let Ok(Some((stream, _))) = greeted {
                    answer_all(stream, token, &volume).await;
                }
                tokio::time::sleep(patience / 50).await;
            };
            loop {
                let serves = *is_open.borrow_and_update();
                tokio::select! {
                    biased;
                    _ = vm.jail().stopped() => break,
                    changed = is_open.changed() => if changed.is_err() { break },
                    () = serve(), if serves => {}
                }
            }
        });
        lock(&self.volume_servers).insert(slot, server.abort_handle());
    }
}

async fn greet(vm: &dyn Vm, slot: u8) -> Option<(UnixStream, Tally)> {
    let mut stream = vm.connect(VOLUME_VSOCK_PORT + u32::from(slot)).await.ok()?;
    // The pump waits for this, so that nothing follows the monitor's own line.
    stream.write_u8(0).await.ok()?;
    let mut tally = [0; 24];
    stream.read_exact(&mut tally).await.ok().map(|_| (stream, Tally::decode(tally)))
}

async fn answer_all(mut stream: UnixStream, token: u64, volume: &Arc<Attachment>) -> Option<()> {
    let mut has_failed = false;
    loop {
        let mut head = [0; 24];
        stream.read_exact(&mut head).await.ok()?;
        let BlockRequest { kind, length, offset, changes } = BlockRequest::decode(head);
        let range = offset..offset.checked_add(length.into()).filter(|end| *end <= volume.bytes)?;
        let nothing = |done: Result<(), Error>| done.map(|()| Vec::new());
        let answer = match kind {
            BlockRequest::TRIM => nothing(volume.trim((token, changes), range).await),
            _ if length > MAX_TRANSFER_BYTES => return None,
            BlockRequest::READ => volume.read(token, range).await,
            BlockRequest::WRITE => {
                let mut bytes = vec![0; length as usize];
                stream.read_exact(&mut bytes).await.ok()?;
                nothing(volume.write((token, changes), offset, &bytes).await)
            }
            BlockRequest::FLUSH => nothing(volume.barrier(token).await),
            _ => return None,
        };
        let errno = answer.as_ref().map_or(EIO, |_| 0);
        if let Err(error) = &answer
            && !std::mem::replace(&mut has_failed, true)
        {
            tracing::warn!("a request for volume {} is refused: {error}", volume.name);
        }
        stream
            .write_all(&[&errno.to_le_bytes()[..], &answer.unwrap_or_default()].concat())
            .await
            .ok()?;
    }
}
