//! The manual's examples, as they are written.

use std::path::Path;
use std::process::Command;

use crate::{variable, warmfork};

/// The block of code in `page` that holds `words`.
#[track_caller]
pub fn example(page: &str, words: &str) -> String {
    let text = std::fs::read_to_string(Path::new("..").join(page)).unwrap();
    let block = text.split("```").skip(1).step_by(2).find(|block| block.contains(words));
    block.unwrap_or_else(|| panic!("{page} has no {words}")).split_once('\n').unwrap().1.into()
}

/// It stops at a failure, and ends the jobs that it left in the background.
pub fn shell_with_warmfork(data_dir: &Path, script: &str) -> Command {
    let (mut shell, binary) = (Command::new("bash"), variable("WARMFORK_BIN"));
    for (name, value) in warmfork(data_dir, &[]).get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    let folder = Path::new(&binary).parent().unwrap().display();
    shell.env("PATH", format!("{folder}:{}", variable("PATH"))).env("no_proxy", "*");
    shell.arg("-ec").arg(format!("trap 'jobs -p | xargs -r kill -INT; wait' EXIT\n{script}"));
    shell
}
