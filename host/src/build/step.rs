//! One step of a build: a command to run, or files to copy.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use warmfork_protocol::{Change, Edit, Request, Setting, Walk, next_batch};

use super::ignore::Ignored;
use crate::controller::Core;
use crate::execution::Listener;
use crate::guest::{CallError, Guest};
use crate::launch::{Launch, show_command};
use crate::log::Log;
use crate::{Config, Error, Exec, Limits, Network, blocking};

const MAX_LOG_BYTES: usize = 16 << 20;

/// A step of a build. It runs in a sandbox, as root unless it names a user.
#[derive(Debug, Clone)]
pub struct Step {
    action: Action,
    pub(super) user: Option<String>,
    timeout: Duration,
    network: Option<Network>,
    /// Where a recipe has it.
    pub(super) place: Option<String>,
    /// The recipe's folder.
    pub(super) context: Option<PathBuf>,
}

#[derive(Debug, Clone)]
enum Action {
    Run(Vec<String>),
    Copy { from: PathBuf, to: String },
}

impl Step {
    /// Runs a program with its arguments, which must exit with status 0. See [`crate::shell`].
    pub fn run(argv: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::of(Action::Run(argv.into_iter().map(Into::into).collect()))
    }

    /// Copies a file of the host's, or what a folder holds. A file goes into `to` if that ends in
    /// `/`. A relative `to` is in the working directory. The folder's `.dockerignore` applies.
    pub fn copy(from: impl Into<PathBuf>, to: impl Into<String>) -> Self {
        Self::of(Action::Copy { from: from.into(), to: to.into() })
    }

    /// Who runs the command, or owns the copies.
    pub fn user(self, user: impl Into<String>) -> Self {
        Self { user: Some(user.into()), ..self }
    }

    /// How long the command may take. The default is an hour.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Gives the command a network, which the snapshot does not keep.
    pub fn network(self, network: Network) -> Self {
        Self { network: Some(network), ..self }
    }

    fn of(action: Action) -> Self {
        Self {
            action,
            user: None,
            timeout: Duration::from_secs(3600),
            network: None,
            place: None,
            context: None,
        }
    }

    pub(super) fn copies(&self) -> bool {
        matches!(self.action, Action::Copy { .. })
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        if let Some(network) = &self.network {
            network.policy()?;
            if !network.credentials.is_empty() {
                return Err(Error::invalid("a step's network takes no credentials"));
            }
        }
        match &self.action {
            Action::Run(argv) => Exec::new(argv).check(),
            Action::Copy { to, .. } if to.is_empty() || to.contains('\0') => {
                Err(Error::invalid(format!("{to:?} is not a path to copy to")))
            }
            Action::Copy { .. } => Ok(()),
        }
    }

    pub(super) fn setting(&self, launch: &Launch) -> Setting {
        Setting { user: Some(self.user.clone().unwrap_or("0".into())), ..launch.setting() }
    }

    /// Stands for all that it will do. It reads every file to be copied, and so blocks.
    pub(super) fn digest(&self, launch: &Launch) -> Result<String, Error> {
        let what = match &self.action {
            Action::Run(argv) => match &self.network {
                Some(network) => serde_json::json!([argv, self.setting(launch), network.egress]),
                None => serde_json::json!([argv, self.setting(launch)]),
            },
            Action::Copy { from, to } => {
                let unreadable = |error| Error::invalid(format!("cannot {self}: {error}"));
                let mut reader = self.reader(from, to, launch).map_err(unreadable)?;
                while !reader.next().map_err(unreadable)?.is_empty() {}
                serde_json::json!([reader.digest(), self.user, launch.workdir])
            }
        };
        let workdirs_owner = launch.workdir.as_ref().and(launch.user.as_ref());
        Ok(serde_json::json!([what, workdirs_owner]).to_string())
    }

    fn reader(&self, from: &Path, to: &str, launch: &Launch) -> io::Result<Reader> {
        let mut target = Path::new(launch.workdir.as_deref().unwrap_or("/")).join(to);
        if (to.ends_with('/') || to == ".") && !from.is_dir() {
            target.extend(from.file_name());
        }
        let ignored = Ignored::in_folder(self.context.as_deref().unwrap_or(from))?;
        let walk = Walk::copy(from.into(), target.components().collect(), move |path| {
            ignored.covers(path)
        });
        Ok(Reader { walk, hasher: blake3::Hasher::new() })
    }

    pub(super) async fn carry_out(
        &self,
        guest: &Guest,
        (launch, digest): (&Launch, &str),
        core: &Core,
        log: &Log,
    ) -> Result<(), CallError> {
        let config = &core.config;
        make_workdir(guest, launch, config).await?;
        let Some(network) = &self.network else {
            return self.act(guest, (launch, digest), config, log).await;
        };
        let network = core.take_network(network).await.map_err(CallError::Host)?;
        guest.command(Request::Connect, config.limit(30)).await?;
        guest.plug_into(&network).await?;
        self.act(guest, (launch, digest), config, log).await?;
        guest.command(Request::Disconnect, config.limit(30)).await
    }

    async fn act(
        &self,
        guest: &Guest,
        (launch, digest): (&Launch, &str),
        config: &Config,
        log: &Log,
    ) -> Result<(), CallError> {
        match &self.action {
            Action::Run(argv) => {
                let timeout = self.timeout.saturating_mul(config.time_scale.max(1));
                let limits = Limits::default().timeout(timeout).output_bytes(MAX_LOG_BYTES);
                let limits = limits.for_agent(guest.patience).map_err(CallError::Host)?;
                let (argv, mut setting, shown) = (argv.clone(), self.setting(launch), log.clone());
                // Without a VM, its sandbox has already been given the one user that it can have.
                setting.user.take_if(|_| guest.enclosure.vm().is_none());
                let listener = Listener(Arc::new(move |_, bytes| shown.output(bytes)));
                let request = Request::Exec { argv, limits, setting, stdin: Vec::new() };
                match guest.run(request, limits.timeout, Some(listener), None).await?.outcome {
                    outcome if outcome.is_success() => Ok(()),
                    outcome => {
                        Err(CallError::Failed(log.explain(&format!("it {}", outcome.describe()))))
                    }
                }
            }
            Action::Copy { from, to } => {
                let unreadable = |error: io::Error| CallError::Failed(error.to_string());
                let mut reader = self.reader(from, to, launch).map_err(unreadable)?;
                loop {
                    let batch;
                    (batch, reader) = blocking(move || (reader.next(), reader)).await;
                    let edits = batch.map_err(unreadable)?;
                    if edits.is_empty() {
                        break;
                    }
                    let request = Request::Edit { edits, owner: self.user.clone() };
                    guest.command(request, config.limit(60)).await?;
                }
                // Or the cache would hold them under the name of what they were.
                match digest.contains(&reader.digest()) {
                    true => Ok(()),
                    false => Err(CallError::Failed("the files changed during the build".into())),
                }
            }
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.action {
            Action::Run(argv) => write!(formatter, "run `{}`", show_command(argv)),
            Action::Copy { from, to } => write!(formatter, "copy {} to {to}", from.display()),
        }
    }
}

/// It is the snapshot's user's, unless a later step has yet to make that user.
async fn make_workdir(guest: &Guest, launch: &Launch, config: &Config) -> Result<(), CallError> {
    let Some(workdir) = &launch.workdir else { return Ok(()) };
    let make = |owner| {
        let change = Change::Folder { mode: 0o755, is_emptied: false };
        let edits = vec![Edit { path: workdir.clone().into(), change }];
        guest.command(Request::Edit { edits, owner }, config.limit(60))
    };
    match make(launch.user.clone()).await {
        Err(CallError::Failed(_)) => make(None).await,
        made => made,
    }
}

/// Reads the files to copy, and hashes them as it goes.
struct Reader {
    walk: Walk,
    hasher: blake3::Hasher,
}

impl Reader {
    fn next(&mut self) -> io::Result<Vec<Edit>> {
        let batch = next_batch(&mut self.walk)?;
        self.hasher.update(&postcard::to_stdvec(&batch).map_err(io::Error::other)?);
        Ok(batch)
    }

    fn digest(&self) -> String {
        self.hasher.finalize().to_hex().to_string()
    }
}
