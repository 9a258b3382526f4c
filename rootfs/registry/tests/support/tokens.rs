//! A token server, whose tokens the real registry checks.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::UNIX_EPOCH;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::json;
use tempfile::TempDir;

use super::registry::{Registry, read_head};

pub const IDENTITY_TOKEN: &str = "an identity+token";
/// With characters that a query must escape.
pub const SERVICE: &str = "test & registry";

/// Anyone may pull. `me`, with the password `secret` or [`IDENTITY_TOKEN`], may push too.
pub struct TokenServer {
    pub registry: Registry,
    pub realm: String,
    granted: Arc<Mutex<Vec<String>>>,
    _keys: TempDir,
}

impl TokenServer {
    /// `lifetime` is the seconds that the client is told. The registry takes a token for an hour.
    pub fn start(lifetime: u32) -> Self {
        let keys = tempfile::tempdir().unwrap();
        let (key, certificate) = self_signed(keys.path());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let realm = format!("http://{}/token", listener.local_addr().unwrap());
        let registry = Registry::with_settings(&[
            ("AUTH_TOKEN_REALM", &realm),
            ("AUTH_TOKEN_SERVICE", SERVICE),
            ("AUTH_TOKEN_ISSUER", "test"),
            ("AUTH_TOKEN_ROOTCERTBUNDLE", certificate.to_str().unwrap()),
        ]);
        let granted = Arc::<Mutex<Vec<String>>>::default();
        let signer = Signer { key, certificate, lifetime, granted: granted.clone() };
        thread::spawn(move || listener.incoming().flatten().for_each(|it| signer.serve(it)));
        Self { registry, realm, granted, _keys: keys }
    }

    /// Every token so far.
    pub fn granted(&self) -> Vec<String> {
        self.granted.lock().unwrap().clone()
    }
}

struct Signer {
    key: PathBuf,
    certificate: PathBuf,
    lifetime: u32,
    granted: Arc<Mutex<Vec<String>>>,
}

impl Signer {
    fn serve(&self, mut stream: TcpStream) {
        let head = read_head(&stream).unwrap();
        let header = |name| head.lines().find_map(|line| line.strip_prefix(name));
        let mut form = vec![0; header("content-length: ").map_or(0, |it| it.parse().unwrap())];
        stream.read_exact(&mut form).unwrap();
        form.extend(head.split(' ').nth(1).unwrap().strip_prefix("/token?").unwrap_or("").bytes());
        let field = |name| -> Vec<String> {
            let fields = form_urlencoded::parse(&form).filter(|(key, _)| key == name);
            fields.map(|(_, value)| value.into()).collect()
        };

        let is_oauth = field("grant_type") == ["refresh_token"];
        let is_me = match header("authorization: Basic ") {
            Some(given) => Some(given == BASE64_STANDARD.encode("me:secret")),
            None => is_oauth.then(|| field("refresh_token") == [IDENTITY_TOKEN]),
        };
        if is_me == Some(false) {
            return write!(stream, "HTTP/1.0 401 Unauthorized\r\n\r\n").unwrap();
        }
        let token = self.sign(&field("service")[0], &field("scope").join(" "), is_me.is_some());
        self.granted.lock().unwrap().push(token.clone());
        let name = if is_oauth { "access_token" } else { "token" };
        let grant = json!({name: token, "expires_in": self.lifetime});
        write!(stream, "HTTP/1.0 200 OK\r\n\r\n{grant}").unwrap();
    }

    fn sign(&self, service: &str, scopes: &str, may_push: bool) -> String {
        let access = scopes.split(' ').map(|scope| {
            let parts: Vec<_> = scope.split(':').collect();
            let actions: Vec<_> =
                parts[2].split(',').filter(|it| may_push || *it == "pull").collect();
            json!({"type": parts[0], "name": parts[1], "actions": actions})
        });
        let now = UNIX_EPOCH.elapsed().unwrap().as_secs();
        let claims = json!({
            "iss": "test", "aud": service, "nbf": now - 60, "exp": now + 3600,
            "access": access.collect::<Vec<_>>(),
        });
        let der = openssl(&["x509", "-outform", "DER", "-in"], &self.certificate, b"");
        let header = json!({"typ": "JWT", "alg": "RS256", "x5c": [BASE64_STANDARD.encode(der)]});
        let signed =
            [header, claims].map(|it| BASE64_URL_SAFE_NO_PAD.encode(it.to_string())).join(".");
        let signature = openssl(&["dgst", "-sha256", "-sign"], &self.key, signed.as_bytes());
        format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))
    }
}

/// Returns the paths of a key and its certificate.
pub fn self_signed(dir: &Path) -> (PathBuf, PathBuf) {
    let (key, certificate) = (dir.join("key.pem"), dir.join("certificate.pem"));
    let request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", "-keyout"];
    std::fs::write(&certificate, openssl(&request, &key, b"")).unwrap();
    (key, certificate)
}

fn openssl(arguments: &[&str], file: &Path, input: &[u8]) -> Vec<u8> {
    let mut command = Command::new("openssl");
    command.args(arguments).arg(file).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.stderr(Stdio::piped()).spawn().expect("install openssl");
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout
}
