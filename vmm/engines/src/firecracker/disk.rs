//! A Firecracker guest's disk: served over FUSE, or where that is missing, a plain copy.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use serde::{Deserialize, Serialize};
use tokio::net::UnixStream;
use warmfork_control::Channel;
use warmfork_control::launcher::DISK_FILE;
use warmfork_control::servers::DiskCommand;
use warmfork_layers::{FlatDisk, Runs, Stack};

use super::folder::Folder;
use crate::engine::blocking;
use crate::error::{During, Error};
use crate::jail::{AsyncChannel, Caller, Jailer};
use crate::overlays::Overlays;
use crate::{Parcel, Place};

const SAVING: &str = "saving the disk";

pub(super) enum Disk {
    /// With our ends of its server's control channel and lifeline.
    Served(Overlays, Caller, Arc<UnixStream>),
    Flat(Arc<Mutex<FlatDisk>>, Arc<Jailer>),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct KeptDisk {
    overlays: Vec<Place>,
    control: Place,
    lifeline: Place,
}

/// What a disk server is started with.
pub(super) struct Server {
    far_lifeline: OwnedFd,
    far_control: Channel,
    overlay: Arc<File>,
}

impl Server {
    pub fn descriptors<'a>(&'a self, base: &'a Stack) -> impl Iterator<Item = BorrowedFd<'a>> {
        let own = [self.far_lifeline.as_fd(), self.far_control.as_fd(), self.overlay.as_fd()];
        own.into_iter().chain(base.descriptors())
    }
}

impl Disk {
    pub async fn create(
        jailer: &Arc<Jailer>,
        folder: &Folder,
        base: &Stack,
    ) -> Result<(Self, Option<Server>), Error> {
        if jailer.confinement().fuse.is_some() {
            let live = folder.create_file(DISK_FILE).during("copying the disk")?;
            let (base, scratch) = (base.clone(), jailer.scratch_file()?);
            let flat = blocking(move || FlatDisk::create(live, base, scratch)).await;
            return Ok((
                Self::Flat(Arc::new(flat.during("copying the disk")?.into()), jailer.clone()),
                None,
            ));
        }
        let (overlays, overlay) = Overlays::create(jailer, base.size())?;
        let connect = || {
            let (near, far) = std::os::unix::net::UnixStream::pair()?;
            near.set_nonblocking(true)?;
            let ((control, far_control), lifeline) =
                (AsyncChannel::pair()?, UnixStream::from_std(near)?);
            io::Result::Ok((
                Self::Served(overlays, Caller::new(control), lifeline.into()),
                Some(Server { far_lifeline: far.into(), far_control, overlay }),
            ))
        };
        connect().during("making a channel")
    }

    pub fn keep(&self, files: &mut Parcel) -> io::Result<Option<KeptDisk>> {
        let Self::Served(overlays, control, lifeline) = self else { return Ok(None) };
        let (control, lifeline) = (files.add(control)?, files.add(lifeline)?);
        Ok(Some(KeptDisk { overlays: overlays.keep(files)?, control, lifeline }))
    }

    pub fn adopt(
        kept: Option<KeptDisk>,
        files: &Parcel,
        jailer: &Arc<Jailer>,
        folder: &Folder,
        base: Stack,
    ) -> io::Result<Self> {
        let Some(kept) = kept else {
            let flat = FlatDisk::resume(folder.read_file(DISK_FILE)?, base);
            return Ok(Self::Flat(Arc::new(flat.into()), jailer.clone()));
        };
        Ok(Self::Served(
            Overlays::adopt(jailer, base.size(), &kept.overlays, files)?,
            Caller::new(AsyncChannel::new(files.copy(kept.control)?)?),
            UnixStream::from_std(files.copy(kept.lifeline)?)?.into(),
        ))
    }

    /// The file that [`Self::hold`] needs, made ahead of the pause.
    pub fn prepare(&self) -> Result<Arc<File>, Error> {
        match self {
            Self::Served(overlays, ..) => overlays.next(),
            Self::Flat(_, jailer) => jailer.scratch_file().map(Arc::new),
        }
    }

    /// Keeps the disk of a paused guest as it is now.
    pub async fn hold(&self, file: Arc<File>) -> Result<(), Error> {
        match self {
            Self::Served(_, server, _) => server
                .call::<()>("switch overlays", &DiskCommand::Switch, &[file.as_fd()])
                .await
                .map(drop),
            Self::Flat(flat, _) => with_flat(flat, move |flat| flat.hold(file.try_clone()?)).await,
        }
    }

    pub async fn export(&self, target: &Arc<File>) -> Result<Runs, Error> {
        match (self, target.clone()) {
            (Self::Served(overlays, ..), _) => overlays.export(target).await,
            (Self::Flat(flat, _), target) => {
                with_flat(flat, move |flat| flat.export(&target)).await
            }
        }
    }

    pub async fn commit(&self, base: Stack) -> Result<(), Error> {
        match self {
            Self::Served(overlays, server, _) => {
                let files: Vec<_> = base.descriptors().collect();
                server.call::<()>("rebase the disk", &DiskCommand::Rebase, &files).await?;
                overlays.commit();
            }
            Self::Flat(flat, _) => flat.lock().unwrap_or_else(PoisonError::into_inner).rebase(base),
        }
        Ok(())
    }
}

async fn with_flat<T: Send + 'static>(
    flat: &Arc<Mutex<FlatDisk>>,
    work: impl FnOnce(&mut FlatDisk) -> io::Result<T> + Send + 'static,
) -> Result<T, Error> {
    let flat = flat.clone();
    let work = move || work(&mut flat.lock().unwrap_or_else(PoisonError::into_inner));
    blocking(work).await.during(SAVING)
}
