//! The test suites, and the variables by which they find things.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::{env, thread};

use anyhow::{Result, ensure};
use warmfork_rootfs::Cache;

use super::{images, joined, tools};
use crate::cargo::{self, Programs};
use crate::lab::{Hardware, Lab};
use crate::process::Run;
use crate::{machine, say};

/// The guest suite builds a snapshot with each of these sets, in a lab that has no network. The
/// second is that of `examples/data-analysis`.
const EXTRA_PACKAGES: [&[&str]; 2] =
    [&["crun", "jq"], &["python3-matplotlib", "python3-munkres", "python3-pandas"]];

/// What tests run beside warmfork, each with its package.
const TEST_PROGRAMS: [(&str, &str); 18] = [
    ("chromium", "chromium"),
    ("cpio", "cpio"),
    ("crun", "crun"),
    ("curl", "curl"),
    ("htpasswd", "apache2-utils"),
    ("ip", "iproute2"),
    ("jq", "jq"),
    ("lz4", "lz4"),
    ("musl-gcc", "musl-tools"),
    ("nft", "nftables"),
    ("openssl", "openssl"),
    ("runc", "runc"),
    ("skopeo", "skopeo"),
    ("systemctl", "systemd"),
    ("unshare", "util-linux"),
    ("useradd", "passwd"),
    ("xz", "xz-utils"),
    ("zstd", "zstd"),
];

/// What the suites test, and with what.
pub struct Subject {
    pub warmfork: PathBuf,
    guest_suite: PathBuf,
    clients: PathBuf,
    size: &'static str,
    fixtures: Fixtures,
}

struct Fixtures {
    /// The images with [`EXTRA_PACKAGES`].
    extra_images: Vec<PathBuf>,
    oci_layout: PathBuf,
    registry: PathBuf,
    etcd: PathBuf,
    minio: Option<PathBuf>,
}

impl Fixtures {
    fn prepare() -> Result<Self> {
        machine::ensure_image_tools()?;
        machine::ensure_programs(&TEST_PROGRAMS)?;
        let oci_layout = images::layout()?;
        let (registry, etcd, minio) = (tools::registry()?, tools::etcd()?, tools::minio()?);
        tools::install_python_clients()?;
        tools::sdk_python()?;
        tools::build_typescript()?;
        let cache = Cache::at(Cache::default_dir()?);
        let mut extra_images = Vec::new();
        for packages in EXTRA_PACKAGES {
            let packages: Vec<_> = packages.iter().map(|&name| name.into()).collect();
            extra_images.push(cache.default_image(&packages, &|step| say!("{step}"))?);
        }
        Ok(Self { extra_images, oci_layout, registry, etcd, minio })
    }
}

impl Subject {
    /// The full size tests the release binary. The small size spares that second build.
    pub fn prepare(full: bool) -> Result<Self> {
        // Fixtures mostly wait for downloads.
        let (programs, fixtures) = thread::scope(|scope| {
            let fixtures = scope.spawn(Fixtures::prepare);
            let targets = ["--bin", "warmfork", "--test", "guests"];
            (Programs::built_by(cargo::on_tested_packages("build").args(targets)), joined(fixtures))
        });
        let (programs, fixtures) = (programs?, fixtures?);
        let warmfork = if full { cargo::build_warmfork()? } else { programs.path("warmfork")? };
        // This compiles the wasm payload, which no test's time limit allows for.
        let data_dir = tempfile::tempdir()?;
        let mut first_use = Command::new(&warmfork);
        first_use.args(["run", "--min-isolation", "process", "--rung", "wasm", "-c", "pass"]);
        first_use.arg("--data-dir").arg(data_dir.path()).succeed()?;
        Ok(Self {
            warmfork,
            guest_suite: programs.path("guests")?,
            clients: tools::clients_dir(),
            size: if full { "full" } else { "small" },
            fixtures,
        })
    }

    pub fn has_s3_server(&self) -> bool {
        self.fixtures.minio.is_some()
    }

    pub fn test_without_guests(&self, filter: Option<&str>) -> Result<()> {
        self.run_here(
            cargo::on_tested_packages("test")
                .args(["--no-fail-fast", "--"])
                .args((!self.has_s3_server()).then_some("--skip=on_s3"))
                .args(filter.into_iter().flat_map(|list| list.split(','))),
        )
    }

    pub fn test_guests_here(&self, filter: Option<&str>) -> Result<()> {
        self.run_here(Command::new(&self.guest_suite).args(filter).current_dir(suite_dir()))
    }

    pub fn test_guests_in_lab(&self, hardware: Hardware, filter: Option<&str>) -> Result<()> {
        let mut lab = Lab::new(hardware)?;
        let (warmfork, suite) = (lab.copy(&self.warmfork)?, lab.copy(&self.guest_suite)?);
        self.fixtures.extra_images.iter().for_each(|image| lab.add_image(image));
        lab.copy(&self.fixtures.registry)?;
        let etcd = lab.copy(&self.fixtures.etcd)?;
        lab.cd(&suite_dir());
        lab.env("WARMFORK_BIN", warmfork);
        lab.env("WARMFORK_TEST_SIZE", self.size);
        lab.env("WARMFORK_TEST_CLIENTS", &self.clients);
        lab.env("WARMFORK_TEST_IMAGES", &self.fixtures.oci_layout);
        lab.env("WARMFORK_TEST_ETCD", etcd);
        lab.env("WARMFORK_TEST_DIR", "/scratch");
        lab.env("WARMFORK_TEST_XFS_DIR", "/scratch-xfs");
        let command: Vec<_> = [suite].into_iter().chain(filter.map(PathBuf::from)).collect();
        let code = lab.run(&command)?;
        ensure!(code == 0, "the suite exited with status {code}");
        Ok(())
    }

    fn run_here(&self, suite: &mut Command) -> Result<()> {
        // On a disk, unlike some /tmp, and where a test that drops to another user can reach it.
        let scratch = tempfile::Builder::new()
            .prefix("warmfork-test-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir_in("/var/tmp")?;
        suite.env("WARMFORK_BIN", &self.warmfork);
        suite.env("WARMFORK_TEST_SIZE", self.size);
        suite.env("WARMFORK_TEST_CLIENTS", &self.clients);
        suite.env("WARMFORK_TEST_IMAGES", &self.fixtures.oci_layout);
        suite.env("WARMFORK_TEST_DIR", scratch.path());
        suite.env("WARMFORK_TEST_ETCD", &self.fixtures.etcd);
        suite.envs(self.fixtures.minio.iter().map(|minio| ("WARMFORK_TEST_MINIO", minio)));
        let path = env::var_os("PATH").unwrap_or_default();
        let folders =
            env::split_paths(&path).chain(self.fixtures.registry.parent().map(PathBuf::from));
        suite.env("PATH", env::join_paths(folders)?).succeed()
    }
}

pub fn build_tests_without_guests() -> Result<()> {
    cargo::on_tested_packages("test").arg("--no-run").succeed()
}

/// Where `cargo test` would run it.
fn suite_dir() -> PathBuf {
    cargo::workspace().join("tests")
}
