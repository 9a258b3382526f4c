//! Real images, read with e2fsprogs. These tests need the Debian mirror.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use warmfork_rootfs::{Cache, ErrorKind, check_ext4};

fn default_image() -> PathBuf {
    Cache::at(Cache::default_dir().unwrap()).default_image(&[], &|_| {}).unwrap()
}

fn e2fsprogs(tool: &str, args: &[&str], image: &Path) -> Vec<u8> {
    let output = Command::new(format!("/sbin/{tool}")).args(args).arg(image).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    output.stdout
}

fn debugfs(image: &Path, request: &str) -> String {
    String::from_utf8_lossy(&e2fsprogs("debugfs", &["-R", request], image)).into_owned()
}

/// `mode/uid/gid`, with the mode in octal.
fn access(image: &Path, path: &str) -> String {
    let (dir, name) = path.rsplit_once('/').unwrap();
    let listing = debugfs(image, &format!("ls -p {dir}/"));
    let mut rows = listing.lines().map(|line| line.split('/').collect::<Vec<_>>());
    rows.find(|row| row.get(5) == Some(&name)).map_or("absent".into(), |row| row[2..5].join("/"))
}

#[test]
fn the_default_image_is_a_clean_sparse_filesystem() {
    let image = default_image();
    check_ext4(&image).unwrap();
    e2fsprogs("e2fsck", &["-fn"], &image);
    let metadata = fs::metadata(&image).unwrap();
    assert!(metadata.len() >= 4 << 30 && metadata.permissions().readonly());
    assert!(metadata.blocks() * 512 < 220 << 20, "{} sectors", metadata.blocks());

    let layout = String::from_utf8(e2fsprogs("dumpe2fs", &[], &image)).unwrap();
    assert!(!layout.contains("has_journal"));
    assert_eq!(layout.matches("ITABLE_ZEROED").count(), layout.matches(": (Blocks ").count());
}

#[test]
fn the_default_image_has_debians_owners_and_modes() {
    let image = default_image();
    for (path, expected) in [
        ("/.", "040755/0/0"),
        ("/dev", "040755/0/0"),
        ("/proc", "040755/0/0"),
        ("/run", "040755/0/0"),
        ("/sys", "040755/0/0"),
        ("/tmp", "041777/0/0"),
        ("/etc/group", "100644/0/0"),
        ("/etc/hostname", "100644/0/0"),
        ("/etc/hosts", "100644/0/0"),
        ("/etc/ld.so.cache", "100644/0/0"),
        ("/etc/machine-id", "100644/0/0"),
        ("/etc/passwd", "100644/0/0"),
        ("/etc/shadow", "100640/0/42"),
        ("/etc/ssl/certs/ca-certificates.crt", "100644/0/0"),
        ("/usr/bin/python", "120777/0/0"),
        ("/usr/bin/su", "104755/0/0"),
        ("/usr/share/man/man1/ls.1.gz", "absent"),
    ] {
        assert_eq!(access(&image, path), expected, "{path}");
    }
    for (name, target) in [("awk", "/usr/bin/mawk"), ("libblas.so.3-x86_64-linux-gnu", "/usr/lib/")]
    {
        let link = debugfs(&image, &format!("stat /etc/alternatives/{name}"));
        assert!(link.contains(&format!("dest: \"{target}")), "{link}");
    }
}

/// Python compiles a module again unless its `.pyc` records the source's time.
#[test]
fn compiled_modules_match_their_sources() {
    let image = default_image();
    for package in ["/usr/lib/python3.11/json", "/usr/lib/python3/dist-packages/numpy"] {
        let request = format!("cat {package}/__pycache__/__init__.cpython-311.pyc");
        let compiled = e2fsprogs("debugfs", &["-R", &request], &image);
        let recorded = u32::from_le_bytes(compiled[8..12].try_into().unwrap());
        let source = debugfs(&image, &format!("stat {package}/__init__.py"));
        assert!(source.contains(&format!("mtime: {recorded:#010x}")), "{source}");
    }
}

#[test]
fn an_extra_package_is_installed_and_configured() {
    let dir = tempfile::Builder::new().prefix("a cache ").tempdir().unwrap();
    let cache = Cache::at(dir.path().into());
    let image = cache.default_image(&["ed".into()], &|_| {}).unwrap();
    assert_eq!(access(&image, "/usr/bin/ed"), "100755/0/0");
    assert!(debugfs(&image, "stat /etc/alternatives/editor").contains("bin/ed\""));
    assert_eq!(access(&default_image(), "/usr/bin/ed"), "absent");

    let again = cache.default_image(&["ed".into(), "ed".into()], &|step| panic!("rebuilt: {step}"));
    assert_eq!(again.unwrap(), image);
}

#[test]
fn a_wrong_package_is_named() {
    let dir = tempfile::tempdir().unwrap();
    // apt would take the first for a regular expression, and the second for a removal.
    for name in ["python3.scipy", "less-", "jq; id"] {
        let error =
            Cache::at(dir.path().into()).default_image(&[name.into()], &|_| {}).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadInput, "{error}");
        assert!(error.to_string().contains(name), "{error}");
    }
}

#[test]
fn packages_that_conflict_are_named() {
    let dir = tempfile::tempdir().unwrap();
    let mail_servers = ["postfix".into(), "exim4-daemon-light".into()];
    let error = Cache::at(dir.path().into()).default_image(&mail_servers, &|_| {}).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BadInput, "{error}");
    assert!(error.to_string().contains("postfix"), "{error}");
}

#[test]
fn a_root_filesystem_that_is_not_whole_ext4_is_described() {
    let dir = tempfile::tempdir().unwrap();
    let path = |name| dir.path().join(name);
    let cut = fs::File::create(path("cut")).unwrap();
    cut.set_len(8 << 20).unwrap();
    e2fsprogs("mke2fs", &["-q", "-t", "ext4"], &path("cut"));
    check_ext4(&path("cut")).unwrap();
    cut.set_len((8 << 20) - 1).unwrap();
    fs::write(path("empty"), "").unwrap();
    fs::write(path("text"), "hello").unwrap();
    let mut archive = tar::Builder::new(fs::File::create(path("archive")).unwrap());
    archive.append_path_with_name(path("text"), "text").unwrap();

    for (name, description) in [
        ("cut", "truncated"),
        ("empty", "is empty"),
        ("text", "no ext4 superblock"),
        ("archive", "a tar archive"),
        (".", "a folder"),
        ("absent", "No such file"),
    ] {
        let error = check_ext4(&path(name)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::BadInput);
        assert!(error.to_string().contains(description), "{error}");
    }
}
