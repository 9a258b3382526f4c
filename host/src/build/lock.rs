//! The turn to run one stage, among all the processes of a data folder.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tokio::sync::oneshot;

use crate::log::Log;
use crate::{Error, ErrorCode};

const FOLDER: &str = "builds";

pub(super) struct StageLock {
    path: PathBuf,
    _file: File,
}

impl StageLock {
    pub async fn take(data_dir: &Path, key: &str, log: &Log) -> Result<Self, Error> {
        let (folder, log, (sender, taken)) =
            (data_dir.join(FOLDER), log.clone(), oneshot::channel());
        let path = folder.join(key);
        // Not a thread of the runtime's, which would wait for it even if the build is given up.
        std::thread::spawn(move || sender.send(Self::wait(&folder, path, &log)));
        taken.await.map_err(io::Error::other).flatten().map_err(|error| {
            Error::new(
                ErrorCode::Internal,
                format!("cannot lock a build in {}: {error}", data_dir.display()),
            )
        })
    }

    fn wait(folder: &Path, path: PathBuf, log: &Log) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        for left in fs::read_dir(folder)?.flatten() {
            // What a killed build has left goes as its lock is dropped.
            if let Some(file) = File::open(left.path()).ok().filter(|file| file.try_lock().is_ok())
            {
                drop(Self::own(left.path(), file));
            }
        }
        loop {
            let file = File::options().create(true).append(true).open(&path)?;
            if file.try_lock().is_err() {
                log.say("waiting for an equal build");
                file.lock()?;
            }
            if let Some(lock) = Self::own(path.clone(), file) {
                return Ok(lock);
            }
        }
    }

    /// `None` if the last holder has removed it.
    fn own(path: PathBuf, file: File) -> Option<Self> {
        file.metadata().is_ok_and(|it| it.nlink() > 0).then(|| Self { path, _file: file })
    }
}

impl Drop for StageLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
