//! Moves the bytes of one connection, once its first ones have been judged.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::ReadHalf;

use super::flow::{Flow, Handling};
use super::sniff::{MAX_OPENING, Opening, Sniffed, sniff};
use super::{drained, proxy};
use crate::policy::Direction;

const BUFFER: usize = 64 << 10;
/// How long part of a line is held back, in case it becomes a request for the proxy.
const LINE_TIME: Duration = Duration::from_millis(500);

type Reader<'a> = &'a mut (dyn AsyncRead + Send + Unpin);
type Writer<'a> = &'a mut (dyn AsyncWrite + Send + Unpin);

/// Which end of a copy failed.
enum Broken {
    Source(io::Error),
    Sink(io::Error),
}

impl From<Broken> for io::Error {
    fn from((Broken::Source(error) | Broken::Sink(error)): Broken) -> Self {
        error
    }
}

/// What has been read from the guest and not yet passed on.
struct Start {
    bytes: Vec<u8>,
    is_judged: bool,
}

pub(super) async fn serve(
    flow: &Arc<Flow>,
    guest: &mut TcpStream,
    mut server: TcpStream,
) -> io::Result<()> {
    let (mut bytes, mut first) = (Vec::new(), [0]);
    let opening = tokio::select! {
        opening = read_opening(flow, guest, &mut bytes) => opening?,
        // In SSH, SMTP and MySQL the server speaks first.
        _ = server.peek(&mut first) => None,
    };
    let start = Start { bytes, is_judged: opening.is_some() };
    let handling = opening.clone().map_or(Some(Handling::Relay), |opening| flow.settle(opening));
    if handling.ok_or_else(forbidden)? == Handling::Relay {
        let (mut reader, mut writer) = server.split();
        exchange(flow, guest, start, &mut reader, &mut writer).await?;
        drained(&server).await;
        return Ok(());
    }
    let secure_name = if let Some(Opening::Tls(name)) = opening { Some(name) } else { None };
    // Through a pipe, the proxy's traffic is metered as any other.
    let (near, far) = tokio::io::duplex(BUFFER);
    let (mut reader, mut writer) = tokio::io::split(near);
    let proxy = Box::pin(proxy::serve(flow.clone(), far, server, secure_name));
    tokio::try_join!(exchange(flow, guest, start, &mut reader, &mut writer), proxy).map(drop)
}

/// Gives `None` if it is not worth waiting longer. Loses nothing if it is cancelled.
async fn read_opening(
    flow: &Flow,
    guest: &mut TcpStream,
    bytes: &mut Vec<u8>,
) -> io::Result<Option<Opening>> {
    loop {
        let may_give_up = match sniff(bytes) {
            Sniffed::Known(opening) => return Ok(Some(opening)),
            Sniffed::PartOfHello => false,
            Sniffed::PartOfLine => !bytes.is_empty(),
        };
        if may_give_up && !flow.would_proxy_http() {
            return Ok(None);
        }
        tokio::select! {
            biased;
            has_more = read_more(guest, bytes) => if !has_more? { return Ok(None) },
            () = tokio::time::sleep(LINE_TIME), if may_give_up => return Ok(None),
        }
    }
}

async fn read_more(guest: Reader<'_>, bytes: &mut Vec<u8>) -> io::Result<bool> {
    bytes.reserve(4096);
    Ok(guest.take((MAX_OPENING - bytes.len()) as u64).read_buf(bytes).await? != 0)
}

/// Copies both ways, until each has ended.
async fn exchange(
    flow: &Flow,
    guest: &mut TcpStream,
    start: Start,
    from_server: Reader<'_>,
    to_server: Writer<'_>,
) -> io::Result<()> {
    let (from_guest, mut to_guest) = guest.split();
    let mut outward = pin!(copy_out(flow, start, from_guest, to_server));
    let mut inward = pin!(copy(flow, Direction::In, from_server, &mut to_guest));
    tokio::select! {
        ended = &mut inward => {
            ended?;
            outward.await?;
            Ok(())
        }
        ended = &mut outward => match ended {
            Ok(guest) => tokio::select! {
                ended = inward => Ok(ended?),
                // Or a silent server would keep the place of a guest's socket that is long gone.
                _ = guest.ready(Interest::ERROR) => Err(ErrorKind::ConnectionReset.into()),
            },
            // A server may say why before it hangs up.
            Err(Broken::Sink(error)) => Err(inward.await.map_or_else(Into::into, |()| error)),
            Err(Broken::Source(error)) => Err(error),
        },
    }
}

/// If the start is yet to be judged, it is too late for the proxy: only a relay will do.
async fn copy_out<'a>(
    flow: &Flow,
    Start { mut bytes, mut is_judged }: Start,
    mut guest: ReadHalf<'a>,
    server: Writer<'_>,
) -> Result<ReadHalf<'a>, Broken> {
    let (mut sent, mut has_more) = (0, true);
    while !is_judged {
        let opening = match sniff(&bytes) {
            Sniffed::Known(opening) => opening,
            Sniffed::PartOfHello if !has_more => Opening::Unreadable,
            Sniffed::PartOfLine if !has_more => Opening::Other,
            part => {
                if part == Sniffed::PartOfLine {
                    write(flow, Direction::Out, &bytes[sent..], server).await?;
                    sent = bytes.len();
                }
                has_more = read_more(&mut guest, &mut bytes).await.map_err(Broken::Source)?;
                continue;
            }
        };
        if flow.settle(opening) != Some(Handling::Relay) {
            return Err(Broken::Source(forbidden()));
        }
        is_judged = true;
    }
    write(flow, Direction::Out, &bytes[sent..], server).await?;
    drop(bytes);
    copy(flow, Direction::Out, &mut guest, server).await?;
    Ok(guest)
}

async fn copy(
    flow: &Flow,
    direction: Direction,
    source: Reader<'_>,
    sink: Writer<'_>,
) -> Result<(), Broken> {
    let mut buffer = Vec::with_capacity(BUFFER);
    while source.read_buf(&mut buffer).await.map_err(Broken::Source)? != 0 {
        write(flow, direction, &buffer, sink).await?;
        buffer.clear();
    }
    sink.shutdown().await.map_err(Broken::Sink)
}

async fn write(
    flow: &Flow,
    direction: Direction,
    mut bytes: &[u8],
    sink: Writer<'_>,
) -> Result<(), Broken> {
    let policy = &flow.gateway.policy;
    while !bytes.is_empty() {
        let (portion, rest) = bytes.split_at(bytes.len().min(policy.portion()));
        policy.throttle(direction, portion.len()).await;
        sink.write_all(portion).await.map_err(Broken::Sink)?;
        bytes = rest;
    }
    Ok(())
}

fn forbidden() -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, "its first bytes name no allowed host")
}
