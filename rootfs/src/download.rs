//! Fetches one file whose digest is known.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};

use crate::Progress;
use crate::error::{During, Error};

const MIB: u64 = 1 << 20;
/// The digest is known only at the end, and until then a server must not fill the disk.
const MAX_BYTES: u64 = 4096 * MIB;
const REPORT_EVERY: u64 = 16 * MIB;

/// Downloads `url` to `to`, which appears only if the content has the given SHA-256. Honours the
/// proxy variables and the system's certificate authorities.
pub fn download(url: &str, sha256_hex: &str, to: &Path, progress: Progress) -> Result<(), Error> {
    let mut expected = [0; 32];
    hex::decode_to_slice(sha256_hex, &mut expected).map_err(|_| {
        Error::BadSetting(format!("{sha256_hex:?} is not a SHA-256: give 64 hexadecimal digits"))
    })?;
    let dir = to.parent().filter(|dir| *dir != Path::new("")).unwrap_or(Path::new("."));
    fs::create_dir_all(dir).during("create", dir)?;
    let mut partial = tempfile::Builder::new()
        .permissions(Permissions::from_mode(0o644))
        .tempfile_in(dir)
        .during("write in", dir)?;

    progress(&format!("Downloading {url}"));
    let failed = |why: String| Error::Download { url: url.to_owned(), why };
    let response = agent().get(url).call().map_err(|cause| failed(cause.to_string()))?;
    let mut body = response.into_body().into_with_config().limit(MAX_BYTES).reader();
    let mut digest = Sha256::new();
    let mut buffer = vec![0; 1 << 16];
    let mut received = 0;
    loop {
        let count = body.read(&mut buffer).map_err(|cause| failed(cause.to_string()))?;
        if count == 0 {
            break;
        }
        digest.update(&buffer[..count]);
        partial.write_all(&buffer[..count]).during("write", to)?;
        received += count as u64;
        if received % REPORT_EVERY < count as u64 {
            progress(&format!("Downloaded {} MiB", received / MIB));
        }
    }

    let (expected, actual) = (hex::encode(expected), hex::encode(digest.finalize()));
    if actual != expected {
        return Err(Error::Checksum { url: url.to_owned(), expected, actual });
    }
    partial.as_file().sync_all().during("sync", to)?;
    partial.persist(to).during("create", to)?;
    File::open(dir).and_then(|dir| dir.sync_all()).during("sync", dir)
}

#[expect(deprecated, reason = "the other provider is a C build of several minutes")]
fn agent() -> ureq::Agent {
    ureq::Agent::config_builder()
        .tls_config(
            TlsConfig::builder()
                .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
                .root_certs(RootCerts::PlatformVerifier)
                .build(),
        )
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_recv_response(Some(Duration::from_secs(600)))
        .timeout_recv_body(Some(Duration::from_secs(1800)))
        .build()
        .into()
}
