//! An object store, with a folder for each file.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::sync::OnceCell;

use crate::table::PART_CHUNKS;
use crate::{Error, MAX_PART_BYTES, Object, Table, part};

const PARTS_AT_ONCE: usize = 4;
const OWNER: &str = "fleet";

pub struct Bucket {
    store: Box<dyn ObjectStore>,
    url: String,
}

/// Those of one file's parts that have been read, by part.
#[derive(Default)]
pub struct Headers(tokio::sync::Mutex<HashMap<usize, Arc<OnceCell<Vec<u8>>>>>);

impl Bucket {
    /// Takes its credentials from the usual variables, and makes no call yet.
    pub fn open(url: &str) -> Result<Self, Error> {
        // What stands before an `@` would be a secret key.
        let malformed = || Error::Url(url.rsplit('@').next().unwrap_or(url).into());
        let (scheme, rest) = url.trim().split_once("://").ok_or_else(malformed)?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        // Callers try again, or try a peer, so a store that is away is reported soon.
        let retry = RetryConfig {
            max_retries: 3,
            retry_timeout: Duration::from_secs(10),
            ..Default::default()
        };
        let under = |store: Box<dyn ObjectStore>| -> object_store::Result<Box<dyn ObjectStore>> {
            Ok(Box::new(PrefixStore::new(store, Path::parse(prefix)?)))
        };
        let store = match scheme {
            "file" if name.is_empty() && !prefix.is_empty() => {
                LocalFileSystem::new_with_prefix(rest)
                    .map(|it| Box::new(it.with_automatic_cleanup(true).with_fsync(true)) as _)
            }
            _ if name.is_empty() || name.contains('@') => return Err(malformed()),
            "s3" => s3()
                .with_bucket_name(name)
                .with_retry(retry)
                .build()
                .and_then(|it| under(Box::new(it))),
            "gs" => {
                let gcs = GoogleCloudStorageBuilder::from_env().with_bucket_name(name);
                gcs.with_retry(retry).build().and_then(|it| under(Box::new(it)))
            }
            _ => return Err(malformed()),
        };
        let url = url.trim().to_owned();
        match store {
            Ok(store) => Ok(Self { store, url }),
            Err(error) => Err(failure(&url, &error)),
        }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// The id of the fleet whose objects it holds.
    pub async fn owner(&self) -> Result<Option<String>, Error> {
        Ok(self.get(OWNER, 1024).await?.map(|id| String::from_utf8_lossy(&id).trim().into()))
    }

    pub async fn set_owner(&self, id: &str) -> Result<(), Error> {
        self.put(OWNER, format!("{id}\n").into()).await
    }

    /// Sends the objects that `folder` lacks, so a second try goes on from the first. Calls `sent`
    /// with the size of each.
    pub async fn upload(
        &self,
        folder: &str,
        (file, table): (&Arc<File>, &Arc<Table>),
        sent: &(dyn Fn(u64) + Sync),
    ) -> Result<(), Error> {
        let there: HashSet<_> = self.objects_in(folder).await?.into_iter().collect();
        let all = (0..table.parts()).map(Object::Part).chain([Object::Table]);
        let missing = all.filter(|object| !there.contains(&path_of(folder, *object)));
        let send = async |object| {
            let (file, table) = (file.clone(), table.clone());
            let packing = tokio::task::spawn_blocking(move || match object {
                Object::Table => Ok(table.encode()),
                part => table.pack(&file, part),
            });
            let bytes = packing.await.map_err(std::io::Error::other)??;
            let length = bytes.len() as u64;
            self.put(&path_of(folder, object), bytes).await.map(|()| sent(length))
        };
        let sending: Vec<_> = missing.map(send).collect();
        stream::iter(sending).buffer_unordered(PARTS_AT_ONCE).try_collect().await
    }

    /// Its bytes are not checked yet.
    pub async fn read(&self, folder: &str, object: Object) -> Result<Vec<u8>, Error> {
        let read = self.read_at(&path_of(folder, object).into(), object.max_bytes()).await;
        read.map_err(|error| self.failed(error))
    }

    /// Reads a span out of its part, unchecked too.
    pub async fn read_span(
        &self,
        folder: &str,
        (table, headers): (&Table, &Headers),
        span: Object,
    ) -> Result<Vec<u8>, Error> {
        let (rows, damaged) = (table.rows_of(span), || Error::Damaged("has no such chunks"));
        let rows = rows.ok_or_else(damaged)?;
        let (number, first) = (rows.start / PART_CHUNKS, rows.start % PART_CHUNKS);
        let path = Path::from(path_of(folder, Object::Part(number)));
        let read = async |range: Range<usize>| {
            let read = self.store.get_range(&path, range.start as u64..range.end as u64).await;
            read.map(Vec::from).map_err(|error| self.failed(error))
        };
        let frames_start = part::MAGIC.len() + 4 * table.chunks_of(Object::Part(number))?.len();
        let header = headers.0.lock().await.entry(number).or_default().clone();
        let header = header.get_or_try_init(|| read(part::MAGIC.len()..frames_start)).await?;
        let (before, rest) = header.split_at_checked(4 * first).ok_or_else(damaged)?;
        let lengths = rest.get(..4 * rows.len()).ok_or_else(damaged)?;
        let [skipped, length] = [before, lengths].map(|lengths| {
            lengths.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it) as usize).sum::<usize>()
        });
        if length == 0 || skipped + length > MAX_PART_BYTES {
            return Err(damaged());
        }
        let frames = read(frames_start + skipped..frames_start + skipped + length).await?;
        Ok([part::MAGIC, lengths, &frames].concat())
    }

    /// The names of the folders in `parent`.
    pub async fn folders(&self, parent: &str) -> Result<Vec<String>, Error> {
        let listed = self.store.list_with_delimiter(Some(&parent.into())).await;
        let folders = listed.map_err(|error| self.failed(error))?.common_prefixes;
        Ok(folders.iter().map(ToString::to_string).collect())
    }

    pub async fn remove(&self, folder: &str) -> Result<(), Error> {
        self.delete_all(self.objects_in(folder).await?).await
    }

    pub async fn delete_all(&self, paths: Vec<String>) -> Result<(), Error> {
        let paths = stream::iter(paths).map(|path| Ok(Path::from(path)));
        let mut deleted = self.store.delete_stream(paths.boxed());
        while let Some(outcome) = deleted.next().await {
            match outcome {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(self.failed(error)),
            }
        }
        Ok(())
    }

    /// Their paths, at any depth.
    pub async fn objects_in(&self, folder: &str) -> Result<Vec<String>, Error> {
        let listed = self.store.list(Some(&folder.into())).map_ok(|it| it.location.to_string());
        listed.try_collect().await.map_err(|error| self.failed(error))
    }

    /// `None` if it is missing.
    pub async fn get(&self, path: &str, max_bytes: usize) -> Result<Option<Vec<u8>>, Error> {
        match self.read_at(&path.into(), max_bytes).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            read => read.map(Some).map_err(|error| self.failed(error)),
        }
    }

    /// One that is too long is cut, and then fails its check.
    async fn read_at(&self, path: &Path, max_bytes: usize) -> object_store::Result<Vec<u8>> {
        let (mut pieces, mut bytes) = (self.store.get(path).await?.into_stream(), Vec::new());
        while let Some(piece) = pieces.try_next().await?.filter(|_| bytes.len() <= max_bytes) {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }

    pub async fn put(&self, path: &str, bytes: Vec<u8>) -> Result<(), Error> {
        self.store
            .put(&path.into(), bytes.into())
            .await
            .map(drop)
            .map_err(|error| self.failed(error))
    }

    fn failed(&self, error: object_store::Error) -> Error {
        failure(&self.url, &error)
    }
}

/// An endpoint that is written with `http://` is meant so, as the AWS tools take it.
fn s3() -> AmazonS3Builder {
    let mut endpoints = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"].into_iter();
    match endpoints.any(|name| std::env::var(name).is_ok_and(|url| url.starts_with("http://"))) {
        true => AmazonS3Builder::from_env().with_allow_http(true),
        false => AmazonS3Builder::from_env(),
    }
}

fn path_of(folder: &str, object: Object) -> String {
    format!("{folder}/{object}")
}

/// The crate's message leaves out the deepest cause, and quotes a server's whole XML.
fn failure(url: &str, error: &object_store::Error) -> Error {
    let text = error.to_string();
    let element = |name: &str| Some(text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let deepest =
        std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source()).last();
    let cause = match (element("Code").zip(element("Message")), deepest.map(ToString::to_string)) {
        (Some((code, message)), _) => format!("{code}: {message}"),
        (None, Some(deepest)) if !text.contains(&deepest) => format!("{text}: {deepest}"),
        (None, _) => text.clone(),
    };
    Error::Store { url: url.into(), cause }
}
