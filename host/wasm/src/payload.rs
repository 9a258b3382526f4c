//! The cache entry that holds the compiled component and its standard library.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use warmfork_rootfs::{Cache, Error, Progress};
use warmfork_snippet::Failure;
use wasmtime::Engine;
use wasmtime::component::Component;

use crate::stop::broken;
use crate::{componentize, engine};

const COMPILED: &str = "python.cwasm";
const LIBRARY: &str = "library";
const CHECKSUM: &str = "crc32";

pub struct Payload {
    pub component: Component,
    pub library: File,
}

/// Whether the payload is cached, or this host has what it takes to make it. It is cheap.
pub fn check(cache_dir: &Path) -> Result<(), Failure> {
    if cache_dir.join(entry_name(&engine::plain()?)?).exists() {
        return Ok(());
    }
    let nearest = cache_dir.ancestors().find(|dir| dir.exists()).unwrap_or(Path::new("."));
    if !nearest.is_dir() || rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK).is_err() {
        return Err(Failure::Broken(format!(
            "cannot keep the wasm payload in {}. Fix: set WARMFORK_CACHE_DIR to a writable folder",
            cache_dir.display()
        )));
    }
    componentize::host_python().map(drop)
}

pub fn is_cached(cache_dir: &Path) -> bool {
    let name = engine::plain().and_then(|engine| entry_name(&engine));
    name.is_ok_and(|name| cache_dir.join(name).exists())
}

pub fn load(engine: &Engine, cache_dir: &Path, progress: Progress) -> Result<Payload, Failure> {
    let entry = find_or_make(engine, cache_dir, progress)?;
    if !is_intact(&entry) {
        progress("The cached wasm payload is damaged, and will be made again");
        let _ = fs::remove_dir_all(&entry);
        if !is_intact(&find_or_make(engine, cache_dir, progress)?) {
            let entry = entry.display();
            return Err(Failure::Broken(format!("{entry} is damaged. Fix: delete it")));
        }
    }
    // SAFETY: the file is wasmtime's own output, as its checksum has just shown, and entries are
    // never written in place. Whoever may write in the cache is trusted as this program is.
    let component = unsafe { Component::deserialize_file(engine, entry.join(COMPILED)) }
        .map_err(broken("cannot map the wasm payload"))?;
    let library =
        File::open(entry.join(LIBRARY)).map_err(broken("cannot open the wasm payload"))?;
    Ok(Payload { component, library })
}

fn entry_name(engine: &Engine) -> Result<String, Failure> {
    let mut hasher = DefaultHasher::new();
    (componentize::SOURCES, componentize::wheel()?).hash(&mut hasher);
    engine.precompile_compatibility_hash().hash(&mut hasher);
    Ok(format!("wasm/python-{:016x}", hasher.finish()))
}

fn find_or_make(engine: &Engine, cache_dir: &Path, progress: Progress) -> Result<PathBuf, Failure> {
    let entry = Cache::at(cache_dir.into()).entry(&entry_name(engine)?, progress, |work| {
        // Of the cache's errors, this is the one that shows its text as it is.
        make(engine, work, progress).map_err(|failure| Error::BadSetting(failure.to_string()))
    });
    entry.map_err(|error| Failure::Broken(error.to_string()))
}

fn make(engine: &Engine, work: &Path, progress: Progress) -> Result<PathBuf, Failure> {
    let made = componentize::make(work, progress)?;
    progress("Compiling CPython for this CPU");
    let component = fs::read(made.component).map_err(broken("cannot read the component"))?;
    // The threads of rayon's global pool would never end.
    let compiled = rayon::ThreadPoolBuilder::new()
        .build_scoped(
            |thread| thread.run(),
            |pool| pool.install(|| engine.precompile_component(&component)),
        )
        .map_err(broken("cannot start the compiler's threads"))?
        .map_err(broken("cannot compile CPython"))?;

    let entry = work.join("entry");
    fs::create_dir(&entry)
        .and_then(|()| fs::write(entry.join(COMPILED), compiled))
        .and_then(|()| fs::rename(made.library, entry.join(LIBRARY)))
        .and_then(|()| fs::write(entry.join(CHECKSUM), checksum(&entry)?))
        .map_err(broken("cannot write the wasm payload"))?;
    Ok(entry)
}

fn is_intact(entry: &Path) -> bool {
    let recorded = fs::read_to_string(entry.join(CHECKSUM));
    matches!((recorded, checksum(entry)), (Ok(recorded), Ok(actual)) if recorded == actual)
}

fn checksum(entry: &Path) -> io::Result<String> {
    let mut files = File::open(entry.join(COMPILED))?.chain(File::open(entry.join(LIBRARY))?);
    let mut crc = crc32fast::Hasher::new();
    let mut buffer = vec![0; 1 << 18];
    loop {
        match files.read(&mut buffer)? {
            0 => return Ok(format!("{:08x}\n", crc.finalize())),
            count => crc.update(&buffer[..count]),
        }
    }
}
