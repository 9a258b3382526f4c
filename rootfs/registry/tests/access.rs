//! Passwords, tokens, credential helpers and TLS, against a real registry.

mod support;

use std::fs;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use support::registry::{Fault, Proxy, Registry};
use support::tokens::{IDENTITY_TOKEN, SERVICE, TokenServer, self_signed};
use support::{blob, open, pull, push, quick};
use tempfile::TempDir;
use warmfork_registry::{Error, Repository, Settings};

/// A user's Docker folder, which also holds the credential helpers.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn open(&self, address: &str, config: Value) -> Repository {
        let dir = self.0.path();
        fs::write(dir.join("config.json"), config.to_string()).unwrap();
        let (docker_config, helper_path) = (Some(dir.into()), Some(dir.into()));
        open(Settings { docker_config, helper_path, ..quick() }, address)
    }

    fn log_in(&self, address: &str, password: &str) -> Repository {
        let auth = BASE64_STANDARD.encode(format!("me:{password}"));
        self.open(address, json!({"auths": {format!("http://{address}/v2/"): {"auth": auth}}}))
    }

    /// Installs a helper that knows one login.
    fn install_helper(&self, name: &str, address: &str, user: &str, secret: &str) {
        let login = json!({"ServerURL": address, "Username": user, "Secret": secret});
        let script = format!(
            "#!/bin/sh\nread server\n[ \"$1 $server\" = 'get {address}' ] && echo '{login}' && exit\n\
             echo credentials not found in native keychain; exit 1\n"
        );
        // Written by another process: a file that this one had open could be busy when it is run.
        let mut install = Command::new("sh");
        install.args(["-c", r#"printf %s "$1" > "$0" && chmod +x "$0""#]);
        install.arg(self.0.path().join(format!("docker-credential-{name}"))).arg(script);
        assert!(install.status().unwrap().success());
    }
}

#[track_caller]
fn assert_denied<T: std::fmt::Debug>(outcome: Result<T, Error>) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::Denied { .. }), "{error}");
    let text = format!("{error} {error:?}");
    assert!(!text.contains("hunter2") && !text.contains(&BASE64_STANDARD.encode("me:hunter2")));
}

#[test]
fn a_password_opens_a_registry_and_a_wrong_one_is_not_shown() {
    let (home, registry) = (Home::new(), Registry::with_password("me", "se:cret"));
    let repository = home.log_in(registry.address(), "se:cret");
    push(&repository).unwrap();
    pull(&repository).unwrap();
    assert_eq!(registry.requests().iter().filter(|it| it.ends_with(" 401")).count(), 1);

    assert_denied(pull(&open(quick(), registry.address())));
    assert_denied(pull(&home.log_in(registry.address(), "hunter2")));
}

#[test]
fn a_registrys_own_helper_comes_before_the_store_and_the_file() {
    let (home, registry) = (Home::new(), Registry::with_password("me", "secret"));
    let address = registry.address();
    home.install_helper("right", address, "me", "secret");
    home.install_helper("wrong", address, "me", "hunter2");
    home.install_helper("empty", "elsewhere", "me", "hunter2");
    let stored = |password| json!({address: {"username": "me", "password": password}});
    for config in [
        json!({"credsStore": "right", "auths": stored("hunter2")}),
        json!({"credsStore": "wrong", "credHelpers": {address: "right"}}),
        json!({"credsStore": "empty", "auths": stored("secret")}),
    ] {
        push(&home.open(address, config)).unwrap();
    }
    assert_denied(pull(&home.open(address, json!({"credsStore": "wrong"}))));
    let error = pull(&home.open(address, json!({"credsStore": "absent"}))).unwrap_err();
    assert!(error.to_string().contains("docker-credential-absent"), "{error}");
}

#[test]
fn tokens_are_fetched_for_a_password_an_identity_token_or_nobody() {
    let (home, server) = (Home::new(), TokenServer::start(300));
    let address = server.registry.address();
    let repository = home.log_in(address, "secret");
    assert!(!repository.has_blob(&blob().digest).unwrap());
    push(&repository).unwrap();
    pull(&repository).unwrap();
    assert_eq!(server.granted().len(), 1);

    let login = |field: &str, token: &str| json!({"auths": {address: {field: token}}});
    push(&home.open(address, login("registrytoken", &server.granted()[0]))).unwrap();
    push(&home.open(address, login("identitytoken", IDENTITY_TOKEN))).unwrap();
    home.install_helper("cloud", address, "<token>", IDENTITY_TOKEN);
    push(&home.open(address, json!({"credsStore": "cloud"}))).unwrap();

    let nobody = open(quick(), address);
    pull(&nobody).unwrap();
    assert_denied(push(&nobody));
    assert_denied(pull(&home.log_in(address, "hunter2")));
    assert_denied(pull(&home.open(address, login("identitytoken", "hunter2"))));

    // A `config.json` that was copied from a desktop names a helper that a server lacks.
    let helpless = home.open(address, json!({"credsStore": "desktop"}));
    pull(&helpless).unwrap();
    assert!(push(&helpless).unwrap_err().to_string().contains("docker-credential-desktop"));
}

#[test]
fn a_token_is_renewed_when_it_expires_or_is_turned_down() {
    let (home, server) = (Home::new(), TokenServer::start(0));
    push(&home.log_in(server.registry.address(), "secret")).unwrap();
    assert_eq!(server.granted().len(), 4);

    let server = TokenServer::start(300);
    let proxy = Proxy::to(server.registry.address());
    let repository = home.log_in(proxy.address(), "secret");
    push(&repository).unwrap();
    let challenge =
        format!("401 No\r\nWWW-Authenticate: Bearer realm={:?},service={SERVICE:?}", server.realm);
    proxy.fail("blobs", 1, Fault::Answer(challenge));
    pull(&repository).unwrap();
    assert_eq!(server.granted().len(), 2);
}

#[test]
fn a_redirect_takes_no_credentials_to_another_server() {
    let (home, private, public) =
        (Home::new(), Registry::with_password("me", "secret"), Registry::start());
    let (front, storage) = (Proxy::to(private.address()), Proxy::to(public.address()));
    let repository = home.log_in(front.address(), "secret");
    push(&repository).unwrap();
    push(&open(quick(), public.address())).unwrap();

    let location = format!(
        "http://{}/v2/team/app/blobs/{}?signature=hunter2",
        storage.address(),
        blob().digest
    );
    front.fail("blobs", 9, Fault::Answer(format!("307 Moved\r\nLocation: {location}")));
    storage.fail("blobs", 1, Fault::CutAfter(100_000));
    pull(&repository).unwrap();
    // Nor may that server ask for them.
    let challenge =
        format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{}/\"", storage.address());
    storage.fail("blobs", 1, Fault::Answer(challenge));
    assert_denied(pull(&repository));

    let heads = storage.heads();
    assert!(heads.len() == 3 && heads[1].contains("range: "), "{heads:?}");
    assert!(!heads.concat().to_lowercase().contains("authorization"), "{heads:?}");
}

#[test]
fn a_loopback_registry_may_speak_tls() {
    let dir = tempfile::tempdir().unwrap();
    let (key, certificate) = self_signed(dir.path());
    let registry = Registry::with_settings(&[
        ("HTTP_TLS_KEY", key.to_str().unwrap()),
        ("HTTP_TLS_CERTIFICATE", certificate.to_str().unwrap()),
    ]);
    push(&open(quick(), registry.address())).unwrap();
    pull(&open(quick(), registry.address())).unwrap();
}
