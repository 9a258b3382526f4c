//! A folder in which a test makes images, and a cache in which it converts them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use ext4_view::Ext4;
use serde_json::Value;
use tempfile::TempDir;
use warmfork_registry::{Client, Settings};
use warmfork_rootfs::{Cache, Error, ErrorKind, Image, ImageConfig, ImageOptions, Source};

/// `layout:v1` has three layers. `layout:base` has the first two, and no configuration.
const MAKE_LAYOUT: &str = "
    mkdir -p first/bin first/etc second/etc
    cp /bin/busybox first/bin/ && echo old > first/etc/gone && echo hello > second/etc/motd
    tar -C first -cf first.tar . && tar -C second -cf second.tar .
    mkdir -p third/etc && touch third/etc/.wh.gone && tar -C third -cf third.tar .
    umoci init --layout layout && umoci new --image layout:base
    umoci raw add-layer --image layout:base first.tar
    umoci raw add-layer --image layout:base second.tar
    umoci raw add-layer --image layout:base --tag v1 third.tar
    umoci config --image layout:v1 --config.env A=b=c --config.user 1234 \
        --config.workingdir /etc --config.entrypoint /bin/busybox --config.cmd sh";

pub struct Bench {
    dir: TempDir,
    pub cache: Cache,
    pub options: ImageOptions,
    pub settings: Settings,
    lines: Mutex<Vec<String>>,
}

impl Bench {
    pub fn empty() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self {
            cache: Cache::at(dir.path().join("cache")),
            dir,
            options: ImageOptions::default(),
            settings: Settings { first_backoff: Duration::from_millis(1), ..Settings::default() },
            lines: Mutex::default(),
        }
    }

    pub fn with_layout() -> Self {
        let bench = Self::empty();
        bench.sh(MAKE_LAYOUT);
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn sh(&self, script: &str) -> String {
        let output = Command::new("sh")
            .args(["-ec", script])
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
            .env("HOME", self.dir.path())
            .current_dir(self.dir.path())
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn skopeo_copy(&self, arguments: &str) {
        self.sh(&format!("skopeo --insecure-policy copy -q --dest-tls-verify=false {arguments}"));
    }

    pub fn manifest(&self, image: &str) -> Value {
        let json = self.sh(&format!("skopeo inspect --raw --tls-verify=false {image}"));
        serde_json::from_str(&json).unwrap()
    }

    /// The digest of the lowest layer, which holds busybox.
    pub fn first_layer(&self) -> String {
        self.manifest("oci:layout:v1")["layers"][0]["digest"].as_str().unwrap().into()
    }

    pub fn image(&self, source: &str) -> Result<Image, Error> {
        let source = Source::parse(source)?.relative_to(self.dir.path());
        let client = Client::new(self.settings.clone());
        let note = |line: &str| self.lines.lock().unwrap().push(line.into());
        self.cache.image_through(&client, &source, &self.options, &note)
    }

    /// The progress lines since the last call.
    pub fn said(&self) -> String {
        std::mem::take(&mut *self.lines.lock().unwrap()).join("\n")
    }

    /// Converts `source` and checks that it gave `layout:v1`.
    #[track_caller]
    pub fn assert_v1(&self, source: &str) -> Image {
        let image = self.image(source).unwrap_or_else(|error| panic!("{source}: {error}"));
        assert!(read(&image.path, "/bin/busybox") == fs::read("/bin/busybox").ok(), "{source}");
        assert_eq!(read(&image.path, "/etc/motd").unwrap(), b"hello\n");
        assert_eq!(read(&image.path, "/etc/gone"), None);
        let expected = ImageConfig {
            env: vec![("A".into(), "b=c".into())],
            workdir: Some("/etc".into()),
            user: Some("1234".into()),
            entrypoint: vec!["/bin/busybox".into()],
            cmd: vec!["sh".into()],
        };
        assert_eq!(image.config, expected);
        image
    }

    #[track_caller]
    pub fn assert_refused(&self, source: &str, why: &str) {
        let images_before = self.shelf("converted");
        let error = self.image(source).expect_err(source);
        assert!(error.to_string().contains(why), "{source}: {error}");
        assert_eq!(error.kind(), ErrorKind::BadInput, "{error}");
        assert_eq!(self.shelf("converted"), images_before);
    }

    /// The names in a folder of the cache.
    pub fn shelf(&self, name: &str) -> Vec<String> {
        let entries = fs::read_dir(self.cache.dir().join(name)).into_iter().flatten();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }
}

pub fn read(image: &Path, file: &str) -> Option<Vec<u8>> {
    Ext4::load_from_path(image).unwrap().read(file).ok()
}

/// Changes the byte in the middle.
pub fn damage(file: &Path) {
    let mut content = fs::read(file).unwrap();
    let middle = content.len() / 2;
    content[middle] ^= 0xff;
    fs::write(file, content).unwrap();
}
