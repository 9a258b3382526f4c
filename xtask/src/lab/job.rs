//! The shell script that starts the command inside the lab.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Clone, Default)]
pub struct Script(Vec<u8>);

impl Script {
    /// Adds a command of literal words. If it fails the job ends with xtask's own failure status.
    pub fn step<W: AsRef<OsStr>>(&mut self, words: impl IntoIterator<Item = W>) {
        self.words(words);
        self.0.extend(b"|| exit 125\n");
    }

    /// Moves a file or folder to tmpfs under its own name: any change makes the overlay copy it.
    pub fn keep_in_memory(&mut self, path: &Path) {
        self.step(["chmod".as_ref(), "-R".as_ref(), "u+r".as_ref(), path]);
    }

    /// Ends the script by becoming this command.
    pub fn exec<W: AsRef<OsStr>>(mut self, words: impl IntoIterator<Item = W>) -> Vec<u8> {
        self.0.extend(b"exec ");
        self.words(words);
        self.0.push(b'\n');
        self.0
    }

    fn words<W: AsRef<OsStr>>(&mut self, words: impl IntoIterator<Item = W>) {
        for word in words {
            let pieces: Vec<_> = word.as_ref().as_bytes().split(|&byte| byte == b'\'').collect();
            self.0.push(b'\'');
            self.0.extend(pieces.join(&br"'\''"[..]));
            self.0.extend(b"' ");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Output};

    use super::*;

    fn run(script: &[u8]) -> Output {
        Command::new("sh").arg("-c").arg(OsStr::from_bytes(script)).output().unwrap()
    }

    #[test]
    fn words_arrive_unchanged() {
        let word = OsStr::from_bytes(b"it's $HOME `id` \"a\"\n\\ * \xff");
        let script =
            Script::default().exec(["printf".as_ref(), "[%s]".as_ref(), word, "".as_ref()]);
        assert_eq!(run(&script).stdout, [b"[", word.as_bytes(), b"][]"].concat());
    }

    #[test]
    fn a_failed_step_ends_the_job() {
        let mut script = Script::default();
        script.step(["false"]);
        assert_eq!(run(&script.exec(["true"])).status.code(), Some(125));
    }
}
