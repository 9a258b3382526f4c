//! A guest of our own monitor, from one controller to the next.

use std::io;

use serde::{Deserialize, Serialize};
use warmfork_control::builtin::Command;
use warmfork_layers::Stack;

use super::judge;
use super::vm::BuiltinVm;
use crate::error::During;
use crate::jail::{AsyncChannel, KeptJail};
use crate::overlays::Overlays;
use crate::pager::KeptPager;
use crate::{Adoption, Error, Parcel, Place};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Kept {
    jail: KeptJail,
    monitor: Place,
    pager: Option<KeptPager>,
    overlays: Vec<Place>,
}

impl Kept {
    pub(super) fn of(vm: &BuiltinVm, files: &mut Parcel) -> io::Result<Self> {
        Ok(Self {
            jail: vm.jail.keep(files)?,
            monitor: files.add(&*vm.monitor)?,
            pager: vm.pager.as_ref().map(|pager| pager.keep(files)).transpose()?,
            overlays: vm.overlays.keep(files)?,
        })
    }

    pub async fn adopt(
        self,
        files: &Parcel,
        adoption: &Adoption,
        disk: &Stack,
    ) -> Result<BuiltinVm, Error> {
        let open = || {
            let overlays = Overlays::adopt(&adoption.jailer, disk.size(), &self.overlays, files)?;
            let channel = AsyncChannel::new(files.copy(self.monitor)?)?;
            io::Result::Ok(BuiltinVm::new(self.jail.adopt(files, judge)?, channel, overlays))
        };
        let mut vm = open().during("adopting the VM")?;
        vm.jail.start(vm.monitor.catch_up(Command::Mark)).await?;
        if let Some(pager) = self.pager {
            let pager = vm.jail.start(pager.adopt(files, adoption.patience)).await?;
            pager.attach(&mut vm.jail);
            vm.pager = Some(pager);
        }
        Ok(vm)
    }
}
