//! A guest of Firecracker, from one controller to the next.

use std::collections::hash_map::Entry;
use std::io;
use std::sync::{Arc, PoisonError};

use serde::{Deserialize, Serialize};
use warmfork_control::servers::DiskCommand;
use warmfork_layers::Stack;

use super::disk::{Disk, KeptDisk};
use super::folder::Folder;
use super::judge;
use super::vm::FirecrackerVm;
use crate::error::During;
use crate::jail::{KeptJail, Verdict};
use crate::memory::MemoryFile;
use crate::pager::KeptPager;
use crate::{Adoption, Error, Parcel, Place};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Kept {
    jail: KeptJail,
    folder: Place,
    /// `None` where the disk is a plain file in the folder.
    disk: Option<KeptDisk>,
    pager: Option<KeptPager>,
    memory_server: Option<KeptJail>,
}

impl Kept {
    pub(super) fn of(vm: &FirecrackerVm, files: &mut Parcel) -> io::Result<Self> {
        let memory_server = vm.memory_file.as_ref().and_then(|file| file.server());
        Ok(Self {
            jail: vm.jail.keep(files)?,
            folder: files.add(&vm.folder)?,
            disk: vm.disk.keep(files)?,
            pager: vm.pager.as_ref().map(|pager| pager.keep(files)).transpose()?,
            memory_server: memory_server.map(|server| server.keep(files)).transpose()?,
        })
    }

    pub async fn adopt(
        self,
        files: &Parcel,
        adoption: &Adoption,
        base: Stack,
    ) -> Result<FirecrackerVm, Error> {
        let jail = self.jail.adopt(files, judge).during("adopting the VM")?;
        let open = async {
            let folder = Folder::borrow(files.copy(self.folder)?);
            let disk = Disk::adopt(self.disk, files, &adoption.jailer, &folder, base)?;
            let server = self.memory_server.map(|server| adopt_server(server, files, adoption));
            io::Result::Ok((folder, disk, server.transpose()?))
        };
        let (folder, disk, server) =
            jail.start(async { open.await.during("adopting the VM") }).await?;
        let mut vm = FirecrackerVm::new(jail, folder, disk);
        vm.depend_on_memory(server);
        if let Some(pager) = self.pager {
            let pager = vm.jail.start(pager.adopt(files, adoption.patience)).await?;
            pager.attach(&mut vm.jail);
            vm.pager = Some(pager);
        }
        if let Disk::Served(_, server, _) = &vm.disk {
            vm.jail.start(server.catch_up(DiskCommand::Mark)).await?;
        }
        vm.jail.start(vm.recover()).await.map(|()| vm)
    }
}

fn adopt_server(
    kept: KeptJail,
    files: &Parcel,
    adoption: &Adoption,
) -> io::Result<Arc<MemoryFile>> {
    let mut servers = adoption.memory_servers.lock().unwrap_or_else(PoisonError::into_inner);
    Ok(match servers.entry(kept.pid) {
        Entry::Occupied(known) => known.get().clone(),
        Entry::Vacant(place) => {
            // No new jail is shown it, so it needs no path.
            let server = MemoryFile::Served(kept.adopt(files, |_| Verdict::Failed)?, "".into());
            place.insert(server.into()).clone()
        }
    })
}
