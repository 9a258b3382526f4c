//! The main job in one command: warm Python, fork it eight times, and print each child's answer.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::lab::{Hardware, Lab};
use crate::process::Run;
use crate::{cargo, machine, say};

const CODE: &str = "import socket, numpy; print(socket.gethostname(), numpy.random.rand(3))";
const RUN: [&str; 5] = ["run", "-n", "8", "-c", CODE];

#[derive(clap::Args)]
pub struct Args {
    /// The data folder; in the lab, changes to it are thrown away
    #[arg(long, env = "WARMFORK_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<u8> {
    let warmfork = cargo::build_warmfork()?;
    let shown = format!("warmfork {} '{CODE}'", RUN[..RUN.len() - 1].join(" "));
    if machine::has_hardware_virtualisation()? {
        machine::ensure_image_tools()?;
        say!("on this host's KVM: {shown}");
        let data_dir = args.data_dir.map(|dir| ("WARMFORK_DATA_DIR", dir));
        return Command::new(warmfork).args(RUN).envs(data_dir).exit_code();
    }
    let mut lab = Lab::new(Hardware::default())?;
    lab.copy(&warmfork)?;
    lab.env("WARMFORK_DATA_DIR", args.data_dir.unwrap_or("/lab/data".into()));
    say!("this CPU shows neither vmx nor svm, so the demo runs in the lab, an emulated KVM host");
    say!("the microVMs are real, but far slower than on hardware: allow a few minutes");
    say!("in the lab: {shown}");
    lab.run(&[&["warmfork"][..], &RUN].concat())
}
