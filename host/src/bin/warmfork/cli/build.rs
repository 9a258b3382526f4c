//! `warmfork build`.

use std::path::PathBuf;

use anyhow::Result;
use warmfork::{Build, Config, Rung};

use super::signals::with_controller;
use crate::rest::wire::Snapshot;
use crate::text;

#[derive(clap::Args)]
pub struct Arguments {
    /// The snapshot's name
    #[arg(long)]
    tag: String,
    /// microvm, container or forkserver [default: microvm where it can run]
    #[arg(long)]
    rung: Option<Rung>,
    /// An ext4 file to use in place of the default Python image
    #[arg(long, value_name = "PATH", conflicts_with = "package")]
    rootfs: Option<PathBuf>,
    /// An ELF vmlinux or a bzImage to boot in place of the default kernel
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// A Debian package to add to the default image; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    package: Vec<String>,
    /// A Python module to import before the snapshot is taken; may be repeated
    #[arg(long, value_name = "MODULE", value_delimiter = ',')]
    preload: Vec<String>,
    /// The guest's memory
    #[arg(long, value_name = "MIB", default_value_t = 512)]
    memory: u32,
    /// The guest's CPUs
    #[arg(long, value_name = "N", default_value_t = 2)]
    vcpus: u8,
    /// An argument for the guest's kernel; may be repeated
    #[arg(long, value_name = "ARGUMENT")]
    kernel_arg: Vec<String>,
    /// Print the snapshot as JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    pub async fn run(self, config: Config) -> Result<u8> {
        let mut build = Build::new(self.tag).memory_mib(self.memory).vcpus(self.vcpus);
        build = self.rung.into_iter().fold(build, Build::rung);
        build = self.rootfs.into_iter().fold(build, Build::rootfs);
        build = self.kernel.into_iter().fold(build, Build::kernel);
        build = self.package.into_iter().fold(build, Build::package);
        build = self.preload.into_iter().fold(build, Build::preload);
        build = self.kernel_arg.into_iter().fold(build, Build::kernel_arg);
        with_controller(config, async |controller| {
            let snapshot = controller.build(build.on_progress(|step| text::note(step))).await?;
            let snapshot = Snapshot::from(snapshot);
            text::json_or_line(self.json, &snapshot, &snapshot.tag).map(|()| 0)
        })
        .await
    }
}
