//! `warmfork completions` and `warmfork man`.

use std::io::Write;

use anyhow::Result;
use clap::CommandFactory;
use clap_mangen::Man;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self) -> Result<u8> {
        let mut script = Vec::new();
        clap_complete::generate(
            self.shell,
            &mut super::Arguments::command(),
            "warmfork",
            &mut script,
        );
        print(&script)
    }
}

/// One page, with a section for each command.
pub fn man() -> Result<u8> {
    let (whole, mut page) = (super::Arguments::command(), Vec::new());
    let front = Man::new(whole.clone());
    for render in [
        Man::render_title,
        Man::render_name_section,
        Man::render_synopsis_section,
        Man::render_options_section,
    ] {
        render(&front, &mut page)?;
    }
    for command in whole.get_subcommands() {
        describe("warmfork", command, &mut page)?;
    }
    print(&page)
}

fn describe(parent: &str, command: &clap::Command, page: &mut Vec<u8>) -> Result<()> {
    let name = format!("{parent} {}", command.get_name());
    let (man, mut text) =
        (Man::new(command.clone().bin_name(&name).disable_help_flag(true)), Vec::new());
    man.render_synopsis_section(&mut text)?;
    man.render_description_section(&mut text)?;
    man.render_options_section(&mut text)?;
    let text = String::from_utf8(text)?
        .replace(".SH SYNOPSIS\n", "")
        .replace(".SH DESCRIPTION\n", ".PP\n")
        .replace(".SH OPTIONS\n", "");
    write!(page, ".SH \"{name}\"\n{}", text.replace(".SH ", ".SS "))?;
    command.get_subcommands().try_for_each(|inner| describe(&name, inner, page))
}

fn print(bytes: &[u8]) -> Result<u8> {
    crate::text::line(String::from_utf8_lossy(bytes).trim_end());
    Ok(0)
}
