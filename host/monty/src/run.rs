//! One snippet in one child, none of whose word is trusted.

use std::os::fd::OwnedFd;
use std::time::Duration;

use tokio::task::JoinSet;
use warmfork_monty_wire::{
    Job, MAX_CALLS_AT_ONCE, MAX_REQUEST_BYTES, Outcome, Raised, Reply, Report, decode, frame,
};
use warmfork_snippet::{Bridge, Ending, Exception, FILE_NAME, Failure, Ran, Snippet, Stream};

use crate::broken;
use crate::channel::Channel;
use crate::child::Child;

const MAX_OUTPUT_BYTES: usize = 1 << 30;
const FRAME_OVERHEAD_BYTES: usize = 64;

pub struct Run {
    child: Child,
    channel: Channel,
    bridge: Bridge,
    timeout: Duration,
    output_bytes: usize,
    has_called_back: bool,
}

impl Run {
    pub fn start(child: Child, socket: OwnedFd, snippet: Snippet) -> Result<Self, Failure> {
        let Snippet { source, wants_value, context, timeout, memory_bytes, bridge, .. } = snippet;
        let output_bytes = snippet.output_bytes.min(MAX_OUTPUT_BYTES);
        let max_frame_bytes = output_bytes.max(MAX_REQUEST_BYTES) + FRAME_OVERHEAD_BYTES;
        let mut channel = Channel::new(socket, max_frame_bytes).map_err(broken)?;
        channel.send(frame(&Job {
            source: &source,
            context: &context,
            file_name: FILE_NAME,
            wants_value,
            timeout,
            output_bytes,
            memory_bytes,
        }));
        Ok(Self { child, channel, bridge, timeout, output_bytes, has_called_back: false })
    }

    /// `check_parent` tells a child that crashed from one that was ended with its parent.
    pub async fn finish(
        mut self,
        check_parent: impl Fn() -> Result<(), Failure>,
    ) -> Result<Ran, Failure> {
        let Ok(served) = tokio::time::timeout(self.timeout, self.serve()).await else {
            return Ok(self.ran(Ending::TimedOut, self.child.cpu_time()));
        };
        if let Some((outcome, cpu_time)) = served? {
            return self.judge(outcome, cpu_time);
        }
        check_parent()?;
        self.judge(Outcome::lacks("a way to run this code: it crashed", None), Duration::ZERO)
    }

    /// Serves callbacks until the child reports its outcome, or goes without one.
    async fn serve(&mut self) -> Result<Option<(Outcome, Duration)>, Failure> {
        let mut calls = JoinSet::new();
        loop {
            let body = tokio::select! {
                body = self.channel.receive() => body.map_err(broken)?,
                Some(reply) = calls.join_next() => {
                    self.channel.send(reply.map_err(broken)?);
                    continue;
                }
            };
            let Some(body) = body else { return Ok(None) };
            match decode(&body).map_err(|_| broken("a child's frame is malformed"))? {
                Report::Finished { outcome, cpu_time } => return Ok(Some((outcome, cpu_time))),
                Report::Call { call, json } => {
                    // A reply holds its place until it is sent, or unread ones could pile up.
                    let open_calls = calls.len() + self.channel.unsent_frames();
                    if open_calls >= MAX_CALLS_AT_ONCE || json.len() > MAX_REQUEST_BYTES {
                        return Err(broken("a child went over the bridge's limits"));
                    }
                    self.has_called_back = true;
                    let reply = (self.bridge)(json.into());
                    calls.spawn(async move {
                        frame(&Reply { call, json: &String::from_utf8_lossy(&reply.await) })
                    });
                }
            }
        }
    }

    fn judge(&self, outcome: Outcome, cpu_time: Duration) -> Result<Ran, Failure> {
        let may_reject = !self.has_called_back;
        match outcome {
            Outcome::Done { value, is_cut } => {
                let mut ran = self.ran(Ending::Exited(0), cpu_time);
                let mut value = value.into_bytes();
                if is_cut || value.len() > self.output_bytes {
                    value.truncate(self.output_bytes);
                    ran.truncated.push(Stream::Value);
                }
                ran.output[Stream::Value as usize] = value;
                Ok(ran)
            }
            Outcome::Gap(gap) if may_reject => Err(Failure::Rejected(cut(gap.message, 512))),
            Outcome::Gap(raised) | Outcome::Raised(raised) => {
                Ok(self.ran(Ending::Raised(bounded(raised)), cpu_time))
            }
            Outcome::OutOfMemory { may_be_gap: true } if may_reject => {
                Err(Failure::Rejected("Monty lacks lazy iterators, and ran out of memory".into()))
            }
            Outcome::OutOfMemory { .. } => Ok(self.ran(Ending::OutOfMemory, cpu_time)),
            Outcome::Broken(reason) => Err(broken(cut(reason, 512))),
        }
    }

    fn ran(&self, ending: Ending, cpu_time: Duration) -> Ran {
        let (stdout, is_cut) = self.child.printed(self.output_bytes);
        let truncated = Vec::from_iter(is_cut.then_some(Stream::Stdout));
        Ran { ending, output: [stdout, Vec::new(), Vec::new()], truncated, cpu_time }
    }
}

fn bounded(Raised { class, message, traceback, line }: Raised) -> Exception {
    Exception {
        class: cut(class, 256),
        message: cut(message, 16 << 10),
        traceback: cut(traceback, 32 << 10),
        line,
    }
}

fn cut(mut text: String, limit: usize) -> String {
    text.truncate(text.floor_char_boundary(limit));
    text
}
