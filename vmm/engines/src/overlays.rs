//! The controller's side of a guest's overlays.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use warmfork_layers::{Overlay, Runs};

use crate::engine::blocking;
use crate::error::{During, Error};
use crate::jail::Jailer;
use crate::{Parcel, Place};

pub(crate) struct Overlays {
    jailer: Arc<Jailer>,
    disk_bytes: u64,
    /// Oldest first. The guest writes to the last, or will once it is told of it.
    files: Mutex<Vec<Arc<File>>>,
    /// Whether it has yet to be told of the last.
    is_prepared: AtomicBool,
}

impl Overlays {
    /// Also gives the first overlay.
    pub fn create(jailer: &Arc<Jailer>, disk_bytes: u64) -> Result<(Self, Arc<File>), Error> {
        let overlays = Self::of(jailer, disk_bytes, Vec::new());
        overlays.next().map(|first| (overlays, first))
    }

    pub fn adopt(
        jailer: &Arc<Jailer>,
        disk_bytes: u64,
        places: &[Place],
        files: &Parcel,
    ) -> io::Result<Self> {
        let files = places.iter().map(|place| files.copy(*place).map(Arc::<File>::new));
        Ok(Self::of(jailer, disk_bytes, files.collect::<Result<_, _>>()?))
    }

    fn of(jailer: &Arc<Jailer>, disk_bytes: u64, files: Vec<Arc<File>>) -> Self {
        Self { jailer: jailer.clone(), disk_bytes, files: files.into(), is_prepared: false.into() }
    }

    pub fn keep(&self, files: &mut Parcel) -> io::Result<Vec<Place>> {
        self.files().iter().map(|file| files.add(file)).collect()
    }

    /// Makes the next ahead, so that it can be kept before anything is written to it.
    pub fn prepare(&self) -> Result<(), Error> {
        if !self.is_prepared.load(Ordering::Relaxed) {
            let file = self.jailer.scratch_file()?;
            Overlay::create(&file, self.disk_bytes).during("making an overlay")?;
            self.files().push(file.into());
            self.is_prepared.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// An overlay to switch to. If the switch is never made, it stays empty and does no harm.
    pub fn next(&self) -> Result<Arc<File>, Error> {
        self.prepare()?;
        self.is_prepared.store(false, Ordering::Relaxed);
        Ok(self.files().last().expect("one was prepared").clone())
    }

    /// Copies what was written before the last switch.
    pub async fn export(&self, target: &Arc<File>) -> Result<Runs, Error> {
        let (mut files, disk_bytes, target) =
            (self.files().clone(), self.disk_bytes, target.clone());
        files.pop();
        let add = move |all: Runs, file: &Arc<File>| {
            Overlay::export(file, disk_bytes, &target).map(|runs| all.union(&runs))
        };
        blocking(move || files.iter().try_fold(Runs::default(), add))
            .await
            .during("saving the disk")
    }

    /// Copies what failed captures left. While that fails too, no more overlays pile up.
    pub async fn export_leftovers(&self, target: &Arc<File>) -> Result<(), Error> {
        let has_any = self.files().len() > 1;
        if has_any { self.export(target).await.map(drop) } else { Ok(()) }
    }

    pub fn commit(&self) {
        let mut files = self.files();
        let exported = files.len() - 1;
        files.drain(..exported);
    }

    pub fn jailer(&self) -> &Jailer {
        &self.jailer
    }

    fn files(&self) -> MutexGuard<'_, Vec<Arc<File>>> {
        self.files.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
