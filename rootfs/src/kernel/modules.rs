//! Finds kernel modules and orders them. Dependencies are read from the modules themselves, since
//! a kernel package holds no `modules.dep` until it is installed.

use std::collections::{BTreeMap, BTreeSet, HashSet};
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

/// One kernel's `/lib/modules/<release>`.
pub(super) struct ModuleFolder {
    dir: PathBuf,
    pub files: BTreeMap<String, PathBuf>,
    pub built_in: BTreeSet<String>,
}

impl ModuleFolder {
    pub fn open(dir: &Path) -> Result<Self, Error> {
        let list = dir.join(BUILT_IN_LIST);
        let built_in = fs::read_to_string(&list).during("read", &list)?;
        let built_in = built_in.lines().filter_map(|line| module_name(Path::new(line))).collect();
        let mut files = BTreeMap::new();
        for found in WalkDir::new(dir).sort_by_file_name() {
            let path = found.during("list", dir)?.into_path();
            files.extend(module_name(&path).map(|name| (name, path)));
        }
        Ok(Self { dir: dir.to_owned(), files, built_in })
    }

    /// The modules `names`, each after its dependencies, without those that are built in.
    pub fn load(&self, names: &[&str]) -> Result<Vec<Module>, Error> {
        let (mut seen, mut ordered) = (HashSet::new(), Vec::new());
        names.iter().try_for_each(|name| self.add(name, &mut seen, &mut ordered))?;
        Ok(ordered)
    }

    fn add(
        &self,
        name: &str,
        seen: &mut HashSet<String>,
        ordered: &mut Vec<Module>,
    ) -> Result<(), Error> {
        let name = name.replace('-', "_");
        if self.built_in.contains(&name) || !seen.insert(name.clone()) {
            return Ok(());
        }
        let refuse = |why: &str| Error::BadModule {
            name: name.clone(),
            dir: self.dir.clone(),
            why: format!("{why}. Use a kernel that has this driver"),
        };
        let path =
            self.files.get(&name).ok_or_else(|| refuse("it is neither there nor built in"))?;
        let mut bytes = fs::read(path).during("read", path)?;
        if !binary::is_elf(&bytes) {
            bytes = compression::decompress(&bytes).map_err(|cause| refuse(&cause.to_string()))?;
        }
        let info = Info::of(&bytes).ok_or_else(|| refuse("it has no .modinfo section"))?;
        info.dependencies().try_for_each(|dependency| self.add(dependency, seen, ordered))?;
        ordered.push(Module { name, bytes });
        Ok(())
    }
}

fn module_name(path: &Path) -> Option<String> {
    let (stem, compression) = path.file_name()?.to_str()?.rsplit_once(".ko")?;
    ["", ".gz", ".xz", ".zst"].contains(&compression).then(|| stem.replace('-', "_"))
}

/// What a module says of itself.
#[derive(Clone, Copy)]
pub(super) struct Info<'a>(&'a [u8]);

impl<'a> Info<'a> {
    pub fn of(module: &'a [u8]) -> Option<Self> {
        let elf = ElfBytes::<LittleEndian>::minimal_parse(module).ok()?;
        Some(Self(elf.section_data(&elf.section_header_by_name(".modinfo").ok()??).ok()?.0))
    }

    /// The modules whose symbols it uses.
    pub fn dependencies(self) -> impl Iterator<Item = &'a str> {
        self.values("depends=").flat_map(|list| list.split(',')).filter(|name| !name.is_empty())
    }

    /// The names by which a kernel asks for it.
    pub fn aliases(self) -> impl Iterator<Item = &'a str> {
        self.values("alias=")
    }

    fn values(self, key: &'static str) -> impl Iterator<Item = &'a str> {
        let fields = self.0.split(|&byte| byte == 0);
        fields.filter_map(move |field| str::from_utf8(field).ok()?.strip_prefix(key))
    }
}
