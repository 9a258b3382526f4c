//! A Firecracker that waits in its jail, with a snapshot's files.
//!
//! It loads them only at its start, since a guest's clocks run from the load even if it is paused.

use std::os::fd::AsFd;
use std::sync::Arc;

use async_trait::async_trait;
use serde_json::json;
use tokio::net::{UnixListener, UnixStream};
use warmfork_control::launcher::{MEMORY_FILE, STATE_FILE};

use super::vm::FirecrackerVm;
use super::{PAGES_SOCKET, api, handshake, in_jail};
use crate::error::During;
use crate::jail::{Jail, Jailer};
use crate::{Error, Pager, Prepared, Restore, Vm};

pub(super) struct Unloaded {
    pub vm: FirecrackerVm,
    pub api: UnixStream,
    pub paging: Option<Paging>,
}

/// What the server of its pages is started from.
pub(super) struct Paging {
    pub listener: UnixListener,
    pub jailer: Arc<Jailer>,
    pub name: String,
    pub restore: Restore,
}

#[async_trait]
impl Prepared for Unloaded {
    fn jail(&mut self) -> &mut Jail {
        &mut self.vm.jail
    }

    async fn start(self: Box<Self>) -> Result<Box<dyn Vm>, Error> {
        let Self { mut vm, api, paging } = *self;
        let Some(Paging { listener, jailer, name, restore }) = paging else {
            vm.jail.start(load(api, "File", MEMORY_FILE.into())).await?;
            return Ok(Box::new(vm));
        };
        let start_pager = async {
            let received = handshake::receive(listener).await;
            let (regions, faults) = received.during("receiving the userfaultfd")?;
            let pager = Pager::start(&jailer, &name, regions, faults.as_fd(), &restore).await?;
            // The load itself touches the memory.
            vm.jail.depend_on_jail(Pager::NAME, pager.jail());
            Ok(pager)
        };
        let both =
            async { tokio::try_join!(load(api, "Uffd", in_jail(PAGES_SOCKET)), start_pager) };
        let ((), pager) = vm.jail.start(both).await?;
        pager.attach(&mut vm.jail);
        vm.pager = Some(pager);
        Ok(Box::new(vm))
    }
}

async fn load(mut socket: UnixStream, kind: &str, path: String) -> Result<(), Error> {
    let body = json!({
        "snapshot_path": STATE_FILE,
        "mem_backend": {"backend_type": kind, "backend_path": path},
        "track_dirty_pages": true,
        "resume_vm": true,
    });
    api::call(&mut socket, "start the guest", "PUT", "/snapshot/load", &body).await
}
