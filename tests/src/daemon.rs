//! A `warmfork serve` of a test's own.

use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::process::Signal;

use crate::{Api, signal, warmfork};

/// Stopped when dropped, with its sandboxes.
pub struct Daemon {
    process: Child,
    api: Api,
    log: Arc<Mutex<String>>,
    reader: Option<JoinHandle<()>>,
}

impl Daemon {
    /// The command for a daemon on a free loopback port.
    pub fn command(data_dir: &Path) -> Command {
        warmfork(data_dir, &["serve", "--bind", "127.0.0.1:0"])
    }

    pub fn start(command: &mut Command) -> Self {
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut lines =
            BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let mut log = String::new();
        let address = lines.find_map(|line| {
            log += &format!("{line}\n");
            Some(
                line.split_once("listening on ")?
                    .1
                    .split_once("://")?
                    .1
                    .split('"')
                    .next()?
                    .to_owned(),
            )
        });
        let Some(address) = address else {
            panic!("the daemon ended with {:?}:\n{log}", process.wait())
        };
        let log = Arc::new(Mutex::new(log));
        let later = log.clone();
        let reader = std::thread::spawn(move || {
            lines.for_each(|line| *later.lock().unwrap() += &format!("{line}\n"))
        });
        Self { process, api: Api { address, headers: Vec::new() }, log, reader: Some(reader) }
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    pub fn stop(mut self, how: Signal) -> ExitStatus {
        signal(self.pid(), how);
        self.wait()
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.process.wait().unwrap()
    }

    /// Also gives its whole log.
    pub fn stop_and_read(mut self, how: Signal) -> (ExitStatus, String) {
        let (reader, log) = (self.reader.take().unwrap(), self.log.clone());
        let status = self.stop(how);
        reader.join().unwrap();
        (status, log.lock().unwrap().clone())
    }
}

impl Deref for Daemon {
    type Target = Api;

    fn deref(&self) -> &Api {
        &self.api
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            signal(self.pid(), Signal::INT);
            let _ = self.process.wait();
        }
    }
}
