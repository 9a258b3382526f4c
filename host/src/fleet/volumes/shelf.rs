//! Volumes' objects, through the tiers: memory, this worker's cache, the last owner's, the store.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use axum::http::Method;
use futures_util::{StreamExt, TryStreamExt, stream};
use warmfork_objects::blocks::{self, MAX_OBJECT_BYTES, Name, PAGE_BLOCKS};

use crate::fleet::{Scope, unavailable};
use crate::{Error, ErrorCode, blocking, lock};

pub(super) const FOLDER: &str = "blocks";
const RECENT: usize = 16;
const PUTS_AT_ONCE: usize = 32;

pub(super) type Bytes = Arc<Vec<u8>>;

pub(super) struct Shelf {
    pub scope: Scope,
    /// Forgotten once it has been slow to answer.
    peer: Mutex<Option<String>>,
    /// Unpacked, and the last that was used first.
    recent: Mutex<VecDeque<(Name, Bytes)>>,
}

impl Shelf {
    pub fn new(scope: Scope, peer: Option<String>) -> Self {
        Self { scope, peer: peer.into(), recent: Mutex::default() }
    }

    /// Empty if it is all zeros.
    pub async fn block(&self, root: Option<Name>, number: u32) -> Result<Bytes, Error> {
        let page = blocks::entry(&self.get(root).await?, number / PAGE_BLOCKS);
        self.get(blocks::entry(&self.get(page).await?, number % PAGE_BLOCKS)).await
    }

    /// Stores `changed` over `root`, and gives the new root.
    pub async fn store(
        &self,
        origin: (u64, u64),
        root: Option<Name>,
        changed: &BTreeMap<u32, Bytes>,
    ) -> Result<Option<Name>, Error> {
        let (mut index, mut pages) = (Vec::clone(&*self.get(root).await?), HashMap::new());
        for number in changed.keys().map(|number| number / PAGE_BLOCKS) {
            if let Entry::Vacant(page) = pages.entry(number) {
                page.insert(Vec::clone(&*self.get(blocks::entry(&index, number)).await?));
            }
        }
        let (changed, fleet) = (changed.clone(), self.scope.fleet.clone());
        let pack_all = move || {
            let (mut objects, mut replaced) = (HashMap::new(), Vec::from_iter(root));
            let mut add = |plain: &[u8]| {
                let packed = blocks::pack(origin, plain).map_err(unavailable)?;
                let name = packed.as_ref().map(|(name, _)| *name);
                objects.extend(packed);
                Ok::<_, Error>(name)
            };
            for (number, block) in changed {
                let page = pages.entry(number / PAGE_BLOCKS).or_default();
                replaced.extend(blocks::replace_entry(page, number % PAGE_BLOCKS, add(&block)?));
            }
            for (number, page) in pages {
                replaced.extend(blocks::replace_entry(&mut index, number, add(&page)?));
            }
            let root = add(&index)?;
            // The store still has them, should this commit fail.
            replaced
                .iter()
                .filter(|it| it.origin().0 == origin.0)
                .for_each(|it| fleet.0.blocks.remove(it));
            objects.iter().for_each(|(name, packed)| fleet.0.blocks.add(name, packed));
            Ok::<_, Error>((root, objects))
        };
        let (root, objects) = blocking(pack_all).await?;
        let put = async |(name, packed): (Name, Vec<u8>)| {
            let (fleet, length) = (&self.scope.fleet.0, packed.len() as u64);
            fleet.bucket.put(&self.path_of(&name), packed).await.map_err(unavailable)?;
            fleet.traffic.to_store.fetch_add(length, Relaxed);
            Ok::<_, Error>(())
        };
        let puts: Vec<_> = objects.into_iter().map(put).collect();
        stream::iter(puts).buffer_unordered(PUTS_AT_ONCE).try_collect::<()>().await.map(|()| root)
    }

    /// Empty for no name.
    pub async fn get(&self, name: Option<Name>) -> Result<Bytes, Error> {
        let Some(name) = name else { return Ok(Bytes::default()) };
        let known = {
            let recent = &mut lock(&self.recent);
            recent.iter().position(|it| it.0 == name).and_then(|at| recent.remove(at))
        };
        let bytes = match known {
            Some((_, bytes)) => bytes,
            None => self.fetch(name).await?.into(),
        };
        let recent = &mut lock(&self.recent);
        recent.truncate(RECENT);
        recent.push_front((name, bytes.clone()));
        Ok(bytes)
    }

    async fn fetch(&self, name: Name) -> Result<Vec<u8>, Error> {
        let (fleet, own) = (&self.scope.fleet, self.scope.fleet.clone());
        if let Some(plain) = blocking(move || name.unpack(&own.0.blocks.get(&name)?).ok()).await {
            return Ok(plain);
        }
        let keep = async |packed: Vec<u8>| {
            let fleet = fleet.clone();
            blocking(move || name.unpack(&packed).inspect(|_| fleet.0.blocks.add(&name, &packed)))
                .await
        };
        if let Some(packed) = self.ask_peer(&name).await
            && let Ok(plain) = keep(packed).await
        {
            return Ok(plain);
        }
        let path = self.path_of(&name);
        let damaged = |fault: String| {
            Error::new(ErrorCode::Internal, format!("{}/{path}: {fault}", fleet.0.bucket.url()))
        };
        let packed = fleet.0.bucket.get(&path, MAX_OBJECT_BYTES).await.map_err(unavailable)?;
        let packed = packed.ok_or_else(|| damaged("it is missing".into()))?;
        fleet.0.traffic.from_store.fetch_add(packed.len() as u64, Relaxed);
        keep(packed).await.map_err(|error| damaged(error.to_string()))
    }

    async fn ask_peer(&self, name: &Name) -> Option<Vec<u8>> {
        let fleet = &self.scope.fleet;
        let peer = fleet.known_worker(lock(&self.peer).as_ref()?)?;
        let (path, limits) =
            (format!("/peer/blocks/{name}"), (fleet.0.patience / 5, MAX_OBJECT_BYTES));
        let packed = self.scope.call(&peer, (Method::GET, &path), ().into(), limits).await;
        let packed = packed.inspect_err(|_| drop(lock(&self.peer).take())).ok()?;
        fleet.0.traffic.from_peers.fetch_add(packed.len() as u64, Relaxed);
        Some(packed.into())
    }

    fn path_of(&self, name: &Name) -> String {
        self.scope.key(FOLDER, &name.path())
    }
}
