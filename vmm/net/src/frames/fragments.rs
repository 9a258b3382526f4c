use super::packet::{IP_HEADER, Packet};

const MAX_PAYLOAD: usize = u16::MAX as usize - IP_HEADER;

/// Puts one datagram together at a time. A guest sends its fragments in order, on a link that
/// keeps the order; any other datagram is lost.
#[derive(Default)]
pub(super) struct Fragments {
    id: u16,
    payload: Vec<u8>,
}

impl Fragments {
    /// Returns the whole payload with its last fragment.
    pub fn add(&mut self, fragment: &Packet<'_>) -> Option<Vec<u8>> {
        if fragment.offset == 0 {
            *self = Self { id: fragment.id, payload: Vec::new() };
        }
        let is_next = (fragment.id, fragment.offset) == (self.id, self.payload.len());
        if !is_next || fragment.offset + fragment.payload.len() > MAX_PAYLOAD {
            return None;
        }
        self.payload.extend_from_slice(fragment.payload);
        (!fragment.has_more_fragments).then(|| std::mem::take(&mut self.payload))
    }
}
