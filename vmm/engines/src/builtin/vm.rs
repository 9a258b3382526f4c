//! A guest of our own monitor, and the controller's side of its captures.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use tokio::net::UnixStream;
use tokio::sync::Mutex;
use warmfork_control::builtin::{Command, MAX_TRIMMED_BYTES, Reply};
use warmfork_layers::{BLOCK_BYTES, Runs, Stack, sparse};

use crate::engine::{await_acceptance, blocking};
use crate::error::During;
use crate::habits::Watch;
use crate::jail::{AsyncChannel, Caller, Jail};
use crate::overlays::Overlays;
use crate::{Changed, Error, KeptVm, Pager, Parcel, Targets, Throttle, Vm, adoption};

/// Copying ends when a round leaves no more than this,
const SETTLED_BYTES: u64 = 1 << 20;
/// or more than half of what the one before did, or after this many.
const MAX_ROUNDS: usize = 8;
const PIPE_BYTES: usize = 1 << 20;
/// From its first call, so that a child that is deleted soon is spared it.
const TRIM_DELAY: Duration = Duration::from_millis(500);
const SAVING: &str = "saving the memory";

pub(crate) struct BuiltinVm {
    pub jail: Jail,
    pub monitor: Arc<Caller>,
    pub pager: Option<Pager>,
    pub overlays: Overlays,
    pub watch: Option<Watch>,
    pub wants_trim: bool,
    calls_ended: AtomicU64,
    /// From a save until its export: the state, and the pipe of the last batch.
    saved: Mutex<Option<(File, PipeReader)>>,
}

impl BuiltinVm {
    pub fn new(jail: Jail, channel: AsyncChannel, overlays: Overlays) -> Self {
        let (pager, watch, wants_trim, calls_ended, saved) = Default::default();
        Self {
            jail,
            monitor: Caller::new(channel).into(),
            pager,
            overlays,
            watch,
            wants_trim,
            calls_ended,
            saved,
        }
    }

    async fn command(
        &self,
        action: &'static str,
        command: Command,
        files: &[BorrowedFd<'_>],
    ) -> Result<Reply, Error> {
        Ok(self.monitor.call(action, &command, files).await?.0)
    }

    /// Stores the batch that `command` has the monitor send.
    async fn transfer(
        &self,
        command: Command,
        (reader, writer): (PipeReader, Option<PipeWriter>),
        target: &Arc<File>,
    ) -> Result<(Reply, Runs), Error> {
        let send = async move {
            self.command("send its pages", command, writer.as_ref().map(AsFd::as_fd).as_slice())
                .await
        };
        let target = target.clone();
        match tokio::join!(send, blocking(move || receive_batch(reader, &target))) {
            // When either end fails so does the other, but with no cause to tell.
            (Err(error), Err(cut)) if cut.kind() == io::ErrorKind::UnexpectedEof => Err(error),
            (reply, runs) => runs.during(SAVING).and_then(|runs| Ok((reply?, runs))),
        }
    }

    async fn copy_until_settled(&self, target: &Arc<File>) -> Result<Runs, Error> {
        let (mut copied, mut is_first, mut before) = (Vec::new(), true, u64::MAX);
        let mut rounds = 0;
        while rounds < MAX_ROUNDS {
            let (reader, writer) = pipe()?;
            let command = Command::Precopy { is_first: std::mem::take(&mut is_first) };
            let (reply, runs) = self.transfer(command, (reader, Some(writer)), target).await?;
            copied.extend(runs.iter().cloned());
            match reply {
                Reply::RoundEnded(left) if left <= SETTLED_BYTES || left > before / 2 => break,
                Reply::RoundEnded(left) => (before, rounds) = (left, rounds + 1),
                _ => {}
            }
        }
        Ok(copied.into_iter().collect())
    }
}

fn private_bytes(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.split_once("\nRssAnon:")?.1.split_whitespace().next()?;
    kib.parse().ok().map(|kib: u64| kib << 10)
}

#[async_trait]
impl Vm for BuiltinVm {
    fn jail(&self) -> &Jail {
        &self.jail
    }

    fn pager(&self) -> Option<&Pager> {
        self.pager.as_ref()
    }

    async fn note_progress(&self) {
        let calls = self.calls_ended.fetch_add(1, Ordering::Relaxed);
        if let Some(watch) = &self.watch {
            watch.look().await;
        }
        if calls == 1 && self.wants_trim {
            let (monitor, pid) = (Arc::downgrade(&self.monitor), self.jail.pid());
            tokio::spawn(async move {
                tokio::time::sleep(TRIM_DELAY).await;
                // Even a trim that is refused takes the dirty log, from which no balloon can then strike a page.
                private_bytes(pid).filter(|&bytes| bytes <= MAX_TRIMMED_BYTES)?;
                monitor.upgrade()?.call::<Reply>("trim", &Command::Trim, &[]).await.ok()
            });
        }
    }

    fn keep(&self, files: &mut Parcel) -> io::Result<KeptVm> {
        super::Kept::of(self, files).map(adoption::Kept::Builtin).map(KeptVm)
    }

    async fn connect(&self, port: u32) -> Result<UnixStream, Error> {
        let action = "connect to the guest";
        let (near, far) = UnixStream::pair().during(action)?;
        self.command(action, Command::Connect { port }, &[far.as_fd()]).await?;
        drop(far);
        await_acceptance(near).await.during(action)
    }

    async fn check_monitor(&self) -> Result<(), Error> {
        self.command("answer", Command::Ping, &[]).await.map(drop)
    }

    async fn throttle(&self, throttle: Throttle) -> Result<(), Error> {
        let (millicores, rates) = throttle.checked()?;
        let limit = async {
            self.jail.limit_cpu(millicores).await?;
            self.command("limit the disk", Command::LimitDisk(rates), &[]).await.map(drop)
        };
        self.jail.unless_stopped(limit).await
    }

    async fn precopy(&self, targets: &Targets) -> Result<Option<Runs>, Error> {
        self.saved.lock().await.take();
        self.overlays.export_leftovers(&targets.disk).await?;
        self.overlays.prepare()?;
        self.jail.unless_stopped(self.copy_until_settled(&targets.memory)).await.map(Some)
    }

    async fn save(&self) -> Result<Duration, Error> {
        let action = "save the guest";
        let (state, overlay) = (self.overlays.jailer().scratch_file()?, self.overlays.next()?);
        let (reader, writer) = pipe()?;
        self.jail.make_room_for_capture(true);
        let files = [state.as_fd(), overlay.as_fd(), writer.as_fd()];
        let reply = self.jail.unless_stopped(self.command(action, Command::Save, &files)).await?;
        let Reply::Paused(paused_for) = reply else { return Err(wrong_answer(action)) };
        *self.saved.lock().await = Some((state, reader));
        Ok(paused_for)
    }

    async fn export(&self, targets: &Targets) -> Result<Changed, Error> {
        let saved = self.saved.lock().await.take();
        let (state, reader) = saved.ok_or(io::ErrorKind::NotFound).during(SAVING)?;
        let last_batch = self.transfer(Command::Flush, (reader, None), &targets.memory);
        let (_, memory) = self.jail.unless_stopped(last_batch).await?;
        let files = targets.clone();
        blocking(move || files.copy_state(&state)).await.during("saving the state")?;
        Ok(Changed { memory, disk: self.overlays.export(&targets.disk).await? })
    }

    async fn commit(&self, disk: Stack) -> Result<(), Error> {
        self.jail.make_room_for_capture(false);
        let files: Vec<_> = disk.descriptors().collect();
        self.command("end the capture", Command::Commit, &files).await?;
        self.overlays.commit();
        Ok(())
    }
}

pub(super) fn wrong_answer(action: &'static str) -> Error {
    Error::Refused { action, reason: "it gave the wrong kind of answer".into() }
}

fn pipe() -> Result<(PipeReader, PipeWriter), Error> {
    let (reader, writer) = io::pipe().during("making a pipe")?;
    // A smaller one only takes more turns.
    let _ = rustix::pipe::fcntl_setpipe_size(&reader, PIPE_BYTES);
    Ok((reader, writer))
}

/// Nothing that a monitor sends is believed: it can write only whole pages, within `target`.
fn receive_batch(pipe: PipeReader, target: &File) -> io::Result<Runs> {
    let size = sparse::length(target)?;
    let read_words = |count: u64| {
        let mut bytes = vec![0; 8 * count as usize];
        (&pipe).read_exact(&mut bytes)?;
        io::Result::Ok(bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)).collect())
    };
    let [count]: [u64; 1] = Vec::try_into(read_words(1)?).expect("one word was read");
    let edges: Vec<u64> = read_words(2 * count.min(size / BLOCK_BYTES))?;
    let is_sound = |edge: &u64| *edge <= size && edge.is_multiple_of(BLOCK_BYTES);
    if !edges.is_sorted() || !edges.iter().all(is_sound) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "pages outside the memory"));
    }
    let runs: Runs = edges.as_chunks().0.iter().map(|&[start, end]| start..end).collect();
    runs.iter().try_for_each(|run| sparse::fill_from_pipe(pipe.as_fd(), target, run.clone()))?;
    // The pipe closes only when a fork of the monitor has given its memory back.
    (&pipe).read(&mut [0]).map(|_| runs)
}
