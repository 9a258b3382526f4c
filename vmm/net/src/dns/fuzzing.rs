//! What must hold of any DNS message from a guest. No resolver is asked.

use std::net::Ipv4Addr;

use super::message::{Code, MAX_ADDRESSES, Query};

const HEADER: usize = 12;
const ANSWER: usize = 16;

/// Whether it is a query. Panics if its name is misread, or its reply is malformed.
pub fn check_query(message: &[u8]) -> bool {
    let Some(query) = Query::parse(message) else { return false };
    if let Some(name) = &query.name {
        let label = |label: &str| [&[label.len() as u8], label.as_bytes()].concat();
        let encoded: Vec<u8> = name.as_str().split('.').flat_map(label).chain([0]).collect();
        assert!(message[HEADER..][..encoded.len()].eq_ignore_ascii_case(&encoded), "{name}");
    }
    let reply = query.reply(Code::NoError, &[Ipv4Addr::BROADCAST; MAX_ADDRESSES]);
    assert!(reply.len() <= 512, "a reply of {} bytes would be truncated", reply.len());
    let question = &reply[HEADER..reply.len() - MAX_ADDRESSES * ANSWER];
    assert!(reply[..2] == message[..2] && message[HEADER..].starts_with(question));
    assert!(Query::parse(&reply).is_none(), "a reply would be answered");
    true
}
