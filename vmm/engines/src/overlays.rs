//! The controller's side of a guest's overlays.

use std::fs::File;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use warmfork_layers::{Overlay, Runs};

use crate::engine::blocking;
use crate::error::{During, Error};
use crate::jail::Jailer;

pub(crate) struct Overlays {
    jailer: Arc<Jailer>,
    disk_bytes: u64,
    /// Oldest first. The guest writes to the last, or will once it is told of it.
    files: Mutex<Vec<Arc<File>>>,
}

impl Overlays {
    /// Also gives the first overlay.
    pub fn create(jailer: &Arc<Jailer>, disk_bytes: u64) -> Result<(Self, Arc<File>), Error> {
        let overlays = Self { jailer: jailer.clone(), disk_bytes, files: Mutex::default() };
        overlays.add().map(|first| (overlays, first))
    }

    /// An overlay to switch to. If the switch is never made, it stays empty and does no harm.
    pub fn add(&self) -> Result<Arc<File>, Error> {
        let file = Arc::new(self.jailer.scratch_file()?);
        Overlay::create(&file, self.disk_bytes).during("making an overlay")?;
        self.files().push(file.clone());
        Ok(file)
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
