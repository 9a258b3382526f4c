//! Pulls from and pushes to one repository.

use std::ops::ControlFlow;
use std::path::Path;

use ureq::http::{Method, StatusCode};

use crate::auth::with_query;
use crate::descriptor::wrong_digest;
use crate::download::Partial;
use crate::endpoint::{Call, Endpoint, header};
use crate::media_type::{DOCKER_INDEX, DOCKER_MANIFEST, OCI_INDEX, OCI_MANIFEST};
use crate::retry::{Failure, retry};
use crate::{Client, Descriptor, Error, MAX_MANIFEST_BYTES, Reference, digest_hex, digest_of};

/// For a question that has another way to an answer.
const IMPATIENT_ATTEMPTS: u32 = 2;

/// Threads may share one, and then share its login.
pub struct Repository {
    reference: Reference,
    mirrors: Vec<Endpoint>,
    origin: Endpoint,
}

impl Repository {
    pub(crate) fn new(client: &Client, reference: &Reference) -> Self {
        let mirrors = client.settings.mirrors.iter();
        Self {
            reference: reference.clone(),
            mirrors: mirrors
                .filter(|mirror| mirror.registry == reference.registry())
                .map(|mirror| Endpoint::mirror(client, mirror, reference.repository()))
                .collect(),
            origin: Endpoint::registry(client, reference.registry(), reference.repository()),
        }
    }

    pub fn reference(&self) -> &Reference {
        &self.reference
    }

    /// The manifest or index that the reference names. Its digest wins over its tag.
    pub fn manifest(&self) -> Result<(Descriptor, Vec<u8>), Error> {
        self.fetch_manifest(self.version(), self.reference.digest())
    }

    pub fn manifest_by_digest(&self, digest: &str) -> Result<(Descriptor, Vec<u8>), Error> {
        digest_hex(digest)?;
        self.fetch_manifest(digest, Some(digest))
    }

    /// The digest that the reference names now, if the registry tells. It costs a `HEAD`, which
    /// Docker Hub does not count as a pull. It gives up early, for a caller that has a copy.
    pub fn current_digest(&self) -> Result<Option<String>, Error> {
        let (path, accepted) = (format!("manifests/{}", self.version()), accepted_manifests());
        self.pull(IMPATIENT_ATTEMPTS, |endpoint| {
            let call = Call::new(Method::HEAD, &path).header("accept", &accepted);
            let response = endpoint.expect(&call, &self.describe(self.version()))?;
            let digest = header(&response, "docker-content-digest");
            Ok(digest.filter(|digest| digest_hex(digest).is_ok()).map(Into::into))
        })
    }

    /// Makes `to` hold the blob, whole or not at all. What has arrived is kept in `to.partial`,
    /// where a later call goes on. Calls for the same `to` take turns. A file that is at `to`
    /// already is read, and kept if it is right.
    pub fn download(&self, blob: &Descriptor, to: &Path) -> Result<(), Error> {
        self.download_watched(blob, to, |_| ControlFlow::Continue(()))
    }

    /// Like [`Self::download`]. `watch` is told how many bytes are there, and can break it off.
    pub fn download_watched(
        &self,
        blob: &Descriptor,
        to: &Path,
        mut watch: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        digest_hex(&blob.digest)?;
        let Some(mut partial) = Partial::claim(blob, to)? else { return Ok(()) };
        match self.pull(self.attempts(), |endpoint| partial.fetch(endpoint, &mut watch)) {
            Ok(()) => partial.publish(),
            Err(error) => {
                partial.abandon();
                Err(error)
            }
        }
    }

    /// Asks the registry itself, never a mirror, as this is for a push.
    pub fn has_blob(&self, digest: &str) -> Result<bool, Error> {
        digest_hex(digest)?;
        let path = format!("blobs/{digest}");
        self.retry(self.attempts(), || {
            match self.origin.send(&Call::new(Method::HEAD, &path).ahead_of_push())? {
                response if response.status().is_success() => Ok(true),
                response if response.status() == StatusCode::NOT_FOUND => Ok(false),
                response => Err(self.origin.failure(response, &format!("blob {digest}"))),
            }
        })
    }

    pub fn put_blob(&self, digest: &str, content: &[u8]) -> Result<(), Error> {
        digest_hex(digest)?;
        let repository = format!("repository {}", self.reference.repository());
        self.retry(self.attempts(), || {
            let opened =
                self.origin.expect(&Call::new(Method::POST, "blobs/uploads/"), &repository)?;
            let location = header(&opened, "location")
                .ok_or_else(|| self.origin.misbehaved("it gave no address to upload to"))?;
            let url = with_query(location, &[("digest", digest)]);
            let call = Call::new(Method::PUT, &url).body("application/octet-stream", content);
            self.origin.expect(&call, &format!("upload of {digest}")).map(drop)
        })
    }

    /// Stores a manifest under the reference's tag, or else its digest, and returns its digest.
    pub fn put_manifest(&self, media_type: &str, content: &[u8]) -> Result<String, Error> {
        let digest = digest_of(content);
        if let Some(named) = self.reference.digest().filter(|named| *named != digest) {
            return Err(Error::BadContent(format!(
                "cannot push a manifest of digest {digest} as {named}: name a tag instead"
            )));
        }
        let version = self.reference.tag().unwrap_or(&digest);
        let path = format!("manifests/{version}");
        let call = Call::new(Method::PUT, &path).body(media_type, content);
        self.retry(self.attempts(), || self.origin.expect(&call, &self.describe(version)))?;
        Ok(digest)
    }

    fn fetch_manifest(
        &self,
        version: &str,
        expected: Option<&str>,
    ) -> Result<(Descriptor, Vec<u8>), Error> {
        let (path, accepted) = (format!("manifests/{version}"), accepted_manifests());
        self.pull(self.attempts(), |endpoint| {
            let call = Call::new(Method::GET, &path).header("accept", &accepted);
            let mut response = endpoint.expect(&call, &self.describe(version))?;
            let content = endpoint.read(&mut response, MAX_MANIFEST_BYTES, "manifest")?;
            let media_type = header(&response, "content-type").and_then(|it| it.split(';').next());
            let descriptor = Descriptor::of(media_type.unwrap_or_default().trim(), &content);
            // The digest of a signed schema 1 manifest leaves out its signature.
            let claimed = header(&response, "docker-content-digest")
                .filter(|it| digest_hex(it).is_ok() && !descriptor.media_type.ends_with("jws"));
            match expected.or(claimed).filter(|expected| *expected != descriptor.digest) {
                Some(expected) => {
                    Err(wrong_digest(&endpoint.name, expected, &descriptor.digest).into())
                }
                None => Ok((descriptor, content)),
            }
        })
    }

    /// Asks each mirror, then the registry, whose word is the last.
    fn pull<T>(
        &self,
        attempts: u32,
        mut attempt: impl FnMut(&Endpoint) -> Result<T, Failure>,
    ) -> Result<T, Error> {
        let mut from_mirrors = String::new();
        for mirror in &self.mirrors {
            match self.retry(attempts.min(IMPATIENT_ATTEMPTS), || attempt(mirror)) {
                Ok(value) => return Ok(value),
                Err(local @ Error::Io { .. }) => return Err(local),
                Err(Error::Unreachable { registry, why }) => {
                    from_mirrors += &format!("; nor its mirror {registry}: {why}");
                }
                Err(error) => from_mirrors += &format!("; a mirror failed too ({error})"),
            }
        }
        self.retry(attempts, || attempt(&self.origin)).map_err(|error| match error {
            Error::Unreachable { why, .. } => self.origin.unreachable(why + &from_mirrors),
            other => other,
        })
    }

    fn retry<T>(
        &self,
        attempts: u32,
        attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T, Error> {
        retry(attempts.min(self.attempts()), self.origin.client.settings.first_backoff, attempt)
    }

    fn attempts(&self) -> u32 {
        self.origin.client.settings.attempts
    }

    fn version(&self) -> &str {
        self.reference.digest().or(self.reference.tag()).unwrap_or("latest")
    }

    fn describe(&self, version: &str) -> String {
        let joint = if version.contains(':') { '@' } else { ':' };
        format!("manifest {}{joint}{version}", self.reference.repository())
    }
}

fn accepted_manifests() -> String {
    [OCI_INDEX, OCI_MANIFEST, DOCKER_INDEX, DOCKER_MANIFEST].join(", ")
}
