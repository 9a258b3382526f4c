//! What callers give and store.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{from_value, json, to_value};
use warmfork_net::{Answers, Authority, Credential, Rule};

#[test]
fn rules_are_written_as_they_are_read() {
    for text in ["*", "*:443", "10.0.0.0/8:53", "203.0.113.7", "a.test:1", "*.a.test", "db"] {
        assert_eq!(to_value(from_value::<Rule>(json!(text)).unwrap()).unwrap(), text);
    }
    for (text, plain) in [("A.Test.", "a.test"), ("203.0.113.7/32:80", "203.0.113.7:80")] {
        assert_eq!(text.parse::<Rule>().unwrap().to_string(), plain);
    }
}

#[test]
fn a_bad_rule_is_told_why() {
    for (text, cause) in [
        ("", "empty"),
        ("a..test", "empty"),
        ("https://a.test", "not a URL"),
        ("a.test/path", "only an IPv4 address"),
        ("2001:db8::/32", "IPv6"),
        ("a.test:0", "port"),
        ("a.test:65536", "port"),
        ("10.0.0.0/33", "prefix length"),
        ("10.1.2.3/8", "write 10.0.0.0/8"),
        ("10.0.0.256", "neither"),
        ("a.*.test", "comes first"),
        ("a test", "only letters"),
        ("bücher.test", "xn--"),
        ("a".repeat(64).as_str(), "63"),
    ] {
        let error = text.parse::<Rule>().unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains(text), "{error}");
    }
}

#[test]
fn a_credential_never_shows_its_secret() {
    let new = |domain, name: &str, value: &str| {
        Credential::new(domain, vec![(name.into(), value.into())], false)
    };
    let shown = format!("{:?}", new("api.test", "X-Key", "secret").unwrap());
    assert!(shown.contains("x-key") && !shown.contains("secret"), "{shown}");
    for (bad, cause) in [
        (new("*.api.test", "X-Key", "secret"), "exact domain"),
        (new("203.0.113.30", "X-Key", "secret"), "exact domain"),
        (new("api.test", "X-Key: secret", ""), "name"),
        (new("api.test", "X-Key", "secret\r\nOther: 1"), "control character"),
        (new("api.test", "Host", "secret"), "cannot be set"),
    ] {
        let error = bad.unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }
}

#[test]
fn the_authority_is_made_once_and_kept_private() {
    let folder = tempfile::tempdir().unwrap();
    let (dir, file) = (folder.path().join("new"), folder.path().join("new/authority.pem"));
    let open = || Authority::open(&dir).unwrap().certificate_pem().to_owned();
    let made = std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(open)).map(|it| it.join()));
    let certificate = open();
    assert!(made.into_iter().all(|made| made.unwrap() == certificate));
    assert!(!certificate.contains("PRIVATE"));
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    let other = Authority::open(folder.path()).unwrap();
    let whole = fs::read_to_string(&file).unwrap();
    for damaged in [&whole[..100], &whole.replace(&certificate, other.certificate_pem())] {
        fs::write(&file, damaged).unwrap();
        assert!(Authority::open(&dir).err().unwrap().to_string().contains("authority.pem"));
    }
}

#[test]
fn stored_answers_are_checked_and_bounded() {
    let many: Vec<_> = (0..2000).map(|n| json!([format!("n{n}.test"), "203.0.113.10"])).collect();
    let kept = to_value(from_value::<Answers>(json!(many)).unwrap()).unwrap();
    assert_eq!(kept, json!(many[2000 - 1024..]));
    assert!(from_value::<Answers>(json!([["no name", "203.0.113.10"]])).is_err());
}
