//! `warmfork build`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{ArgMatches, FromArgMatches};
use warmfork::{Build, Config, Language, Ready, Rung, Step, shell};

use super::signals::with_controller;
use super::variable;
use crate::rest::wire::Snapshot;
use crate::text;

const RECIPE: &str = "warmfork.toml";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source"), group = clap::ArgGroup::new("ready"))]
pub struct Arguments {
    /// The snapshot's name
    #[arg(long)]
    tag: Option<String>,
    /// A recipe, which flags override and add to [default: warmfork.toml, if there is no --tag]
    #[arg(short, long, value_name = "PATH")]
    file: Option<PathBuf>,
    /// A registry's reference, oci:FOLDER[:TAG], oci-archive:FILE or docker-archive:FILE [default:
    /// Debian with Python and numpy]
    #[arg(long, value_name = "REF", group = "source")]
    image: Option<String>,
    /// A folder, a tarball, an ext4 file, an OCI layout or a `docker save` archive
    #[arg(long, value_name = "PATH", group = "source")]
    rootfs: Option<PathBuf>,
    /// A snapshot to build on
    #[arg(long, value_name = "TAG", group = "source")]
    base: Option<String>,
    /// A Debian package to add to the default image; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', group = "source")]
    package: Vec<String>,
    /// microvm, container or forkserver [default: microvm where it can run]
    #[arg(long)]
    rung: Option<Rung>,
    /// The guest's memory [default: 512]
    #[arg(long, value_name = "MIB")]
    memory: Option<u64>,
    /// The guest's CPUs [default: 2]
    #[arg(long, value_name = "N")]
    vcpus: Option<u32>,
    /// Show the guest only x86-64-v2, -v3 or -v4, so that older hosts can run it
    #[arg(long, value_name = "LEVEL")]
    cpu_baseline: Option<warmfork::CpuBaseline>,
    /// The guest's disk [default: at least 4096]
    #[arg(long, value_name = "MIB")]
    disk: Option<u64>,
    /// Refuse an image that expands past this [default: 131072]
    #[arg(long, value_name = "MIB")]
    max_unpacked: Option<u64>,
    /// A variable to set; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Replaces the image's WORKDIR
    #[arg(long, value_name = "PATH")]
    workdir: Option<String>,
    /// Replaces the image's USER
    #[arg(long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    #[command(flatten)]
    steps: Steps,
    /// A shell command to leave running [default: the image's ENTRYPOINT and CMD]
    #[arg(long, value_name = "COMMAND")]
    start: Option<String>,
    /// Leave nothing running
    #[arg(long, conflicts_with_all = ["start", "cmd"])]
    no_start: bool,
    /// Wait until this shell command succeeds
    #[arg(long, value_name = "COMMAND", group = "ready")]
    ready_command: Option<String>,
    /// Wait until this port accepts a connection
    #[arg(long, value_name = "PORT", group = "ready")]
    ready_port: Option<u16>,
    /// Wait until this answers, such as http://localhost:8000/health
    #[arg(long, value_name = "URL", group = "ready", value_parser = Ready::http)]
    ready_http: Option<Ready>,
    /// How long to wait for that [default: 60]
    #[arg(long, value_name = "SECONDS")]
    ready_timeout: Option<u64>,
    /// A shell command to run once it is ready; may be repeated
    #[arg(long, value_name = "COMMAND")]
    after_ready: Vec<String>,
    /// What evals are written in: python, node or none [default: python]
    #[arg(long)]
    language: Option<Language>,
    /// A module to import before the snapshot is taken; may be repeated
    #[arg(long, value_name = "MODULE", value_delimiter = ',')]
    preload: Vec<String>,
    /// An ELF vmlinux or a bzImage to boot in place of the default kernel
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// An argument for the guest's kernel; may be repeated
    #[arg(long, value_name = "ARGUMENT")]
    kernel_arg: Vec<String>,
    /// Run every step again
    #[arg(long)]
    no_cache: bool,
    /// Take the tag from any other snapshot
    #[arg(long)]
    replace: bool,
    /// Print the snapshot as JSON
    #[arg(long)]
    json: bool,
    /// Replaces the image's CMD
    #[arg(last = true)]
    cmd: Vec<String>,
}

/// `--copy` and `--run`, in the order that they were given.
struct Steps(Vec<Step>);

impl clap::Args for Steps {
    fn augment_args(command: clap::Command) -> clap::Command {
        let repeated = |name| clap::Arg::new(name).long(name).action(clap::ArgAction::Append);
        let copy = |text: &str| {
            let parts = text.rsplit_once(':').filter(|(from, _)| !from.is_empty());
            parts
                .map(|(from, to)| Step::copy(from, to))
                .ok_or("write FROM:TO, as in ./app:/srv/app")
        };
        let run = |text: &str| Ok::<_, String>(Step::run(shell(text)));
        command.args([
            repeated("copy")
                .value_name("FROM:TO")
                .value_parser(copy)
                .help("A step that copies a file, or what a folder holds; may be repeated"),
            repeated("run")
                .value_name("COMMAND")
                .value_parser(run)
                .help("A step that runs a shell command as root; may be repeated"),
        ])
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Steps {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let placed = |name| Some(matches.indices_of(name)?.zip(matches.get_many::<Step>(name)?));
        let mut steps: Vec<_> = ["copy", "run"].into_iter().filter_map(placed).flatten().collect();
        steps.sort_by_key(|(index, _)| *index);
        Ok(Self(steps.into_iter().map(|(_, step)| step.clone()).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|steps| *self = steps)
    }
}

impl Arguments {
    pub async fn run(self, config: Config) -> Result<u8> {
        let as_json = self.json;
        let mut build = self.into_build()?;
        build.check()?;
        build = build.on_progress(|line| text::note(line));
        with_controller(config, async |controller| {
            let snapshot = Snapshot::from(controller.build(build).await?);
            text::json_or_line(as_json, &snapshot, &snapshot.tag).map(|()| 0)
        })
        .await
    }

    fn into_build(self) -> Result<Build> {
        let mut build = match (self.file, &self.tag) {
            (Some(path), _) => Build::from_file(path)?,
            (None, Some(tag)) => Build::new(tag),
            (None, None) if Path::new(RECIPE).exists() => Build::from_file(RECIPE)?,
            (None, None) => bail!("there is no {RECIPE} here: give --tag, or a recipe with -f"),
        };
        build = self.tag.into_iter().fold(build, Build::tag);
        build = self.image.as_deref().into_iter().fold(build, Build::image);
        build = self.rootfs.into_iter().fold(build, Build::rootfs);
        build = self.base.into_iter().fold(build, Build::base);
        build = self.package.into_iter().fold(build, Build::package);
        build = self.rung.into_iter().fold(build, Build::rung);
        build = self.memory.into_iter().fold(build, Build::memory_mib);
        build = self.vcpus.into_iter().fold(build, Build::vcpus);
        build = self.cpu_baseline.into_iter().fold(build, Build::cpu_baseline);
        build = self.disk.into_iter().fold(build, Build::disk_mib);
        build = self.max_unpacked.into_iter().fold(build, Build::max_unpacked_mib);
        build = self.env.into_iter().fold(build, |build, (name, value)| build.env(name, value));
        build = self.workdir.into_iter().fold(build, Build::workdir);
        build = self.user.into_iter().fold(build, Build::user);
        build = self.steps.0.into_iter().fold(build, Build::step);
        build = self.start.map(shell).into_iter().fold(build, Build::start);
        build = self.no_start.then_some([""; 0]).into_iter().fold(build, Build::start);
        build = Some(self.cmd).filter(|cmd| !cmd.is_empty()).into_iter().fold(build, Build::cmd);
        let ready = self.ready_command.map(shell).map(Ready::command);
        let ready = ready.or(self.ready_port.map(Ready::port)).or(self.ready_http);
        build = ready.into_iter().fold(build, Build::ready);
        build = self
            .ready_timeout
            .map(Duration::from_secs)
            .into_iter()
            .fold(build, Build::ready_timeout);
        build =
            self.after_ready.into_iter().map(shell).map(Step::run).fold(build, Build::after_ready);
        build = self.language.into_iter().fold(build, Build::language);
        build = self.preload.into_iter().fold(build, Build::preload);
        build = self.kernel.into_iter().fold(build, Build::kernel);
        build = self.kernel_arg.into_iter().fold(build, Build::kernel_arg);
        build = self.replace.then_some(true).into_iter().fold(build, Build::replace);
        Ok(build.use_cache(!self.no_cache))
    }
}
