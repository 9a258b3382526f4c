//! `warmfork.toml`. `docs/building.md` states the format.

mod fields;

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use warmfork_rootfs::Source;

use self::fields::{Field, Text, nearest};
use super::request::{DISK_MIB, MEMORY_MIB, Replaces, Root, VCPUS};
use super::{Build, Step, check_modules};
use crate::launch::check_env;
use crate::snapshots::checked_name;
use crate::{Error, ErrorCode, Language, Network, Ready, Rung};

const FILE_NAME: &str = "warmfork.toml";
const MAX_BYTES: u64 = 1 << 20;
const TOP_KEYS: [&str; 24] = [
    "tag",
    "image",
    "rootfs",
    "base",
    "packages",
    "rung",
    "engine",
    "kernel",
    "kernel_args",
    "memory_mib",
    "vcpus",
    "cpu_baseline",
    "disk_mib",
    "max_unpacked_mib",
    "env",
    "workdir",
    "user",
    "step",
    "start",
    "cmd",
    "ready",
    "after_ready",
    "language",
    "preload",
];

impl Build {
    /// Reads a recipe: this file, or this folder's `warmfork.toml`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let path = if path.is_dir() { path.join(FILE_NAME) } else { path.to_owned() };
        let (name, mut bytes) = (path.display().to_string(), Vec::new());
        let read =
            File::open(&path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        read.map_err(|error| Error::invalid(format!("cannot read the recipe {name}: {error}")))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(Error::invalid(format!("the recipe {name} is over 1 MiB")));
        }
        let text = decode(&bytes).map_err(|line| {
            Error::invalid(format!("{name}, line {line}: this is not UTF-8 text; save it as UTF-8"))
        })?;
        read_recipe(&name, &text, Paths::From(path.parent()))
    }

    /// Reads a recipe's text. Its relative paths start at `folder`, and without one are refused.
    pub fn from_recipe(text: &str, folder: Option<&Path>) -> Result<Self, Error> {
        read_recipe("the recipe", text, Paths::From(folder))
    }

    /// Reads a recipe whose author is not to see the host's files. Any path in it is refused with
    /// [`ErrorCode::PermissionDenied`], before it is looked at.
    #[doc(hidden)]
    pub fn from_untrusted_recipe(text: &str) -> Result<Self, Error> {
        read_recipe("the recipe", text, Paths::Refused)
    }
}

#[derive(Clone, Copy)]
enum Paths<'a> {
    /// Relative ones start at this folder.
    From(Option<&'a Path>),
    Refused,
}

impl<'a> Paths<'a> {
    /// For a field that names a path.
    fn folder(self, field: Field) -> Result<Option<&'a Path>, Error> {
        match self {
            Self::From(folder) => Ok(folder),
            Self::Refused => {
                let refusal = field.mistake("only an admin may name a path on the server");
                Err(Error::new(ErrorCode::PermissionDenied, refusal.to_string()))
            }
        }
    }
}

/// PowerShell saves UTF-16. Fails with the number of the first line that is not text.
pub(super) fn decode(bytes: &[u8]) -> Result<String, usize> {
    let wide = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map_err(|_| 1)
    };
    match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => str::from_utf8(bytes)
            .map(Into::into)
            .map_err(|error| bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count()),
    }
}

fn read_recipe(name: &str, text: &str, paths: Paths) -> Result<Build, Error> {
    // A carriage return inside a script of several lines would reach its shell.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let source = Text { name, text: &text };
    let table = source.parse()?;
    let fields = source.fields(&table).only(&TOP_KEYS)?;
    fields.one_of(&["image", "rootfs", "base", "packages"])?;
    let mut build = Build { replaces: Replaces::Built, ..Build::new("") };
    for &field in &fields.0 {
        build = read_field(build, field, paths)?;
    }
    if let (Some(field), Some(Language::Python)) = (
        fields.get("preload"),
        build
            .language
            .or(Some(Language::Python).filter(|_| !matches!(build.root, Root::Snapshot(_)))),
    ) {
        let advice = |error| format!("{error}; write it as `import` would, or set `language`");
        field.check(check_modules(&build.preload).map_err(advice))?;
    }
    Ok(build)
}

fn read_field(build: Build, field: Field, paths: Paths) -> Result<Build, Error> {
    let steps =
        || field.tables()?.into_iter().map(|step| read_step(step, paths)).collect::<Result<_, _>>();
    Ok(match field.key {
        "tag" => build.tag(field.check(checked_name("tag", &field.scalar()?))?),
        "image" => {
            let source = match field.check(Source::parse(field.text()?))? {
                remote @ Source::Registry(_) => remote,
                local => local.relative_to(paths.folder(field)?.unwrap_or(Path::new("."))),
            };
            Build { root: Root::Image(Ok(source)), ..build }
        }
        // These two may be overridden, so they are looked for later.
        "rootfs" => build.rootfs(path_of(field, paths.folder(field)?)?),
        "kernel" => build.kernel(path_of(field, paths.folder(field)?)?),
        "base" => build.base(field.check(checked_name("tag", &field.scalar()?))?),
        "packages" => field.list()?.into_iter().fold(build, Build::package),
        "rung" => {
            let rung = field.text()?.parse().ok().filter(|rung: &Rung| rung.has_snapshots());
            build.rung(field.check(rung.ok_or("use microvm, container or forkserver"))?)
        }
        "engine" => build.engine(field.check(field.text()?.parse())?),
        "kernel_args" => field.list()?.into_iter().fold(build, Build::kernel_arg),
        "memory_mib" => build.memory_mib(field.number(MEMORY_MIB)?),
        "vcpus" => build.vcpus(field.number(VCPUS)?),
        "cpu_baseline" => build.cpu_baseline(field.check(field.text()?.parse())?),
        "disk_mib" => build.disk_mib(field.number(DISK_MIB)?),
        "max_unpacked_mib" => build.max_unpacked_mib(field.number(1..=u64::from(u32::MAX))?),
        "env" => field.table()?.0.into_iter().try_fold(build, |build, variable| {
            variable.check_not_misplaced()?;
            let build = build.env(variable.key, variable.scalar()?);
            variable.check(check_env(&build.env)).map(|()| build)
        })?,
        "workdir" => build.workdir(field.text()?),
        "user" => build.user(field.scalar()?),
        "step" => Build { steps: steps()?, ..build },
        "after_ready" => Build { after_ready: steps()?, ..build },
        "start" if field.is_false() => build.start([""; 0]),
        "start" => build.start(field.command()?),
        "cmd" => build.cmd(field.list()?),
        "ready" => read_ready(build, field)?,
        "language" => build.language(field.check(field.text()?.parse())?),
        "preload" => field.list()?.into_iter().fold(build, Build::preload),
        key => unreachable!("{key} is among the keys, and has no meaning"),
    })
}

fn read_step(header: Field, paths: Paths) -> Result<Step, Error> {
    let fields = header.table()?;
    if let Some(field) = fields.get("workdir").or(fields.get("env")) {
        let key = field.key;
        return Err(field.mistake(format_args!(
            "a step has no `{key}` of its own; use `cd` or `NAME=value` in its command, or move it above the first [table]"
        )));
    }
    let fields = fields.only(&["run", "copy", "to", "user", "timeout_secs", "network"])?;
    let lacks = || header.mistake("this step does nothing; give it `run`, or `copy` and `to`");
    let action = fields.one_of(&["run", "copy"])?.ok_or_else(lacks)?;
    let mut step = if action.key == "run" {
        fields.one_of(&["run", "to"])?;
        let step = Step::run(action.command()?);
        match fields.get("network") {
            Some(field) => {
                let rules = field.list()?.into_iter();
                let step = step.network(rules.fold(Network::default(), Network::allow));
                field.check(step.check()).map(|()| step)?
            }
            None => step,
        }
    } else {
        fields.one_of(&["copy", "network"])?;
        let to = fields
            .get("to")
            .ok_or_else(|| action.mistake("`copy` needs a place; add `to = \"/folder/\"`"))?;
        let folder = paths.folder(action)?;
        let mut step = Step::copy(existing_path(action, folder)?, to.text()?);
        step.context = folder.map(Into::into);
        to.check(step.check()).map(|()| step)?
    };
    step.user = fields.get("user").map(Field::scalar).transpose()?;
    step.place = Some(action.place());
    Ok(fields.get("timeout_secs").map(seconds).transpose()?.into_iter().fold(step, Step::timeout))
}

fn read_ready(build: Build, header: Field) -> Result<Build, Error> {
    let fields = header.table()?.only(&["command", "port", "http", "timeout_secs"])?;
    let lacks = || header.mistake("this checks nothing; give it `command`, `port` or `http`");
    let check = fields.one_of(&["command", "port", "http"])?.ok_or_else(lacks)?;
    let ready = match check.key {
        "command" => Ready::command(check.command()?),
        "port" => Ready::port(check.number(1..=u16::MAX)?),
        _ => check.check(Ready::http(check.text()?))?,
    };
    Ok(fields
        .get("timeout_secs")
        .map(seconds)
        .transpose()?
        .into_iter()
        .fold(build.ready(ready), Build::ready_timeout))
}

fn seconds(field: Field) -> Result<Duration, Error> {
    field.number(1..=86_400).map(Duration::from_secs)
}

fn path_of(field: Field, folder: Option<&Path>) -> Result<PathBuf, Error> {
    let path = Path::new(field.text()?);
    match folder {
        _ if path.as_os_str().is_empty() => {
            Err(field.mistake("the path is empty; write \".\" for the recipe's folder"))
        }
        Some(folder) => Ok(folder.join(path)),
        None if path.is_absolute() => Ok(path.into()),
        None => Err(field.mistake("this recipe has no folder; name one, or give an absolute path")),
    }
}

fn existing_path(field: Field, folder: Option<&Path>) -> Result<PathBuf, Error> {
    let path = path_of(field, folder)?;
    let Err(error) = fs::metadata(&path) else { return Ok(path) };
    let siblings =
        fs::read_dir(Path::new(".").join(&path).with_file_name("")).into_iter().flatten();
    let names: Vec<_> =
        siblings.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
    let wrong = path.file_name().unwrap_or_default().to_string_lossy();
    let advice = match nearest(&wrong, names.iter().map(String::as_str)) {
        _ if wrong.contains(['*', '?']) => {
            "there are no patterns, so name a file or a folder".into()
        }
        Some(name) => format!("did you mean `{name}`?"),
        None => "paths start at the recipe's folder".into(),
    };
    Err(field.mistake(format_args!("cannot read {}: {error}; {advice}", path.display())))
}
