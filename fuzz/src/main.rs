//! libFuzzer on the target that `WARMFORK_FUZZ_TARGET` names. With `WARMFORK_FUZZ_SEEDS` instead,
//! it writes each target's seeds under that folder, and prints the targets' names.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs, io, process};

use warmfork_fuzz::{TARGETS, Target};

static CHOSEN: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("WARMFORK_FUZZ_TARGET").unwrap_or_default();
    Target::named(&name).expect("WARMFORK_FUZZ_TARGET names a target")
});

libfuzzer_sys::fuzz_target!(
    init: if let Some(folder) = env::var_os("WARMFORK_FUZZ_SEEDS") {
        write_seeds(folder.as_ref()).expect("writing the seeds");
        process::exit(0)
    },
    |input: &[u8]| {
        CHOSEN.run(input);
    }
);

fn write_seeds(corpora: &Path) -> io::Result<()> {
    for target in &TARGETS {
        let corpus = corpora.join(target.name);
        fs::create_dir_all(&corpus)?;
        for (index, seed) in (target.seeds)().iter().enumerate() {
            fs::write(corpus.join(format!("seed-{index}")), seed)?;
        }
        println!("{}", target.name);
    }
    Ok(())
}
