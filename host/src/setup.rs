//! Installing Firecracker.

use std::path::PathBuf;

use warmfork_vmm::firecracker::{self, Binary, RELEASE_SHA256, RELEASE_URL};

use crate::microvm::KEPT_PREFIX;
use crate::{Config, Error, ErrorCode, Snapshots, blocking};

/// Where to get Firecracker. The default is the makers' release that warmfork is tested with.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[doc(hidden)]
pub struct FirecrackerRelease {
    /// The address of the release archive, or of a mirror's copy.
    pub url: String,
    /// The SHA-256 that the archive must have, in hex.
    pub sha256: String,
}

impl Default for FirecrackerRelease {
    fn default() -> Self {
        Self { url: RELEASE_URL.into(), sha256: RELEASE_SHA256.into() }
    }
}

impl FirecrackerRelease {
    /// Downloads and verifies it, puts it where `config` will find it, and returns its path. A
    /// failure leaves any earlier install as it was.
    pub async fn install(
        self,
        config: &Config,
        progress: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<PathBuf, Error> {
        Snapshots::open(config).await?;
        let (data_dir, target) = (config.data_dir.clone(), config.installed_firecracker());
        let cannot_write = |error: std::io::Error| {
            Error::new(ErrorCode::Internal, format!("cannot write to the data folder: {error}"))
        };
        blocking(move || {
            let scratch = tempfile::tempdir_in(data_dir).map_err(cannot_write)?;
            let (archive, unpacked) =
                (scratch.path().join("release.tgz"), scratch.path().join("firecracker"));
            warmfork_rootfs::download(&self.url, &self.sha256, &archive, &progress)
                .map_err(Error::of_rootfs)?;
            firecracker::unpack(&archive, &unpacked).map_err(Error::of_vmm)?;
            let new = Binary::inspect(&unpacked).map_err(Error::of_vmm)?;
            if let Ok(old) = Binary::inspect(&target)
                && new.check_can_restore(&old.version()).is_err()
            {
                let kept = target.with_file_name(format!("{KEPT_PREFIX}{}", old.version()));
                std::fs::copy(&target, &kept).map_err(cannot_write)?;
                progress(&format!("Keeping {}, for the snapshots that it took", kept.display()));
            }
            target.parent().map(std::fs::create_dir_all).transpose().map_err(cannot_write)?;
            std::fs::rename(unpacked, &target).map_err(cannot_write)?;
            Ok(target)
        })
        .await
    }
}
