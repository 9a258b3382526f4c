//! Caches the default kernel and image, with the packages named as arguments, and prints both paths.

use std::process::ExitCode;

use warmfork_rootfs::{Cache, Error};

fn fill(packages: &[String]) -> Result<(), Error> {
    let cache = Cache::at(Cache::default_dir()?);
    let progress = |line: &str| eprintln!("{line}");
    println!("{}", cache.default_image(packages, &progress)?.display());
    println!("{}", cache.default_kernel(&progress)?.elf.display());
    Ok(())
}

fn main() -> ExitCode {
    let packages: Vec<String> = std::env::args().skip(1).collect();
    fill(&packages)
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| 0.into())
}
