//! What to measure, and doing all of that in turn.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::Value;

use crate::ladder::{self, Rung};
use crate::{Engine, Measure, crowd, upload};

const LOWER_RUNGS: [Rung; 4] = [Rung::Monty, Rung::Wasm, Rung::Forkserver, Rung::Container];
const LARGE_MIB: u32 = 4096;

#[derive(Clone, clap::Args)]
pub struct Options {
    /// Take every measure, with a large guest too, and then the crowds, the rungs and the upload
    #[arg(long, conflicts_with_all = ["measures", "peer_only", "rungs", "upload", "crowd", "json", "save"])]
    all: bool,
    /// The engines to measure [default: builtin, and firecracker if it is installed]
    #[arg(long, value_enum, value_delimiter = ',')]
    pub(crate) engines: Vec<Engine>,
    /// The measures to take [default: all but fan100 and fan1000]
    #[arg(long, value_enum, value_delimiter = ',')]
    pub(crate) measures: Vec<Measure>,
    /// Take each measure this many times, and report the median and the spread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub(crate) runs: u32,
    /// A forkd server to compare with, as http://HOST:PORT
    #[arg(long, value_name = "URL", requires = "peer_tag")]
    pub(crate) peer_url: Option<String>,
    /// The peer's snapshot, with numpy loaded
    #[arg(long, value_name = "TAG", requires = "peer_url")]
    pub(crate) peer_tag: Option<String>,
    /// A shell command to run first, which returns when the peer serves
    #[arg(long, value_name = "COMMAND", requires = "peer_url")]
    pub(crate) peer_start: Option<String>,
    /// Measure the peer alone
    #[arg(long, requires = "peer_url", conflicts_with = "engines")]
    pub peer_only: bool,
    /// Also measure each engine with a guest of this much memory, and a disk 16 times as large
    #[arg(long, value_name = "MIB")]
    pub(crate) large: Option<u32>,
    /// Measure these rungs' runs and callbacks instead [default: all but microvm]
    #[arg(long, value_enum, value_delimiter = ',', num_args = 0..=1, default_missing_value = "monty,wasm,forkserver,container", conflicts_with_all = ["engines", "measures", "peer_url", "large"])]
    pub rungs: Option<Vec<Rung>>,
    /// Measure a 1 GiB upload to a forkserver sandbox instead, beside cp
    #[arg(long, conflicts_with_all = ["rungs", "engines", "measures", "peer_url", "large", "json"])]
    upload: bool,
    /// Measure a create, a listing and a delete in a crowd instead, beside a tenth of it
    #[arg(long, value_enum, value_delimiter = ',', num_args = 0..=1, default_missing_value = "forkserver", conflicts_with_all = ["rungs", "upload", "engines", "measures", "peer_url", "large", "json"])]
    crowd: Option<Vec<crowd::Kind>>,
    /// The Python that the rungs are compared with. It needs numpy and pandas
    #[arg(long, value_name = "PATH", default_value = "/usr/bin/python3")]
    pub(crate) python: PathBuf,
    /// Where warmfork's data folders are made
    #[arg(long, value_name = "DIR", default_value = "/dev/shm")]
    pub(crate) data_parent: PathBuf,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    /// Also write the measures to this file, as JSON
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

impl Options {
    pub fn needs_kvm(&self) -> bool {
        !self.upload
            && self.crowd.as_deref() != Some(&[crowd::Kind::Forkserver])
            && self.rungs.as_ref().is_none_or(|rungs| rungs.contains(&Rung::Microvm))
    }

    /// It counts unless others are named.
    pub fn prefer_engine(&mut self, name: &str) {
        if self.engines.is_empty() {
            self.engines.extend(Engine::from_str(name, false));
        }
    }

    /// Prints each report, and returns whether every call succeeded and every answer was right.
    pub fn measure(&self, warmfork: &Path, clock: &str) -> Result<bool> {
        let folder = &self.data_parent;
        ensure!(
            folder.is_dir(),
            "{} is not a folder: name one with --data-parent",
            folder.display()
        );
        if !self.all {
            return self.measure_one_part(warmfork, clock);
        }
        let import = Command::new(&self.python).args(["-c", "import pandas"]).output();
        let has_pandas = import.is_ok_and(|it| it.status.success());
        ensure!(
            has_pandas,
            "{} lacks pandas: install it, or name another with --python",
            self.python.display()
        );
        let (measures, large) = (Measure::value_variants().into(), self.large.or(Some(LARGE_MIB)));
        let mut crowds = vec![crowd::Kind::Forkserver];
        crowds.extend(self.chosen_engines().into_iter().map(crowd::Kind::from));
        let parts = [
            Self { measures, large, ..self.clone() },
            Self { crowd: Some(crowds), ..self.clone() },
            Self { rungs: Some(LOWER_RUNGS.into()), ..self.clone() },
            Self { upload: true, ..self.clone() },
        ];
        let measure = |part: Self| {
            let outcome = part.measure_one_part(warmfork, clock);
            println!();
            outcome.inspect_err(|error| println!("FAILED: {error:#}\n")).unwrap_or(false)
        };
        Ok(parts.map(measure).iter().all(|is_sound| *is_sound))
    }

    pub(crate) fn chosen_engines(&self) -> Vec<Engine> {
        match &self.engines[..] {
            [] if self.peer_only => Vec::new(),
            [] => Engine::installed(),
            named => {
                Engine::value_variants().iter().copied().filter(|it| named.contains(it)).collect()
            }
        }
    }

    fn measure_one_part(&self, warmfork: &Path, clock: &str) -> Result<bool> {
        if self.upload || self.crowd.is_some() || self.rungs.is_some() {
            eprintln!("bench: measuring, which takes some minutes");
        }
        if self.upload {
            println!("{}", upload::run(warmfork, &self.data_parent)?);
        } else if let Some(kinds) = &self.crowd {
            print!("{}", crowd::run(kinds, warmfork, &self.data_parent)?);
        } else if let Some(rungs) = &self.rungs {
            self.report(ladder::run(self, rungs, warmfork)?)?;
        } else {
            let report = crate::run(self, warmfork)?;
            self.report((report.table(clock), report.json(clock)))?;
            return Ok(report.problems.is_empty());
        }
        Ok(true)
    }

    fn report(&self, (table, json): (String, Value)) -> Result<()> {
        let json = format!("{json:#}\n");
        print!("{}", if self.json { &json } else { &table });
        let Some(file) = &self.save else { return Ok(()) };
        fs::write(file, json).with_context(|| format!("cannot write {}", file.display()))
    }
}
