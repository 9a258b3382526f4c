//! An OCI layout in a tar file.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Deserialize;
use serde_json::json;
use warmfork_registry::media_type::{OCI_INDEX, OCI_MANIFEST};
use warmfork_registry::{Descriptor, MAX_MANIFEST_BYTES, digest_of};

use crate::artifact::{self, ARTIFACT_TYPE};
use crate::error::{Error, failed_to};
use crate::import::Source;

const RECORD_BYTES: u64 = 512;
const LAYOUT: &[u8] = br#"{"imageLayoutVersion":"1.0.0"}"#;
/// Room for the index, whose length varies only with a tag's.
const INDEX_BYTES: usize = 1024;
const MAX_ENTRIES: usize = 4 * artifact::MAX_PARTS;

/// Writes blobs first, and then the metadata that names them into the room that was left ahead.
pub(crate) struct Writer<'a> {
    file: &'a File,
    head_bytes: u64,
    end: u64,
}

/// The OCI manifest, the config and the snapshot's manifest.
pub(crate) type Metadata<'a> = [&'a [u8]; 3];

impl<'a> Writer<'a> {
    /// The real metadata may be no longer than `longest`.
    pub fn new(file: &'a File, longest: Metadata) -> Self {
        let lengths = [LAYOUT.len(), INDEX_BYTES].into_iter().chain(longest.map(<[u8]>::len));
        let head_bytes = lengths.map(entry_bytes).sum();
        Self { file, head_bytes, end: head_bytes }
    }

    pub fn add_blob(&mut self, blob: &Descriptor, bytes: &[u8]) -> io::Result<()> {
        self.add(&path_of(blob), bytes)
    }

    pub fn finish(mut self, tag: &str, metadata: Metadata) -> io::Result<()> {
        self.file.set_len(self.end + 2 * RECORD_BYTES)?;
        let mut entry = json!(Descriptor::of(OCI_MANIFEST, metadata[0]));
        entry["artifactType"] = ARTIFACT_TYPE.into();
        entry["annotations"] = json!({ "org.opencontainers.image.ref.name": tag });
        let mut index = artifact::to_json(
            &json!({ "schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": [entry] }),
        );
        // No digest covers the index, so spaces after it take up whatever room is left over.
        let others = metadata.iter().chain([&LAYOUT]).map(|bytes| entry_bytes(bytes.len()));
        index.resize((self.head_bytes - others.sum::<u64>() - RECORD_BYTES) as usize, b' ');
        self.end = 0;
        self.add("oci-layout", LAYOUT)?;
        self.add("index.json", &index)?;
        metadata.iter().try_for_each(|bytes| self.add_blob(&Descriptor::of("", bytes), bytes))
    }

    fn add(&mut self, path: &str, bytes: &[u8]) -> io::Result<()> {
        let mut header = tar::Header::new_ustar();
        header.set_path(path)?;
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(bytes.len() as u64);
        header.set_mode(0o600);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        self.file.write_all_at(header.as_bytes(), self.end)?;
        self.file.write_all_at(bytes, self.end + RECORD_BYTES)?;
        self.end += entry_bytes(bytes.len());
        Ok(())
    }
}

/// Takes entries in any order, as other tools write them. Nothing is extracted.
pub(crate) struct Reader<'a> {
    file: File,
    path: &'a Path,
    entries: HashMap<String, Range<u64>>,
}

#[derive(Deserialize)]
struct Index {
    manifests: Vec<Descriptor>,
}

impl<'a> Reader<'a> {
    pub fn open(path: &'a Path) -> Result<Self, Error> {
        // Opening a pipe would wait for its writer.
        let metadata = path.metadata().map_err(failed_to("open", path))?;
        if !metadata.is_file() {
            return Err(Error::NotAPack(format!("{} is not a regular file", path.display())));
        }
        let file = File::open(path).map_err(failed_to("open", path))?;
        let (mut entries, mut archive) = (HashMap::new(), tar::Archive::new(&file));
        // Raw, because a long name would be read whole, whatever its length.
        let all = archive.entries_with_seek().map_err(failed_to("read", path))?.raw(true);
        for (count, entry) in all.take(MAX_ENTRIES).enumerate() {
            let entry = entry.map_err(|error| match error.raw_os_error() {
                Some(_) => failed_to("read", path)(error),
                None if count == 0 => Error::NotAPack("it is not a tar file".into()),
                None => Error::Cut("a tar header is broken".into()),
            })?;
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let start = entry.raw_file_position();
            let end = start.saturating_add(entry.size());
            if end > metadata.len() {
                return Err(Error::Cut(format!("it ends inside {name:?}")));
            }
            if entry.header().entry_type().is_file() {
                entries.insert(name.trim_start_matches("./").into(), start..end);
            }
        }
        Ok(Self { file, path, entries })
    }

    /// The one manifest that the index names.
    pub fn manifest(&self) -> Result<Vec<u8>, Error> {
        let has = |name: &str| self.entries.contains_key(name);
        let index = match self.entries.get("index.json") {
            Some(range) if range.end - range.start <= MAX_MANIFEST_BYTES => self.bytes(range)?,
            Some(_) => return Err(Error::Damaged("its index is over the size limit".into())),
            // As `docker save` wrote them before it wrote layouts.
            None if has("manifest.json") && has("repositories") => {
                return Err(Error::ContainerImage);
            }
            None if has("oci-layout") => return Err(Error::Cut("it has no index.json".into())),
            None => return Err(Error::NotAPack("it holds no OCI layout".into())),
        };
        match &artifact::from_json::<Index>("index", &index)?.manifests[..] {
            [one] if one.media_type == OCI_MANIFEST => {
                artifact::check(one, OCI_MANIFEST, MAX_MANIFEST_BYTES).and_then(|()| self.read(one))
            }
            [] => Err(Error::NotAPack("its OCI layout is empty".into())),
            [_] => Err(Error::ContainerImage),
            _ => Err(Error::NotAPack("its OCI layout holds several manifests".into())),
        }
    }

    pub fn find(&self, blob: &Descriptor) -> Result<&Range<u64>, Error> {
        let Descriptor { digest, size, .. } = blob;
        match self.entries.get(&path_of(blob)) {
            Some(range) if range.end - range.start == *size => Ok(range),
            Some(_) => Err(Error::Damaged(format!("{digest} does not have {size} bytes"))),
            None => Err(Error::Cut(format!("it lacks {digest}"))),
        }
    }

    fn bytes(&self, range: &Range<u64>) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.read_exact_at(&mut bytes, range.start).map_err(failed_to("read", self.path))?;
        Ok(bytes)
    }
}

impl Source for Reader<'_> {
    const VERB: &'static str = "unpacked";

    fn read(&self, blob: &Descriptor) -> Result<Vec<u8>, Error> {
        let bytes = self.bytes(self.find(blob)?)?;
        match digest_of(&bytes) == blob.digest {
            true => Ok(bytes),
            false => Err(Error::Damaged(format!("{} does not match its digest", blob.digest))),
        }
    }

    fn has_kept(&self, _: &Descriptor) -> bool {
        false
    }
}

fn path_of(blob: &Descriptor) -> String {
    format!("blobs/sha256/{}", artifact::hex_of(blob))
}

fn entry_bytes(length: usize) -> u64 {
    RECORD_BYTES + (length as u64).next_multiple_of(RECORD_BYTES)
}
