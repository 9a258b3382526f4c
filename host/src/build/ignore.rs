//! `.dockerignore`: which files a step does not copy.

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use glob::{MatchOptions, Pattern};

const FILE_NAME: &str = ".dockerignore";

pub(super) struct Ignored {
    folder: PathBuf,
    /// Each with whether it is an exception. The last that matches decides.
    rules: Vec<(Pattern, bool)>,
}

impl Ignored {
    /// Nothing is, if `folder` has no such file.
    pub fn in_folder(folder: &Path) -> io::Result<Self> {
        let path = folder.join(FILE_NAME);
        let named = |cause: &dyn std::fmt::Display| {
            io::Error::other(format!("{}: {cause}", path.display()))
        };
        let bytes = if path.exists() {
            fs::read(&path).map_err(|error| named(&error))?
        } else {
            Vec::new()
        };
        let text = super::recipe::decode(&bytes).map_err(|_| named(&"it is not UTF-8 text"))?;
        let rules = parse(&text).map_err(|error| named(&error))?;
        Ok(Self { folder: folder.into(), rules })
    }

    pub fn covers(&self, path: &Path) -> bool {
        let Ok(relative) = path.strip_prefix(&self.folder) else { return false };
        let relative = plain(relative);
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let matches = |pattern: &Pattern| {
            let mut paths = relative.ancestors().map(Path::to_string_lossy);
            paths.any(|path| !path.is_empty() && pattern.matches_with(&path, options))
        };
        // As in Docker, a folder is entered for an exception that names it.
        let holds_exception = self.rules.iter().any(|(pattern, is_exception)| {
            let excepted = Path::new(pattern.as_str());
            *is_exception && excepted != relative && excepted.starts_with(&relative)
        });
        let last = self.rules.iter().rfind(|(pattern, _)| matches(pattern));
        !holds_exception && last.is_some_and(|(_, is_exception)| !is_exception)
    }
}

fn parse(text: &str) -> Result<Vec<(Pattern, bool)>, String> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
    let rule = |(line, number): (&str, usize)| {
        let pattern = plain(Path::new(line.strip_prefix('!').unwrap_or(line).trim()));
        // Docker's `**.log` is `**/*.log` here.
        let pattern = pattern.to_string_lossy().replace("**.", "**/*.").replace("[^", "[!");
        let pattern =
            Pattern::new(&pattern).map_err(|error| format!("line {number}: {}", error.msg))?;
        Ok((pattern, line.starts_with('!')))
    };
    lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')).map(rule).collect()
}

fn plain(path: &Path) -> PathBuf {
    path.components()
        .filter(|part| !matches!(part, Component::CurDir | Component::RootDir))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_mean_what_they_do_to_docker() {
        let text =
            "\u{feff}# no\r\n.git\r\n/build/\r\n*.md\r\n!README.md\r\n**/*.pyc\r\n!build/keep\r\n";
        let ignored = Ignored { folder: "here".into(), rules: parse(text).unwrap() };
        let covers = |path: &&str| ignored.covers(&Path::new("here/.").join(path));
        assert!(
            [".git", ".git/HEAD", "build/a", "notes.md", "a.pyc", "a/b/c.pyc"].iter().all(covers)
        );
        assert!(
            !["README.md", "docs/a.md", "a/.git", "build", "build/keep", "a.py"].iter().any(covers)
        );
    }
}
