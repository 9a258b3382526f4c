//! A blob on its way to a file, which outlasts a broken connection and a killed process.

use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::ops::ControlFlow;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use ureq::http::{Method, StatusCode};

use crate::descriptor::wrong_digest;
use crate::endpoint::{Call, Endpoint, header};
use crate::retry::Failure;
use crate::{Descriptor, Error};

const BUFFER_BYTES: usize = 256 << 10;

type Watch<'a> = &'a mut dyn FnMut(u64) -> ControlFlow<()>;

pub(crate) struct Partial<'a> {
    blob: &'a Descriptor,
    to: &'a Path,
    path: PathBuf,
    /// Locked for as long as it is open.
    file: File,
    hash: Sha256,
    length: u64,
    /// The greatest `length` so far. A server that ignores ranges must get past it to advance.
    furthest: u64,
}

impl<'a> Partial<'a> {
    /// Waits for other downloads to `to`. Returns nothing if `to` then holds the blob.
    pub fn claim(blob: &'a Descriptor, to: &'a Path) -> Result<Option<Self>, Error> {
        let path = to.with_added_extension("partial");
        let file = open_locked(&path).map_err(Error::io("create", &path))?;
        if let Ok((hash, length)) = File::open(to).and_then(|whole| hash_file(&whole))
            && (length, &digest(hash)) == (blob.size, &blob.digest)
        {
            return fs::remove_file(&path).map(|()| None).map_err(Error::io("remove", &path));
        }
        let (hash, length) = hash_file(&file).map_err(Error::io("read", &path))?;
        Ok(Some(Self { blob, to, path, file, hash, length, furthest: length }))
    }

    /// One try to get the rest.
    pub fn fetch(&mut self, endpoint: &Endpoint, watch: Watch) -> Result<(), Failure> {
        loop {
            let resumed = self.length > 0;
            if self.length < self.blob.size {
                self.receive(endpoint, watch)?;
            }
            let actual = digest(self.hash.clone());
            if (self.length, &actual) == (self.blob.size, &self.blob.digest) {
                return Ok(());
            }
            self.start_over()?;
            // What was there before may be the damaged part.
            if !resumed {
                return Err(wrong_digest(&endpoint.name, &self.blob.digest, &actual).into());
            }
        }
    }

    fn receive(&mut self, endpoint: &Endpoint, watch: Watch) -> Result<(), Failure> {
        let Descriptor { digest, size, .. } = self.blob;
        let (path, range) = (format!("blobs/{digest}"), format!("bytes={}-", self.length));
        let call = Call::new(Method::GET, &path);
        let call = if self.length > 0 { call.header("range", &range) } else { call };
        let response = endpoint.send(&call)?;
        let continues = header(&response, "content-range")
            .is_some_and(|range| range.starts_with(&format!("bytes {}-", self.length)));
        match response.status() {
            StatusCode::OK => self.start_over()?,
            StatusCode::PARTIAL_CONTENT if continues => {}
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE if self.length > 0 => {
                self.start_over()?;
                return self.receive(endpoint, watch);
            }
            _ => return Err(endpoint.failure(response, &format!("blob {digest}"))),
        }
        let wrong_size = || {
            endpoint.misbehaved(format!(
                "wrong size: the blob {digest} is not of the {size} bytes that its manifest \
                 states. Push the image again"
            ))
        };
        if !continues && response.body().content_length().is_some_and(|length| length != *size) {
            return Err(wrong_size().into());
        }

        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        let cause = loop {
            let count = match body.read(&mut buffer) {
                Ok(0) => break "the connection closed".into(),
                Ok(count) => count,
                Err(cause) => break cause.to_string(),
            };
            if self.length + count as u64 > *size {
                self.start_over()?;
                return Err(wrong_size().into());
            }
            self.file.write_all(&buffer[..count]).map_err(Error::io("write", &self.path))?;
            self.hash.update(&buffer[..count]);
            self.length += count as u64;
            if watch(self.length).is_break() {
                return Err(Error::io("finish", self.to)(io::ErrorKind::Interrupted.into()).into());
            }
        };
        if self.length == *size {
            return Ok(());
        }
        let error = endpoint.unreachable(format!(
            "the stream of {digest} was cut after {} of {size} bytes ({cause})",
            self.length
        ));
        if self.length <= self.furthest {
            return Err(Failure::Passing { error, wait: None });
        }
        self.furthest = self.length;
        Err(Failure::Advanced(error))
    }

    fn start_over(&mut self) -> Result<(), Error> {
        (self.hash, self.length) = (Sha256::new(), 0);
        self.file.set_len(0).map_err(Error::io("truncate", &self.path))
    }

    pub fn publish(self) -> Result<(), Error> {
        self.file.sync_data().map_err(Error::io("sync", &self.path))?;
        fs::rename(&self.path, self.to).map_err(Error::io("create", self.to))
    }

    /// Keeps the file only if a later download gains by it.
    pub fn abandon(self) {
        if self.length == 0 {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn open_locked(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    loop {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        file.lock()?;
        // Whoever held the lock may have renamed or removed the file.
        let inode = file.metadata()?.ino();
        if fs::metadata(path).is_ok_and(|named| named.ino() == inode) {
            return Ok(file);
        }
    }
}

fn hash_file(file: &File) -> io::Result<(Sha256, u64)> {
    let mut hash = Sha256::new();
    let length = io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, file), &mut hash)?;
    Ok((hash, length))
}

fn digest(hash: Sha256) -> String {
    format!("sha256:{}", hex::encode(hash.finalize()))
}
