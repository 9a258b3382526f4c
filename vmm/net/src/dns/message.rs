//! As much of RFC 1035 as it takes to answer one question with addresses.

use std::net::Ipv4Addr;

use crate::policy::Domain;

const HEADER: usize = 12;
const MAX_NAME: usize = 255;
/// So many fit in 512 bytes beside the longest name, so no reply is ever truncated.
pub(super) const MAX_ADDRESSES: usize = 15;
/// Type A, class IN.
const ADDRESS: [u8; 4] = [0, 1, 0, 1];
/// The host's resolver does not tell the real one.
const SECONDS_TO_LIVE: u32 = 30;

#[derive(Clone, Copy)]
pub(super) enum Code {
    NoError = 0,
    ServerFailure = 2,
    NoSuchName = 3,
}

pub(super) struct Query {
    /// The header and the question, which a reply repeats.
    start: Vec<u8>,
    /// Unless it is no host's name.
    pub name: Option<Domain>,
}

impl Query {
    pub fn parse(message: &[u8]) -> Option<Self> {
        let (header, mut rest) = message.split_first_chunk::<HEADER>()?;
        // A plain query, with one question.
        if header[2] & 0xf8 != 0 || header[4..6] != [0, 1] {
            return None;
        }
        let mut labels = Vec::new();
        while let (&length @ 1.., after) = rest.split_first()? {
            let (label, after) = after.split_at_checked(length.into())?;
            if length > 63 || message.len() - after.len() >= HEADER + MAX_NAME {
                return None;
            }
            labels.push(String::from_utf8_lossy(label));
            rest = after;
        }
        let start = message.get(..message.len() - rest.len() + 1 + ADDRESS.len())?.to_vec();
        let is_plain = labels.iter().all(|label| !label.contains('.'));
        Some(Self { start, name: Domain::parse(&labels.join(".")).ok().filter(|_| is_plain) })
    }

    pub fn wants_addresses(&self) -> bool {
        self.start.ends_with(&ADDRESS)
    }

    pub fn reply(self, code: Code, addresses: &[Ipv4Addr]) -> Vec<u8> {
        let mut reply = self.start;
        // A response, with the wish for recursion repeated and granted.
        (reply[2], reply[3]) = (0x80 | reply[2] & 1, 0x80 | code as u8);
        reply[6..HEADER].copy_from_slice(&[0, addresses.len() as u8, 0, 0, 0, 0]);
        for address in addresses {
            // The name is a pointer to the question's.
            reply.extend([0xc0, HEADER as u8]);
            reply.extend(ADDRESS);
            reply.extend(SECONDS_TO_LIVE.to_be_bytes());
            reply.extend([0, 4]);
            reply.extend(address.octets());
        }
        reply
    }
}
