//! Finds kernel modules and orders them. Dependencies are read from the modules themselves, since
//! a kernel package holds no `modules.dep` until it is installed.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use elf::ElfBytes;
use elf::endian::LittleEndian;
use walkdir::WalkDir;

use super::{binary, compression};
use crate::error::{During, Error};

pub(super) const BUILT_IN_LIST: &str = "modules.builtin";

/// A kernel module, decompressed.
#[derive(Clone, PartialEq, Eq)]
pub struct Module {
    /// As the kernel spells it, with `_` for `-`.
    pub name: String,
    pub bytes: Vec<u8>,
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} bytes)", self.name, self.bytes.len())
    }
}

/// The modules `names` from `dir`, each after its dependencies, without those that are built in.
pub(super) fn load(dir: &Path, names: &[&str]) -> Result<Vec<Module>, Error> {
    let list = dir.join(BUILT_IN_LIST);
    let built_in = fs::read_to_string(&list).during("read", &list)?;
    let settled = built_in.lines().filter_map(|line| module_name(Path::new(line))).collect();
    let mut files = HashMap::new();
    for found in WalkDir::new(dir).sort_by_file_name() {
        let path = found.during("list", dir)?.into_path();
        files.extend(module_name(&path).map(|name| (name, path)));
    }
    let mut loader = Loader { dir, files, settled, ordered: Vec::new() };
    names.iter().try_for_each(|name| loader.add(name))?;
    Ok(loader.ordered)
}

struct Loader<'a> {
    dir: &'a Path,
    files: HashMap<String, PathBuf>,
    /// Built in, or added already.
    settled: HashSet<String>,
    ordered: Vec<Module>,
}

impl Loader<'_> {
    fn add(&mut self, name: &str) -> Result<(), Error> {
        let name = name.replace('-', "_");
        if !self.settled.insert(name.clone()) {
            return Ok(());
        }
        let dir = self.dir;
        let refuse = |why: &str| Error::BadModule {
            name: name.clone(),
            dir: dir.to_owned(),
            why: format!("{why}. Use a kernel that has this driver"),
        };
        let path =
            self.files.get(&name).ok_or_else(|| refuse("it is neither there nor built in"))?;
        let mut bytes = fs::read(path).during("read", path)?;
        if !binary::is_elf(&bytes) {
            bytes = compression::decompress(&bytes).map_err(|cause| refuse(&cause.to_string()))?;
        }
        let needs = dependencies(&bytes).ok_or_else(|| refuse("it has no .modinfo section"))?;
        for dependency in needs.split(',').filter(|name| !name.is_empty()) {
            self.add(dependency)?;
        }
        self.ordered.push(Module { name, bytes });
        Ok(())
    }
}

fn module_name(path: &Path) -> Option<String> {
    let (stem, compression) = path.file_name()?.to_str()?.rsplit_once(".ko")?;
    ["", ".gz", ".xz", ".zst"].contains(&compression).then(|| stem.replace('-', "_"))
}

/// The comma-separated names of the modules whose symbols `module` uses.
fn dependencies(module: &[u8]) -> Option<String> {
    let elf = ElfBytes::<LittleEndian>::minimal_parse(module).ok()?;
    let (info, _) = elf.section_data(&elf.section_header_by_name(".modinfo").ok()??).ok()?;
    let list = info.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
    Some(String::from_utf8_lossy(list.unwrap_or_default()).into_owned())
}
