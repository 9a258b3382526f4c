//! A snapshot's memory, in the forms that its children need. Each is made once, and shared.

use std::fs::{File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tempfile::NamedTempFile;
use tokio::sync::{Mutex, OnceCell};
use warmfork_control::launcher::{MEMORY_FILE, Program};
use warmfork_layers::Stack;

use crate::engine::blocking;
use crate::error::{During, Error};
use crate::jail::{Jail, Jailer};
use crate::userfaultfd_weakness;

static SERVERS_STARTED: AtomicU64 = AtomicU64::new(0);

pub struct Memory {
    pub(crate) stack: Stack,
    path: Option<PathBuf>,
    unpacked: OnceCell<Stack>,
    file: Mutex<Option<Arc<MemoryFile>>>,
}

/// Memory as one file, which a jail can be shown.
pub(crate) enum MemoryFile {
    Stored(PathBuf),
    Served(Jail, PathBuf),
    Flattened(NamedTempFile),
}

impl Memory {
    /// `path` is that of its one plain layer, if it is no more than that, and if the path lasts.
    pub fn new(stack: Stack, path: Option<PathBuf>) -> Self {
        Self { stack, path, unpacked: OnceCell::new(), file: Mutex::default() }
    }

    /// Whether each child gets its pages through userfaultfd.
    pub fn is_paged(&self) -> bool {
        (self.stack.is_supplied() || !self.stack.map().is_plain())
            && userfaultfd_weakness().is_none()
    }

    /// Layers that can be mapped.
    pub(crate) async fn plain(&self, jailer: &Jailer) -> Result<&Stack, Error> {
        if self.stack.map().is_plain() && !self.stack.is_supplied() {
            return Ok(&self.stack);
        }
        let unpack = || async {
            // Opened again, so that no monitor can write to it.
            let file = File::open(self.flatten(jailer).await?.path());
            file.and_then(|file| Stack::flat(file.into())).during("unpacking the memory")
        };
        self.unpacked.get_or_try_init(unpack).await
    }

    pub(crate) async fn as_file(&self, jailer: &Jailer) -> Result<Arc<MemoryFile>, Error> {
        let mut slot = self.file.lock().await;
        let is_alive = |file: &Arc<MemoryFile>| file.server().and_then(Jail::stop).is_none();
        if let Some(file) = slot.clone().filter(is_alive) {
            return Ok(file);
        }
        let file = match (&self.path, &jailer.confinement().fuse) {
            (Some(path), _) => MemoryFile::Stored(path.clone()),
            (None, Some(_)) => MemoryFile::Flattened(self.flatten(jailer).await?),
            (None, None) => {
                let name = format!("memory-{}", SERVERS_STARTED.fetch_add(1, Ordering::Relaxed));
                let (path, files) = (Path::new(&name).join(MEMORY_FILE), self.stack.descriptors());
                let files: Vec<_> = files.collect();
                MemoryFile::Served(
                    jailer.launch_server(name, Program::MemoryServer, &files).await?,
                    path,
                )
            }
        };
        Ok(slot.insert(file.into()).clone())
    }

    async fn flatten(&self, jailer: &Jailer) -> Result<NamedTempFile, Error> {
        let (stack, folder) = (self.stack.clone(), jailer.directory_of(""));
        let flatten = move || {
            let file = NamedTempFile::with_prefix_in("memory-", folder)?;
            stack.flatten_into(file.as_file())?;
            file.as_file().set_permissions(Permissions::from_mode(0o444)).map(|()| file)
        };
        blocking(flatten).await.during("flattening the memory")
    }
}

impl MemoryFile {
    /// Absolute, or from the folder of all jails.
    pub fn path(&self) -> &Path {
        match self {
            Self::Stored(path) | Self::Served(_, path) => path,
            Self::Flattened(file) => file.path().file_name().unwrap_or_default().as_ref(),
        }
    }

    pub fn server(&self) -> Option<&Jail> {
        if let Self::Served(jail, _) = self { Some(jail) } else { None }
    }
}
