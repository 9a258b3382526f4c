//! A volume as its owner's worker has it: the last commit, under the blocks that have changed since.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use warmfork_layers::sparse;
use warmfork_objects::blocks::{BLOCK_BYTES, Name};
use warmfork_protocol::Tally;

use super::commits::Known;
use super::owners::Owner;
use super::shelf::{Bytes, Shelf};
use super::{Record, Writer};
use crate::fleet::{Scope, unavailable};
use crate::guest::random_bytes;
use crate::{Error, ErrorCode, blocking, lock};

/// Beyond this, a write waits for a commit.
const MAX_DIRTY_BYTES: usize = 16 << 20;
/// What a trimmed block counts as.
const TRIMMED_BYTES: usize = 1 << 10;

pub(crate) struct Attachment {
    pub name: String,
    pub bytes: u64,
    pub(super) max_loss: Option<Duration>,
    pub(super) owner: Owner,
    pub(super) shelf: Shelf,
    pub(super) state: Mutex<State>,
    /// Held for a commit.
    pub(super) known: tokio::sync::Mutex<Option<Known>>,
}

#[derive(Clone, Default)]
pub(super) struct State {
    pub root: Option<Name>,
    /// By number. An empty one is all zeros.
    pub dirty: BTreeMap<u32, Bytes>,
    pub writer: Writer,
    /// Counts every change.
    pub version: u64,
    pub committed_version: u64,
    /// No change that is not committed is older.
    pub dirty_since: Option<Instant>,
    pub is_fenced: bool,
}

impl Attachment {
    pub(super) async fn open(
        scope: Scope,
        (name, record): (&str, &Record),
        owner: Owner,
        peer: Option<String>,
    ) -> Result<Arc<Self>, Error> {
        let (root, bytes) = (record.head.root()?, record.size_mib << 20);
        let mut state = State { root, writer: record.head.writer, ..State::default() };
        if root.is_none() {
            (state.dirty, state.version) = (blocking(move || new_filesystem(bytes)).await?, 1);
        }
        let attachment = Arc::new(Self {
            name: name.into(),
            bytes,
            max_loss: record.max_loss,
            owner,
            shelf: Shelf::new(scope, peer),
            state: state.into(),
            known: Default::default(),
        });
        tokio::spawn(Self::commit_often(Arc::downgrade(&attachment)));
        Ok(attachment)
    }

    pub fn is_fenced(&self) -> bool {
        lock(&self.state).is_fenced
    }

    /// Whether that device has seen every change, and has made none that the volume lacks.
    pub fn is_known_to(&self, Tally { token, answered, sent }: Tally) -> bool {
        let writer = lock(&self.state).writer;
        writer.token == token && (answered..=sent).contains(&writer.changes)
    }

    /// The token of a new device. All earlier ones are refused from now on.
    pub fn change_writer(&self) -> u64 {
        let token = u64::from_le_bytes(random_bytes());
        lock(&self.state).writer = Writer { token, changes: 0 };
        token
    }

    pub async fn read(&self, token: u64, range: Range<u64>) -> Result<Vec<u8>, Error> {
        self.check(&lock(&self.state), token)?;
        let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
        for (number, part) in pieces(range) {
            match self.block(number).await?.get(part.clone()) {
                Some(held) => bytes.extend_from_slice(held),
                None => bytes.resize(bytes.len() + part.len(), 0),
            }
        }
        Ok(bytes)
    }

    /// All of it is made, or none. `writer` is the device's token, and its count with this change.
    pub async fn write(
        self: &Arc<Self>,
        writer: (u64, u64),
        offset: u64,
        mut bytes: &[u8],
    ) -> Result<(), Error> {
        self.make_room().await?;
        let mut blocks = Vec::new();
        for (number, part) in pieces(offset..offset + bytes.len() as u64) {
            let old =
                if part.len() < BLOCK_BYTES { self.block(number).await? } else { Bytes::default() };
            let mut block = Vec::clone(&old);
            block.resize(BLOCK_BYTES, 0);
            block[part.clone()].copy_from_slice(bytes.split_off(..part.len()).unwrap_or_default());
            blocks.push((number, block.into()));
        }
        self.change(writer, blocks)
    }

    /// Only whole blocks are given up.
    pub async fn trim(
        self: &Arc<Self>,
        writer: (u64, u64),
        range: Range<u64>,
    ) -> Result<(), Error> {
        self.make_room().await?;
        let whole = pieces(range).filter(|(_, part)| part.len() == BLOCK_BYTES);
        self.change(writer, whole.map(|(number, _)| (number, Bytes::default())).collect())
    }

    /// What a guest's fsync waits for.
    pub async fn barrier(self: &Arc<Self>, token: u64) -> Result<(), Error> {
        if self.max_loss.is_none() || self.is_overdue() {
            self.flush().await?;
        }
        self.check(&lock(&self.state), token)
    }

    async fn make_room(self: &Arc<Self>) -> Result<(), Error> {
        let size = |block: &Bytes| block.len().max(TRIMMED_BYTES);
        let is_full = lock(&self.state).dirty.values().map(size).sum::<usize>() >= MAX_DIRTY_BYTES;
        if is_full || self.is_overdue() { self.flush().await } else { Ok(()) }
    }

    fn is_overdue(&self) -> bool {
        let since = lock(&self.state).dirty_since;
        since.zip(self.max_loss).is_some_and(|(since, most)| since.elapsed() >= most)
    }

    fn change(&self, (token, changes): (u64, u64), blocks: Vec<(u32, Bytes)>) -> Result<(), Error> {
        let state = &mut *lock(&self.state);
        self.check(state, token)?;
        state.dirty.extend(blocks);
        (state.writer.changes, state.version) = (changes, state.version + 1);
        state.dirty_since.get_or_insert_with(Instant::now);
        Ok(())
    }

    fn check(&self, state: &State, token: u64) -> Result<(), Error> {
        if state.is_fenced || state.writer.token != token { Err(self.fenced_out()) } else { Ok(()) }
    }

    pub(super) fn fenced_out(&self) -> Error {
        let message = format!("volume {} is no longer sandbox {}'s", self.name, self.owner.sandbox);
        Error::new(ErrorCode::VolumeInUse, message)
    }

    /// It waits for a store that is away.
    async fn block(&self, number: u32) -> Result<Bytes, Error> {
        loop {
            let root = match &*lock(&self.state) {
                State { is_fenced: true, .. } => return Err(self.fenced_out()),
                State { dirty, root, .. } => match dirty.get(&number) {
                    Some(block) => return Ok(block.clone()),
                    None => *root,
                },
            };
            match self.shelf.block(root, number).await {
                Err(error) if error.code() == ErrorCode::Unavailable => self.rest().await,
                // What a commit has replaced may have been collected.
                Err(_) if lock(&self.state).root != root => {}
                found => return found,
            }
        }
    }
}

/// Each block that `range` touches, and which of its bytes.
fn pieces(range: Range<u64>) -> impl Iterator<Item = (u32, Range<usize>)> {
    let size = BLOCK_BYTES as u64;
    (range.start / size..range.end.div_ceil(size)).map(move |number| {
        let edge = |at: u64| at.saturating_sub(number * size).min(size) as usize;
        (number as u32, edge(range.start)..edge(range.end))
    })
}

fn new_filesystem(bytes: u64) -> Result<BTreeMap<u32, Bytes>, Error> {
    let file = tempfile::NamedTempFile::new().map_err(unavailable)?;
    warmfork_rootfs::make_journalled_ext4(file.path(), bytes).map_err(Error::of_rootfs)?;
    let mut blocks = BTreeMap::<u32, Bytes>::new();
    let copy = sparse::for_each_run(file.as_file(), |offset, mut run| {
        for (number, part) in pieces(offset..offset + run.len() as u64) {
            let block = blocks.entry(number).or_insert_with(|| vec![0; BLOCK_BYTES].into());
            Arc::make_mut(block)[part.clone()]
                .copy_from_slice(run.split_off(..part.len()).unwrap_or_default());
        }
        Ok(())
    });
    copy.map(|_| blocks).map_err(unavailable)
}
