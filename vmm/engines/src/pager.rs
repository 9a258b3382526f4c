//! The process that supplies a guest's pages through userfaultfd.
//!
//! A guest whose pages stop coming would freeze for ever, so it is ended, with the reason.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use warmfork_control::launcher::Program;
use warmfork_control::servers::{PageCommand, Region};
use warmfork_layers::Runs;

use crate::error::{During, Error};
use crate::jail::{AsyncChannel, Caller, Jail, Jailer, KeptJail, Verdict, Weakness};
use crate::{Parcel, Place, Restore};

const DEVICE: &str = "/dev/userfaultfd";
const UNPRIVILEGED_SETTING: &str = "/proc/sys/vm/unprivileged_userfaultfd";

/// Dropping it ends the process.
pub struct Pager(Arc<Server>);

struct Server {
    jail: Jail,
    control: Caller,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct KeptPager {
    jail: KeptJail,
    control: Place,
}

impl KeptPager {
    pub async fn adopt(self, files: &Parcel, patience: Duration) -> Result<Pager, Error> {
        let open = || {
            let control = Caller::new(AsyncChannel::new(files.copy(self.control)?)?);
            io::Result::Ok(Server { jail: self.jail.adopt(files, |_| Verdict::Failed)?, control })
        };
        let server = Arc::new(open().during("adopting the page-fault handler")?);
        server.jail.start(server.control.catch_up(PageCommand::Mark)).await?;
        tokio::spawn(watch(Arc::downgrade(&server), patience));
        Ok(Pager(server))
    }
}

impl Pager {
    pub(crate) const NAME: &str = "page-fault handler";

    /// Returns once the working set is in place.
    pub(crate) async fn start(
        jailer: &Jailer,
        vm_name: &str,
        regions: Vec<Region>,
        faults: BorrowedFd<'_>,
        restore: &Restore,
    ) -> Result<Self, Error> {
        let (control, far) = AsyncChannel::pair().during("making a channel")?;
        let files = [far.as_fd(), faults].into_iter().chain(restore.memory.stack.descriptors());
        let files: Vec<_> = files.chain(restore.working_set.iter().map(AsFd::as_fd)).collect();
        let (name, program) = (format!("pages-{vm_name}"), Program::PageServer { regions });
        let jail = jailer.launch_server(name, program, &files).await?;
        drop(far);
        let server = Arc::new(Server { jail, control: Caller::new(control) });
        server.jail.start(server.ask(PageCommand::Ping)).await?;
        tokio::spawn(watch(Arc::downgrade(&server), restore.patience));
        Ok(Self(server))
    }

    pub(crate) fn keep(&self, files: &mut Parcel) -> io::Result<KeptPager> {
        Ok(KeptPager { jail: self.0.jail.keep(files)?, control: files.add(&self.0.control)? })
    }

    /// Ties its life and its VM's together.
    pub(crate) fn attach(&self, vm: &mut Jail) {
        vm.depend_on_jail(Self::NAME, self.jail());
        vm.outlive(self.jail());
    }

    pub(crate) fn jail(&self) -> &Jail {
        &self.0.jail
    }

    /// The first pages that the guest had to wait for. It fails if the process is gone.
    pub async fn touched(&self) -> Result<Runs, Error> {
        let pages = self.0.ask(PageCommand::Touched).await?;
        Ok(Runs::of_blocks(pages.into_iter().map(u64::from)))
    }
}

impl Server {
    async fn ask(&self, command: PageCommand) -> Result<Vec<u32>, Error> {
        Ok(self.control.call("ask the page-fault handler", &command, &[]).await?.0)
    }
}

async fn watch(server: std::sync::Weak<Server>, patience: Duration) {
    loop {
        tokio::time::sleep(patience / 5).await;
        let Some(server) = server.upgrade().filter(|it| it.jail.stop().is_none()) else { return };
        if tokio::time::timeout(patience, server.ask(PageCommand::Ping)).await.is_err() {
            return server.jail.kill_as_lost("it no longer answered");
        }
    }
}

pub(crate) fn open_userfaultfd_device() -> Option<File> {
    File::options().read(true).write(true).open(DEVICE).ok()
}

/// Why a jailed monitor cannot use userfaultfd here, if it cannot.
pub fn userfaultfd_weakness() -> Option<Weakness> {
    let is_for_all =
        || std::fs::read_to_string(UNPRIVILEGED_SETTING).is_ok_and(|it| it.trim() == "1");
    (open_userfaultfd_device().is_none() && !is_for_all()).then(|| Weakness {
        detail: "userfaultfd is denied, so compressed memory is unpacked once, and then mapped"
            .into(),
        fix: "`sudo warmfork setup host`, or before Linux 6.1 `sudo sysctl vm.unprivileged_userfaultfd=1`",
    })
}
