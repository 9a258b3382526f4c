//! What works on this host, why the rest does not, and the fix.

use warmfork_net::Networks;
use warmfork_rootfs::Cache;
use warmfork_vmm::jail::Weakness;
use warmfork_vmm::kvm::Kvm;

use crate::microvm::{MicroVmHost, find_firecracker, no_policy_warning};
use crate::{
    Config, Controller, Engine, Isolation, Ladder, SnapshotInfo, SnapshotStatus, Snapshots,
    blocking, controller,
};

/// One finding of [`doctor`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Check {
    /// What was checked.
    pub name: &'static str,
    /// How it stands.
    pub status: CheckStatus,
    /// What was found.
    pub detail: String,
    /// What to do about it.
    pub remediation: Option<String>,
    /// For `warm_fork`, how each rung stands.
    pub data: Option<Ladder>,
}

/// How a [`Check`] stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum CheckStatus {
    /// It works.
    Ok,
    /// Sandboxes run, but something is weaker or missing.
    Warn,
    /// Sandboxes cannot run.
    Error,
}

impl Check {
    fn ok(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, status: CheckStatus::Ok, detail: detail.into(), remediation: None, data: None }
    }

    /// From a message that may end in its fix.
    fn failed(name: &'static str, status: CheckStatus, message: &str) -> Self {
        let (detail, fix) = message.split_once(". Fix: ").unzip();
        Self {
            name,
            status,
            detail: detail.unwrap_or(message).into(),
            remediation: fix.map(Into::into),
            data: None,
        }
    }

    fn of_jail(name: &'static str, weakness: &Option<Weakness>, strength: &str) -> Self {
        weakness.clone().map_or(Self::ok(name, strength), |Weakness { detail, fix }| Self {
            name,
            status: CheckStatus::Warn,
            detail,
            remediation: Some(fix.into()),
            data: None,
        })
    }
}

/// Tries each thing that a sandbox needs, as the user who calls it. It starts no guest.
pub async fn doctor(config: &Config) -> Vec<Check> {
    let mut checks = vec![check_data_dir(config).await, check_kvm(config).await];
    if checks[0].status != CheckStatus::Error && checks[1].status == CheckStatus::Ok {
        checks.extend(check_jail(config).await);
    }
    checks.extend([check_rungs(config).await, check_network().await]);
    let config = config.clone();
    checks.push(Check::ok(
        "floor",
        format!("no sandbox runs below {} isolation", controller::floor(&config)),
    ));
    checks.extend(blocking(move || [check_firecracker(&config), check_image(&config)]).await);
    checks
}

async fn check_data_dir(config: &Config) -> Check {
    let path = config.data_dir.display();
    let listing = async { Snapshots::open(config).await?.list().await }.await;
    match (listing, tempfile::tempfile_in(&config.data_dir)) {
        (Err(error), _) => Check::failed("data_dir", CheckStatus::Error, &error.to_string()),
        (_, Err(error)) => {
            let message =
                format!("cannot write to {path}: {error}. Fix: grant access, or use --data-dir");
            Check::failed("data_dir", CheckStatus::Error, &message)
        }
        (Ok(snapshots), Ok(_)) => {
            match snapshots.iter().find(|it| it.status != SnapshotStatus::Ready) {
                Some(SnapshotInfo { tag, status: SnapshotStatus::Failed(damage), .. }) => {
                    let message =
                        format!("{damage}. Fix: `warmfork rmi {tag}`, and build it again");
                    Check::failed("data_dir", CheckStatus::Warn, &message)
                }
                _ => Check::ok("data_dir", format!("{path}, snapshots: {}", snapshots.len())),
            }
        }
    }
}

async fn check_network() -> Check {
    let overlaps = Networks::overlaps().join(", and ");
    match Networks::check().await {
        Err(error) => Check::failed("network", CheckStatus::Warn, &error.to_string()),
        Ok(()) if overlaps.is_empty() => Check::ok("network", "sandboxes can be given one"),
        Ok(()) => {
            let message = format!(
                "the guests' subnet, 10.42.0.0/24, overlaps {overlaps}. The host is not changed, but \
                 no sandbox can reach an address in it. Fix: serve what they need at another address"
            );
            Check::failed("network", CheckStatus::Warn, &message)
        }
    }
}

async fn check_rungs(config: &Config) -> Check {
    let controller = match Controller::open(config.clone()).await {
        Ok(controller) => controller,
        Err(error) => return Check::failed("warm_fork", CheckStatus::Error, &error.to_string()),
    };
    let ladder = controller.ladder().await;
    controller.shut_down().await;
    let check = match ladder.warm_rungs.is_empty() {
        true => {
            let message = format!("{}. Fix: see each rung's reason", ladder.summary());
            Check::failed("warm_fork", CheckStatus::Warn, &message)
        }
        false => Check::ok("warm_fork", ladder.summary()),
    };
    Check { data: Some(ladder), ..check }
}

async fn check_kvm(config: &Config) -> Check {
    let is_needed = controller::floor(config) == Isolation::MicroVm;
    let status = if is_needed { CheckStatus::Error } else { CheckStatus::Warn };
    match blocking(Kvm::open).await {
        Ok(kvm) => Check::ok("kvm", format!("usable, on {}", kvm.cpu.vendor)),
        Err(error) => Check::failed("kvm", status, &error.to_string()),
    }
}

async fn check_jail(config: &Config) -> Vec<Check> {
    let host = match MicroVmHost::start(config).await {
        Ok(host) => host,
        Err(error) => {
            return vec![Check::failed("namespaces", CheckStatus::Error, &error.to_string())];
        }
    };
    let jail = host.jailer.confinement();
    let checks = vec![
        Check::of_jail(
            "namespaces",
            &jail.namespaces,
            "each monitor has its own, and sees only its own files",
        ),
        Check::of_jail("own_uid", &jail.own_uid, "each monitor has its own"),
        Check::of_jail("cgroup", &jail.cgroup, "each monitor has its own, with a memory limit"),
        Check::of_jail(
            "fuse",
            &jail.fuse,
            "Firecracker's disks and layers are copied on no filesystem",
        ),
        Check::of_jail(
            "userfaultfd",
            &warmfork_vmm::userfaultfd_weakness(),
            "compressed memory is fetched page by page",
        ),
        Check::ok("engine", format!("new snapshots use {}", host.choose_engine(None).await)),
    ];
    host.jailer.shut_down().await;
    checks
}

fn check_firecracker(config: &Config) -> Check {
    let is_needed = config.engine == Some(Engine::Firecracker);
    match find_firecracker(config) {
        Ok(binary) if binary.has_seccomp_policy => {
            Check::ok("firecracker", format!("{} at {}", binary.version(), binary.path.display()))
        }
        Ok(binary) => Check::failed("firecracker", CheckStatus::Warn, &no_policy_warning(&binary)),
        Err(error) => {
            let status = if is_needed { CheckStatus::Error } else { CheckStatus::Warn };
            Check::failed("firecracker", status, &error.to_string())
        }
    }
}

fn check_image(config: &Config) -> Check {
    let status = Cache::at(config.cache_dir.clone()).status();
    let is_cached = status.image_cached && status.kernel_cached;
    let (names, fixes): (Vec<_>, Vec<_>) = status
        .missing_tools
        .iter()
        .map(|tool| (tool.name.to_string(), tool.fix.to_string()))
        .unzip();
    let path = config.cache_dir.display();
    match (is_cached, names.is_empty()) {
        (true, true) => Check::ok("default_image", format!("cached in {path}")),
        (false, true) => Check::ok("default_image", format!("will be made in {path} on first use")),
        (_, false) => Check {
            name: "default_image",
            status: if is_cached { CheckStatus::Warn } else { CheckStatus::Error },
            detail: format!("making an image needs {}", names.join(", ")),
            remediation: Some(fixes.join("; ")),
            data: None,
        },
    }
}
