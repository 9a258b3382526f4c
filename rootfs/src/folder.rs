//! An ext4 image as a folder, for sandboxes that share the host's kernel. A plain user cannot mount
//! ext4, and nobody should have the host's kernel parse an image, so it is read here.

use std::ffi::OsStr;
use std::fs::{self, File, FileTimes, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use ext4_view::{Ext4, Metadata};

use crate::error::{During, Error};
use crate::{Cache, Progress};

/// A sandbox mounts over these or writes in them, so each is a plain folder whatever the image has.
const MOUNT_POINTS: [(&str, u32); 4] =
    [("dev", 0o755), ("etc", 0o755), ("proc", 0o755), ("tmp", 0o1777)];
/// A damaged image can hold a folder within itself.
const MAX_DEPTH: usize = 256;

impl Cache {
    /// The files of `image`, whose content `digest` names. All belong to `owner`, or else to this
    /// user. Devices, pipes, setuid bits and extended attributes are left out.
    pub fn image_folder(
        &self,
        (image, digest): (File, &str),
        owner: Option<u32>,
        progress: Progress,
    ) -> Result<PathBuf, Error> {
        // An image's own modes would let other users read it, or write to its `/tmp`.
        let shelf = self.dir().join("folders");
        fs::create_dir_all(self.dir()).during("create", self.dir())?;
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&shelf)
            .during("create", &shelf)?;
        let user = owner.unwrap_or(rustix::process::geteuid().as_raw());
        self.entry(&format!("folders/{digest:.32}-{user}"), progress, |work| {
            progress("Unpacking the image; later runs reuse it");
            let root = work.join("root");
            let unreadable = |why: String| Error::BadRootFilesystem { path: digest.into(), why };
            let image =
                Ext4::load(Box::new(image)).map_err(|error| unreadable(error.to_string()))?;
            let unpacker = Unpacker { image, owner };
            unpacker
                .folder(ext4_view::Path::ROOT, &root, 0)
                .and_then(|()| unpacker.finish(&root))
                .during("unpack an image into", work)?;
            Ok(root)
        })
    }
}

struct Unpacker {
    image: Ext4,
    owner: Option<u32>,
}

impl Unpacker {
    /// Each path is made anew, and never opened again, so no link in the image is followed.
    fn folder(&self, source: ext4_view::Path, target: &Path, depth: usize) -> io::Result<()> {
        if depth > MAX_DEPTH {
            return Err(io::Error::other(format!("its folders are over {MAX_DEPTH} deep")));
        }
        fs::create_dir(target)?;
        for entry in self.image.read_dir(source)? {
            let entry = entry?;
            let (name, path, metadata) = (entry.file_name(), entry.path(), entry.metadata()?);
            let name = OsStr::from_bytes(name.as_ref());
            if Path::new(name).file_name() != Some(name) {
                continue;
            }
            let target = target.join(name);
            if metadata.is_dir() {
                self.folder(path.as_path(), &target, depth + 1)?;
                self.describe(&File::open(&target)?, &metadata, 0o700)?;
            } else if metadata.is_symlink() {
                symlink(OsStr::from_bytes(self.image.read_link(&path)?.as_ref()), &target)?;
            } else if metadata.file_type().is_regular_file() {
                let mut file = File::create_new(&target)?;
                io::copy(&mut self.image.open(&path)?, &mut file)?;
                self.describe(&file, &metadata, 0o600)?;
            } else {
                continue;
            }
            lchown(&target, self.owner, self.owner)?;
        }
        Ok(())
    }

    /// Root in a sandbox has no capabilities, so as the owner it gets what is `needed`.
    fn describe(&self, file: &File, metadata: &Metadata, needed: u32) -> io::Result<()> {
        // Python trusts a compiled module only if its source has the time that it recorded.
        let seconds = metadata.modified().seconds().try_into().unwrap_or(0);
        file.set_times(FileTimes::new().set_modified(UNIX_EPOCH + Duration::from_secs(seconds)))?;
        file.set_permissions(Permissions::from_mode(u32::from(metadata.mode()) & 0o1777 | needed))
    }

    fn finish(&self, root: &Path) -> io::Result<()> {
        for (name, mode) in MOUNT_POINTS.into_iter().chain([("", 0o755)]) {
            let path = root.join(name);
            if !fs::symlink_metadata(&path).is_ok_and(|found| found.is_dir()) {
                let _ = fs::remove_file(&path);
                fs::create_dir(&path)?;
            }
            fs::set_permissions(&path, Permissions::from_mode(mode))?;
            lchown(&path, self.owner, self.owner)?;
        }
        Ok(())
    }
}
