//! `warmfork shell`.

use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use ureq::http::Method;
use warmfork::Stream;

use super::client::{Daemon, escape};
use super::report;
use super::signals::Signals;
use crate::rest::wire::{Process, Window};

const ANY_SHELL: [&str; 3] = ["/bin/sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The sandbox
    id: String,
    /// Who runs it
    #[arg(short, long)]
    user: Option<String>,
    /// Where it starts
    #[arg(short, long)]
    workdir: Option<String>,
    /// A program and its arguments [default: bash, or else sh]
    #[arg(trailing_var_arg = true)]
    argv: Vec<String>,
    #[command(flatten)]
    daemon: Daemon,
}

/// Passes every key on, Ctrl-C too, until it is dropped.
struct RawMode(Termios);

#[derive(Clone)]
struct Remote {
    daemon: Arc<Daemon>,
    route: String,
}

impl Arguments {
    /// It has a terminal only if this command does.
    pub async fn run(self) -> Result<u8> {
        let (mut signals, mut resizes) = (Signals::catch()?, signal(SignalKind::window_change())?);
        let argv = if self.argv.is_empty() { ANY_SHELL.map(Into::into).into() } else { self.argv };
        let (has_terminal, kind) = (io::stdin().is_terminal(), std::env::var("TERM").ok());
        let request = json!({
            "args": argv, "user": self.user, "workdir": self.workdir, "stdin": true,
            "hold_output": true, "pty": has_terminal.then(window),
            "env": kind.filter(|_| has_terminal).map(|kind| json!({"TERM": kind})),
        });
        let route = format!("/v1/sandboxes/{}/processes", escape(&self.id));
        let process: Process = self.daemon.send(Method::POST, &route, Some(request))?;
        let remote =
            Remote { daemon: self.daemon.into(), route: format!("{route}/{}", process.id) };
        let _raw = has_terminal.then(RawMode::enter).transpose()?;
        let (typist, watcher) = (remote.clone(), remote.clone());
        std::thread::spawn(move || typist.pass_input());
        let mut output = tokio::task::spawn_blocking(move || watcher.show_output());
        loop {
            tokio::select! {
                status = &mut output => return status?,
                _ = resizes.recv() => remote.tell("resize", json!(window())),
                status = signals.next() => {
                    remote.hang_up();
                    return Ok(status);
                }
            }
        }
    }
}

impl Remote {
    fn tell(&self, verb: &str, body: Value) {
        let _ = self.daemon.send::<()>(Method::POST, &format!("{}/{verb}", self.route), Some(body));
    }

    fn hang_up(&self) {
        self.tell("signal", json!({"signal": "HUP"}));
    }

    fn pass_input(&self) -> Result<()> {
        let mut typed = vec![0; 64 << 10];
        loop {
            let count = io::stdin().read(&mut typed).unwrap_or(0);
            let target = format!("{}/stdin?close={}", self.route, count == 0);
            self.daemon.open(Method::POST, &target, &typed[..count])?;
            if count == 0 {
                return Ok(());
            }
        }
    }

    /// Returns its exit status.
    fn show_output(&self) -> Result<u8> {
        let reply =
            self.daemon.open(Method::GET, &format!("{}/output?follow=true", self.route), ())?;
        for line in BufReader::new(reply.into_body().into_reader()).lines() {
            let event: Value = serde_json::from_str(&line?)?;
            let text = |name: &str| event[name].as_str().unwrap_or_default();
            match text("event") {
                "output" => {
                    let stream =
                        if text("stream") == "stderr" { Stream::Stderr } else { Stream::Stdout };
                    if !report::write(stream, &STANDARD.decode(text("data"))?, "") {
                        self.hang_up();
                        return Ok(128 + SignalKind::pipe().as_raw_value() as u8);
                    }
                }
                "process" if text("outcome") != "not_started" => {
                    let code = event["exit_code"].as_i64().context("it has no exit status")?;
                    return Ok(if code < 0 { 128 - code } else { code } as u8);
                }
                _ => return Err(anyhow!(text("error").to_owned())),
            }
        }
        bail!("the connection to the daemon was lost")
    }
}

fn window() -> Window {
    let size = tcgetwinsize(io::stdin()).ok().filter(|size| size.ws_row > 0);
    size.map_or(Window { rows: 24, cols: 80 }, |size| Window {
        rows: size.ws_row,
        cols: size.ws_col,
    })
}

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
