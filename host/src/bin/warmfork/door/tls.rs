//! The daemon's certificates.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use axum_server::tls_rustls::RustlsConfig;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, ServerConfig, WantsVerifier};
use warmfork::fleet::CERTIFICATE_NAME;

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

fn read(chain_path: &Path, key_path: &Path) -> Result<Arc<ServerConfig>> {
    let (chain, key) = (read_certificates(chain_path, "the certificate")?, read_key(key_path)?);
    let config = server()?.with_no_client_auth().with_single_cert(chain, key);
    Ok(config.with_context(|| mismatch(chain_path, key_path))?.into())
}

/// One certificate, with which a worker both serves and calls. It trusts only the fleet's authority.
pub struct ClusterIdentity {
    pub client: ClientConfig,
    pub server: RustlsConfig,
}

impl ClusterIdentity {
    pub fn read(ca_path: &Path, chain_path: &Path, key_path: &Path) -> Result<Self> {
        let (chain, key) = (read_certificates(chain_path, "the certificate")?, read_key(key_path)?);
        let mut roots = RootCertStore::empty();
        for root in read_certificates(ca_path, "the authority")? {
            roots.add(root).with_context(|| format!("cannot trust {}", ca_path.display()))?;
        }
        let roots = Arc::new(roots);
        let of_clients =
            WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()?).build()?;
        let of_servers =
            WebPkiServerVerifier::builder_with_provider(roots.clone(), provider()?).build()?;
        // Now, and not when another worker first refuses it.
        let (name, now) = (CERTIFICATE_NAME.try_into()?, UnixTime::now());
        let as_server = of_servers.verify_server_cert(&chain[0], &chain[1..], &name, &[], now);
        as_server.and(of_clients.verify_client_cert(&chain[0], &chain[1..], now)).with_context(|| {
            let (chain, ca) = (chain_path.display(), ca_path.display());
            format!("{chain} must be signed by {ca}, bear the DNS name {CERTIFICATE_NAME}, and serve a client and a server")
        })?;
        let client = ClientConfig::builder_with_provider(provider()?)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain.clone(), key.clone_key())
            .with_context(|| mismatch(chain_path, key_path))?;
        let server =
            server()?.with_client_cert_verifier(of_clients).with_single_cert(chain, key)?;
        Ok(Self { client, server: RustlsConfig::from_config(server.into()) })
    }
}

fn read_certificates(path: &Path, what: &str) -> Result<Vec<CertificateDer<'static>>> {
    let text = text::read_file(path, what)?;
    let chain = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>().ok();
    let chain = chain.filter(|chain| !chain.is_empty());
    chain.with_context(|| format!("{} holds no PEM certificate", path.display()))
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let key = PrivateKeyDer::from_pem_slice(text::read_file(path, "the key")?.as_bytes()).ok();
    key.with_context(|| format!("{} holds no unencrypted PEM private key", path.display()))
}

pub fn provider() -> Result<Arc<CryptoProvider>> {
    CryptoProvider::get_default().cloned().context("no TLS provider")
}

fn server() -> Result<ConfigBuilder<ServerConfig, WantsVerifier>> {
    Ok(ServerConfig::builder_with_provider(provider()?).with_safe_default_protocol_versions()?)
}

fn mismatch(chain_path: &Path, key_path: &Path) -> String {
    format!("cannot use {} with {}", key_path.display(), chain_path.display())
}
