//! Both ends of the TLS that is opened to add a [`Credential`](crate::Credential).

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::sync::OnceCell;

use crate::policy::Domain;
use crate::{Error, Result, lock};

/// The key and then the certificate: in one file, neither can be there without the other.
const FILE: &str = "authority.pem";
const CERTIFICATE_START: &str = "-----BEGIN CERTIFICATE-----";
const HTTP_1: &[u8] = b"http/1.1";
const MAX_LEAVES: usize = 1024;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// The certificate authority that sandboxes trust for the domains that have a credential.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    certificate: String,
    provider: Arc<CryptoProvider>,
    leaves: Mutex<HashMap<Domain, Arc<ServerConfig>>>,
    client: OnceCell<Arc<ClientConfig>>,
}

impl Authority {
    /// Loads the authority that `dir` holds, or makes one there.
    pub fn open(dir: &Path) -> Result<Self> {
        let path = dir.join(FILE);
        let made = if path.exists() { Ok(()) } else { create(dir, &path) };
        made.and_then(|()| Self::load(&path))
            .map_err(|reason| Error::Authority { path, reason: reason.to_string() })
    }

    pub fn certificate_pem(&self) -> &str {
        &self.certificate
    }

    fn load(path: &Path) -> Result<Self, Failure> {
        let text = fs::read_to_string(path)?;
        let start = text.find(CERTIFICATE_START).ok_or("it holds no certificate")?;
        let (key, certificate) = text.split_at(start);
        let key = KeyPair::from_pem(key)?;
        #[expect(deprecated, reason = "the rest of warmfork uses this provider")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes())?];
        // Fails unless the two belong together.
        CertifiedKey::from_der(chain, private_key(&key), &provider)?;
        Ok(Self {
            issuer: Issuer::new(own_parameters(), key),
            certificate: certificate.into(),
            provider,
            leaves: Mutex::default(),
            client: OnceCell::new(),
        })
    }

    /// For standing in for `domain`.
    pub(crate) fn server(&self, domain: &Domain) -> Result<Arc<ServerConfig>, Failure> {
        let mut leaves = lock(&self.leaves);
        if let Some(config) = leaves.get(domain) {
            return Ok(config.clone());
        }
        let mut leaf = CertificateParams::new([domain.to_string()])?;
        leaf.distinguished_name = common_name("warmfork gateway");
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 and later insist on it.
        leaf.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let chain = vec![leaf.signed_by(&key, &self.issuer)?.der().clone()];
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, private_key(&key))?;
        config.alpn_protocols = vec![HTTP_1.into()];
        if leaves.len() >= MAX_LEAVES {
            leaves.clear();
        }
        Ok(leaves.entry(domain.clone()).or_insert(config.into()).clone())
    }

    /// For reaching real servers, with the host's roots as they were at the first call.
    pub(crate) async fn client(&self) -> Result<Arc<ClientConfig>, Failure> {
        let make = || async {
            let found = tokio::task::spawn_blocking(rustls_native_certs::load_native_certs).await?;
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(found.certs);
            if roots.is_empty() {
                return Err("the host has no root certificates, nor any in SSL_CERT_FILE".into());
            }
            let mut config = ClientConfig::builder_with_provider(self.provider.clone())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth();
            config.alpn_protocols = vec![HTTP_1.into()];
            Ok(Arc::new(config))
        };
        self.client.get_or_try_init(make).await.cloned()
    }
}

fn create(dir: &Path, path: &Path) -> Result<(), Failure> {
    let key = KeyPair::generate()?;
    let certificate = own_parameters().self_signed(&key)?;
    fs::create_dir_all(dir)?;
    // Its mode is 0600.
    let mut file = tempfile::NamedTempFile::new_in(dir)?;
    file.write_all((key.serialize_pem() + &certificate.pem()).as_bytes())?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        // Of two that start together, both use the first one's.
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error.into()),
        _ => Ok(File::open(dir)?.sync_all()?),
    }
}

/// Stored certificates bear this name, so it cannot change. The dates are rcgen's, 1975 to 4096:
/// a snapshot that trusts the certificate may be kept for any time.
fn own_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = common_name("warmfork sandbox authority");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

fn common_name(text: &str) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    name.push(DnType::CommonName, text);
    name
}

fn private_key(key: &KeyPair) -> PrivateKeyDer<'static> {
    PrivateKeyDer::Pkcs8(key.serialize_der().into())
}
