//! etcd, the S3 server and the certificates of a test's fleet.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use warmfork_tests::{Finish, eventually, variable};

use crate::network::{Process, ROUTER};

pub const BUCKET: &str = "snapshots";
const S3_KEYS: [&str; 2] = ["test-access-key", "test-secret-key"];

/// Writes `ca.pem`, and a `.pem` and a `.key` for `etcd` and for `worker`.
pub fn make_certificates(folder: &Path) {
    let openssl = |name: &str, more: &str| {
        let words = format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name} -keyout {name}.key -out {name}.pem {more}"
        );
        Command::new("openssl").args(words.split_whitespace()).current_dir(folder).finish().ok();
    };
    openssl("ca", "");
    for (name, alternative) in
        [("etcd", &*format!("IP:{ROUTER}")), ("worker", "DNS:warmfork-worker")]
    {
        openssl(
            name,
            &format!(
                "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName={alternative}"
            ),
        );
    }
}

fn spawn(command: &mut Command, folder: &Path, log: &str) -> Process {
    let log = File::options().append(true).create(true).open(folder.join(log)).unwrap();
    Process(
        command.current_dir(folder).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap(),
    )
}

fn curl(folder: &Path, arguments: &[&str]) -> Option<String> {
    let mut curl = Command::new("curl");
    curl.args([
        "-sf",
        "--noproxy",
        "*",
        "--cacert",
        "ca.pem",
        "--cert",
        "worker.pem",
        "--key",
        "worker.key",
    ]);
    let done = curl.args(arguments).current_dir(folder).finish();
    (done.status == Some(0)).then_some(done.stdout)
}

pub struct Etcd {
    folder: PathBuf,
    process: Option<Process>,
}

impl Etcd {
    pub fn new(folder: &Path) -> Self {
        let mut etcd = Self { folder: folder.into(), process: None };
        etcd.start();
        etcd
    }

    pub fn start(&mut self) {
        let words = format!(
            "--data-dir etcd --listen-client-urls https://{ROUTER}:2379 --advertise-client-urls https://{ROUTER}:2379 \
             --listen-peer-urls http://127.0.0.1:2380 --client-cert-auth --trusted-ca-file ca.pem \
             --cert-file etcd.pem --key-file etcd.key --heartbeat-interval 20 --election-timeout 200"
        );
        let mut etcd = Command::new(variable("WARMFORK_TEST_ETCD"));
        // Its gateway dials it, and would go through any proxy.
        etcd.env_clear().args(words.split_whitespace());
        self.process = Some(spawn(&mut etcd, &self.folder, "etcd.log"));
        eventually("etcd answers", || self.try_revision().is_some());
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    /// It grows with every write.
    pub fn revision(&self) -> u64 {
        self.try_revision().unwrap()
    }

    fn try_revision(&self) -> Option<u64> {
        let reply = curl(
            &self.folder,
            &[&format!("https://{ROUTER}:2379/v3/kv/range"), "-d", r#"{"key": "AA=="}"#],
        )?;
        serde_json::from_str::<Value>(&reply).ok()?["header"]["revision"].as_str()?.parse().ok()
    }
}

/// MinIO, or a folder where there is none.
pub struct Store {
    folder: PathBuf,
    process: Option<Process>,
    is_s3: bool,
}

impl Store {
    pub fn new(folder: &Path) -> Self {
        fs::create_dir_all(folder.join("store").join(BUCKET)).unwrap();
        let is_s3 = std::env::var_os("WARMFORK_TEST_MINIO").is_some();
        let mut store = Self { folder: folder.into(), process: None, is_s3 };
        if is_s3 {
            store.start();
        }
        store
    }

    pub fn start(&mut self) {
        let mut minio = Command::new(variable("WARMFORK_TEST_MINIO"));
        minio
            .args(["server", "--quiet", "--address", &format!("{ROUTER}:9000"), "store"])
            .env_clear();
        minio
            .envs([("MINIO_ROOT_USER", S3_KEYS[0]), ("MINIO_ROOT_PASSWORD", S3_KEYS[1])])
            .env("HOME", &self.folder);
        minio.envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off")]);
        self.process = Some(spawn(&mut minio, &self.folder, "minio.log"));
        eventually("the S3 server answers", || self.call("", &[]).is_some());
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("this test needs the S3 server").0.id()
    }

    /// Of the part `prefix` of it.
    pub fn url(&self, prefix: &str) -> String {
        match self.is_s3 {
            true => format!("s3://{BUCKET}/{prefix}"),
            false => {
                fs::create_dir_all(self.root().join(prefix)).unwrap();
                format!("file://{}/{prefix}", self.root().display())
            }
        }
    }

    pub fn variables() -> [(&'static str, String); 3] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{ROUTER}:9000")),
            ("AWS_ACCESS_KEY_ID", S3_KEYS[0].into()),
            ("AWS_SECRET_ACCESS_KEY", S3_KEYS[1].into()),
        ]
    }

    /// The folders of a fleet's files. MinIO too keeps each as a folder.
    pub fn files(&self, prefix: &str) -> Vec<String> {
        let folders =
            fs::read_dir(self.root().join(prefix).join("own/files")).into_iter().flatten();
        folders
            .map(|it| format!("{prefix}/own/files/{}", it.unwrap().file_name().display()))
            .collect()
    }

    pub fn overwrite(&self, object: &str, text: &str) {
        match self.is_s3 {
            true => drop(self.call(object, &["-X", "PUT", "--data-binary", text]).unwrap()),
            false => fs::write(self.root().join(object), text).unwrap(),
        }
    }

    fn root(&self) -> PathBuf {
        self.folder.join("store").join(BUCKET)
    }

    fn call(&self, object: &str, arguments: &[&str]) -> Option<String> {
        let (url, user) = (format!("http://{ROUTER}:9000/{BUCKET}/{object}"), S3_KEYS.join(":"));
        let signed = [
            &*url,
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--user",
            &user,
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
        ];
        curl(&self.folder, &[&signed, arguments].concat())
    }
}
