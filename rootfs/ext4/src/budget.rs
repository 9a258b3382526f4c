//! Counts what the input expands to, before it takes disk or memory.

use crate::{Options, Refusal};

/// Without this, a few megabytes of compressed headers could fill the host's memory.
const MAX_METADATA_BYTES: u64 = 512 << 20;

pub(crate) struct Budget {
    pub bytes: Allowance,
    pub entries: Allowance,
    pub metadata: Allowance,
}

impl Budget {
    pub fn new(options: &Options) -> Self {
        let allow = |limit, refusal| Allowance { limit, spent: 0, refusal };
        Self {
            bytes: allow(options.max_unpacked_bytes, Refusal::TooManyBytes),
            entries: allow(options.max_entries, Refusal::TooManyEntries),
            metadata: allow(MAX_METADATA_BYTES, Refusal::TooMuchMetadata),
        }
    }
}

pub(crate) struct Allowance {
    pub limit: u64,
    spent: u64,
    refusal: fn(u64) -> Refusal,
}

impl Allowance {
    pub fn spend(&mut self, amount: u64) -> Result<(), Refusal> {
        self.spent = self.spent.saturating_add(amount);
        if self.spent > self.limit { Err((self.refusal)(self.limit)) } else { Ok(()) }
    }
}
