//! A Firecracker that waits in its jail, with a snapshot's files.
//!
//! It loads them only at its start, since a guest's clocks run from the load even if it is paused.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use async_trait::async_trait;
use serde_json::json;
use tokio::net::{UnixListener, UnixStream};
use warmfork_control::builtin::{Pages, Prefault};
use warmfork_control::launcher::{MEMORY_FILE, STATE_FILE};

use super::vm::FirecrackerVm;
use super::{PAGES_SOCKET, api, handshake, in_jail, prefault};
use crate::engine::blocking;
use crate::error::During;
use crate::habits::Watch;
use crate::jail::{Jail, Jailer};
use crate::{Error, Habits, Need, Pager, Prepared, Restore, Vm};

const START: &str = "start the guest";

pub(super) struct Unloaded {
    pub vm: FirecrackerVm,
    pub api: UnixStream,
    pub paging: Option<Paging>,
    pub habits: Option<Arc<Habits>>,
    pub need: Need,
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
        let Self { mut vm, mut api, paging, habits, need } = *self;
        let Some(Paging { listener, jailer, name, restore }) = paging else {
            let pid = vm.jail.pid();
            match habits.map(|habits| (habits.next(need), habits)) {
                Some((Prefault::Map { written, .. }, _)) => {
                    vm.jail.start(load(&mut api, "File", MEMORY_FILE.into(), false)).await?;
                    vm.restored_at = Some(Instant::now());
                    vm.jail.start(copy_and_resume(&mut api, pid, written)).await?;
                }
                lesson => {
                    vm.jail.start(load(&mut api, "File", MEMORY_FILE.into(), true)).await?;
                    if let Some((Prefault::Watched, habits)) = lesson {
                        let watch = |regions| Watch::new(habits, pid, regions).of_writes_only();
                        vm.watch = prefault::regions(pid).ok().map(watch);
                    }
                }
            }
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
        let both = async {
            tokio::try_join!(load(&mut api, "Uffd", in_jail(PAGES_SOCKET), true), start_pager)
        };
        let ((), pager) = vm.jail.start(both).await?;
        pager.attach(&mut vm.jail);
        vm.pager = Some(pager);
        Ok(Box::new(vm))
    }
}

async fn copy_and_resume(api: &mut UnixStream, pid: u32, written: Pages) -> Result<(), Error> {
    let copy = move || prefault::copy(pid, &prefault::regions(pid)?, &written);
    if let Err(error) = blocking(copy).await {
        tracing::debug!("no pages were copied ahead: {error}");
    }
    api::call(api, START, "PATCH", "/vm", &json!({"state": "Resumed"})).await
}

async fn load(api: &mut UnixStream, kind: &str, path: String, resumes: bool) -> Result<(), Error> {
    let body = json!({
        "snapshot_path": STATE_FILE,
        "mem_backend": {"backend_type": kind, "backend_path": path},
        "track_dirty_pages": true,
        "resume_vm": resumes,
    });
    api::call(api, START, "PUT", "/snapshot/load", &body).await
}
