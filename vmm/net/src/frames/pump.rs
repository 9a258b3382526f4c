//! Moves frames between a guest and its gateway.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::task::coop::consume_budget;

use super::fragments::Fragments;
use super::{MAX_FRAME, dispatch};
use crate::gateway::Gateway;
use crate::kernel::Tap;

/// The way to a guest's `eth0`.
pub(crate) enum Link {
    /// Each frame follows its length.
    Stream(UnixStream),
    Tap(Tap),
}

enum Source<'a> {
    Stream(BufReader<ReadHalf<'a>>),
    Tap(&'a Tap),
}

enum Sink<'a> {
    Stream(WriteHalf<'a>),
    Tap(&'a Tap),
}

/// Runs until the link breaks.
pub(crate) async fn pump(gateway: Arc<Gateway>, mut link: Link) {
    let (source, sink) = match &mut link {
        Link::Stream(stream) => {
            let (reader, writer) = stream.split();
            (Source::Stream(BufReader::new(reader)), Sink::Stream(writer))
        }
        Link::Tap(tap) => (Source::Tap(tap), Sink::Tap(tap)),
    };
    let Err(error) = tokio::try_join!(from_guest(&gateway, source), to_guest(&gateway, sink));
    tracing::debug!("a guest's link is down: {error}");
}

async fn from_guest(gateway: &Arc<Gateway>, mut source: Source<'_>) -> io::Result<Infallible> {
    let (mut buffer, mut fragments) = (vec![0; MAX_FRAME], Fragments::default());
    loop {
        let length = match &mut source {
            Source::Stream(stream) => {
                let length = stream.read_u32_le().await? as usize;
                let too_long = || io::Error::other(format!("a frame of {length} bytes"));
                stream.read_exact(buffer.get_mut(..length).ok_or_else(too_long)?).await?
            }
            Source::Tap(tap) => tap.receive(&mut buffer).await?,
        };
        dispatch::from_guest(gateway, &mut fragments, &buffer[..length.min(MAX_FRAME)]);
        // A flood must not keep the thread from other sandboxes.
        consume_budget().await;
    }
}

async fn to_guest(gateway: &Gateway, mut sink: Sink<'_>) -> io::Result<Infallible> {
    // Waits for the pump that this one replaces.
    let mut outbox = gateway.outbox.lock().await;
    let mut buffer = vec![0; MAX_FRAME];
    loop {
        let frame = tokio::select! {
            length = gateway.tap.receive(&mut buffer) => {
                dispatch::from_kernel(&buffer[..length?.min(MAX_FRAME)])
            }
            frame = outbox.recv() => frame,
        };
        match (frame, &mut sink) {
            (Some(frame), Sink::Stream(stream)) => {
                let length = (frame.len() as u32).to_le_bytes();
                let mut both = hyper::body::Buf::chain(&length[..], &frame[..]);
                stream.write_all_buf(&mut both).await?;
            }
            (Some(frame), Sink::Tap(tap)) => tap.send(&frame),
            (None, _) => {}
        }
        consume_budget().await;
    }
}
