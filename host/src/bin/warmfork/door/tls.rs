//! The daemon's certificate.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use axum_server::tls_rustls::RustlsConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::reload::Watched;
use crate::text;

/// New connections get whatever the two files last held that fits together.
pub fn follow((chain, key): (PathBuf, PathBuf)) -> Result<RustlsConfig> {
    let watched = Watched::new(vec![chain.clone(), key.clone()]);
    let config = RustlsConfig::from_config(read(&chain, &key)?);
    let served = config.clone();
    let reload = move || read(&chain, &key).map(|new| served.reload_from_config(new));
    watched.on_change("the certificate", reload);
    Ok(config)
}

fn read(chain_path: &Path, key_path: &Path) -> Result<Arc<rustls::ServerConfig>> {
    let (chain, key) =
        (text::read_file(chain_path, "the certificate")?, text::read_file(key_path, "the key")?);
    let chain =
        CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    let chain = chain.filter(|chain| !chain.is_empty());
    let chain =
        chain.with_context(|| format!("{} holds no PEM certificate", chain_path.display()))?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).ok();
    let key = key
        .with_context(|| format!("{} holds no unencrypted PEM private key", key_path.display()))?;
    let provider = rustls::crypto::CryptoProvider::get_default().context("no TLS provider")?;
    let config = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key);
    let config = config.with_context(|| {
        format!("cannot use {} with {}", key_path.display(), chain_path.display())
    })?;
    Ok(config.into())
}
