//! The guest's name server. It passes on no message: it asks the host's resolver for the addresses
//! of allowed names, and remembers what it answered.

mod answers;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod message;

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

pub use answers::Answers;
use dns_lookup::{AddrInfoHints, LookupErrorKind};
use message::{Code, MAX_ADDRESSES, Query};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::frames::{Ends, datagram};
use crate::gateway::Gateway;
use crate::lock;
use crate::policy::Domain;

const MAX_QUERIES: usize = 256;
const MAX_QUERY_BYTES: usize = 4096;
const MAX_LOOKUPS: usize = 8;
const LOOKUP_TIME: Duration = Duration::from_secs(15);
const IDLE_TIME: Duration = Duration::from_secs(10);

/// A lookup holds one of the runtime's blocking threads, which the daemon needs for its files.
static ALL_LOOKUPS: Semaphore = Semaphore::const_new(128);

pub(crate) struct Limits {
    queries: Arc<Semaphore>,
    lookups: Arc<Semaphore>,
}

impl Default for Limits {
    fn default() -> Self {
        let [queries, lookups] = [MAX_QUERIES, MAX_LOOKUPS].map(|it| Semaphore::new(it).into());
        Self { queries, lookups }
    }
}

pub(crate) fn serve_datagram(gateway: &Arc<Gateway>, ends: Ends, message: &[u8]) {
    let Some(query) = Query::parse(message) else { return };
    let Ok(place) = gateway.dns.queries.clone().try_acquire_owned() else { return };
    let shared = gateway.clone();
    gateway.spawn(async move {
        shared.deliver(datagram(ends, &answer(&shared, query).await)).await;
        drop(place);
    });
}

pub(crate) async fn serve_stream(gateway: &Gateway, stream: &mut TcpStream) -> io::Result<()> {
    while let Ok(length) = timeout(IDLE_TIME, stream.read_u16()).await? {
        if usize::from(length) > MAX_QUERY_BYTES {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut message = vec![0; length.into()];
        timeout(IDLE_TIME, stream.read_exact(&mut message)).await??;
        let reply =
            answer(gateway, Query::parse(&message).ok_or(io::ErrorKind::InvalidData)?).await;
        let reply = [&(reply.len() as u16).to_be_bytes()[..], &reply].concat();
        timeout(IDLE_TIME, stream.write_all(&reply)).await??;
    }
    stream.shutdown().await
}

async fn answer(gateway: &Gateway, query: Query) -> Vec<u8> {
    let Some(name) = query.name.clone().filter(|name| gateway.policy.get().allows_lookup(name))
    else {
        // Not REFUSED, which musl ignores until its time is up.
        return query.reply(Code::NoSuchName, &[]);
    };
    if !query.wants_addresses() {
        // Not NXDOMAIN, which makes musl throw away the IPv4 addresses too.
        return query.reply(Code::NoError, &[]);
    }
    let found = timeout(LOOKUP_TIME, look_up(&gateway.dns, name.clone())).await;
    let mut addresses = match found.unwrap_or(Err(Code::ServerFailure)) {
        Ok(addresses) => addresses,
        Err(code) => return query.reply(code, &[]),
    };
    let policy = gateway.policy.get();
    addresses.retain(|&address| policy.allows_answer(&name, address));
    addresses.truncate(MAX_ADDRESSES);
    addresses.iter().for_each(|&address| lock(&gateway.answers).record(&name, address));
    query.reply(Code::NoError, &addresses)
}

async fn look_up(limits: &Limits, name: Domain) -> Result<Vec<Ipv4Addr>, Code> {
    let places = (limits.lookups.clone().acquire_owned().await, ALL_LOOKUPS.acquire().await);
    let lookup = tokio::task::spawn_blocking(move || {
        // The call cannot be cancelled, so it keeps them for as long as it runs.
        let _places = places;
        ask_host(&name)
    });
    lookup.await.unwrap_or(Err(Code::ServerFailure))
}

fn ask_host(name: &Domain) -> Result<Vec<Ipv4Addr>, Code> {
    let hints =
        AddrInfoHints { address: libc::AF_INET, socktype: libc::SOCK_STREAM, ..Default::default() };
    match dns_lookup::getaddrinfo(Some(name.as_str()), None, Some(hints)) {
        Ok(found) => Ok(found
            .filter_map(|entry| match entry.ok()?.sockaddr.ip() {
                IpAddr::V4(address) => Some(address),
                IpAddr::V6(_) => None,
            })
            .collect()),
        Err(error) => Err(match error.kind() {
            LookupErrorKind::NoName => Code::NoSuchName,
            LookupErrorKind::NoData => Code::NoError,
            _ => Code::ServerFailure,
        }),
    }
}
