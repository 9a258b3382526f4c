//! The agent protocol: what a host reads from its guest, and an agent from its host.

use std::fmt::Debug;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use warmfork_protocol::*;

use crate::{Target, script};

pub const TARGET: Target = Target { name: "link", seeds, check, max_heap_bytes: 4 << 20 };

const SESSION: u64 = 7;
const HEADER_BYTES: usize = 20;

#[derive(Serialize, Deserialize)]
enum Step {
    /// Its sequence number is `skew` from the one that is due.
    Frame {
        skew: i8,
        acknowledged: u64,
        payload: Vec<u8>,
    },
    /// Arrives `piece` bytes at a time.
    Noise {
        bytes: Vec<u8>,
        piece: u8,
    },
    /// Our side sends a message.
    Send,
    Reconnect {
        is_greeted: bool,
    },
}

/// A link, and what it should know.
struct Peer<In> {
    link: Link<u8, In>,
    received: u64,
    sent: u64,
    acknowledged: u64,
    /// After noise the model no longer knows where frames start.
    is_modelled: bool,
}

fn check(input: &[u8]) -> bool {
    play::<Response>(input) | play::<Call>(input)
}

/// Whether a message arrived, and nothing was refused.
fn play<In: Serialize + DeserializeOwned + PartialEq + Debug>(input: &[u8]) -> bool {
    let link = Link::<u8, In>::new(MAX_REPLY_BYTES);
    let mut peer = Peer { link, received: 0, sent: 0, acknowledged: 0, is_modelled: true };
    peer.reconnect(true);
    script::steps(input).try_for_each(|step| peer.take(step)).is_ok() && peer.received > 0
}

impl<In: Serialize + DeserializeOwned + PartialEq + Debug> Peer<In> {
    fn take(&mut self, step: Step) -> Result<(), LinkError> {
        match step {
            Step::Frame { skew, acknowledged, payload } => {
                let sequence = (self.received + 1).saturating_add_signed(skew.into());
                let outcome = self.feed(&frame(sequence, acknowledged, &payload), 7);
                if self.is_modelled {
                    assert_eq!(outcome, expected(self.received, sequence, &payload));
                    self.acknowledged = self.acknowledged.max(acknowledged.min(self.sent));
                }
                self.received += outcome?.len() as u64;
            }
            Step::Noise { bytes, piece } => {
                self.is_modelled = false;
                self.received += self.feed(&bytes, usize::from(piece) + 1)?.len() as u64;
            }
            Step::Send => {
                self.link.send(&0);
                self.sent += 1;
            }
            Step::Reconnect { is_greeted } => self.reconnect(is_greeted),
        }
        Ok(())
    }

    fn feed(&mut self, bytes: &[u8], piece: usize) -> Result<Vec<In>, LinkError> {
        let mut messages = Vec::new();
        for piece in bytes.chunks(piece) {
            self.link.feed(piece);
            while let Some(incoming) = self.link.receive()? {
                let Incoming::Message(message) = incoming else { continue };
                let again = postcard::to_stdvec(&message).unwrap();
                assert_eq!(postcard::from_bytes(&again).as_ref(), Ok(&message));
                messages.push(message);
            }
        }
        Ok(messages)
    }

    /// Exactly what was not acknowledged is sent again.
    fn reconnect(&mut self, is_greeted: bool) {
        let greeting = [&b"WFRK"[..], &VERSION.to_le_bytes(), &SESSION.to_le_bytes()].concat();
        self.link.disconnect();
        self.link.greet(SESSION);
        let replayed = self.link.output().strip_prefix(&greeting[..]).unwrap();
        if !self.is_modelled {
            self.acknowledged = self.sent - (replayed.len() / (HEADER_BYTES + 1)) as u64;
        }
        let held = self.acknowledged + 1..=self.sent;
        assert!(held.flat_map(|it| frame(it, self.received, &[0])).eq(replayed.iter().copied()));
        self.is_modelled = is_greeted;
        if is_greeted {
            assert_eq!(self.feed(&greeting, 5), Ok(Vec::new()));
        }
    }
}

fn expected<In: DeserializeOwned>(
    received: u64,
    found: u64,
    payload: &[u8],
) -> Result<Vec<In>, LinkError> {
    match received + 1 {
        expected if found > expected => Err(LinkError::Gap { expected, found }),
        expected if found < expected => Ok(Vec::new()),
        _ => Ok(vec![postcard::from_bytes(payload).map_err(LinkError::Malformed)?]),
    }
}

fn frame(sequence: u64, acknowledged: u64, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_le_bytes();
    [&length[..], &sequence.to_le_bytes(), &acknowledged.to_le_bytes(), payload].concat()
}

fn seeds() -> Vec<Vec<u8>> {
    let (text, cpu_time) = (|| String::from("text"), Duration::from_millis(1500));
    let exception = Exception { class: text(), message: text(), traceback: text(), line: Some(3) };
    let ending = Some(Ending::Raised(exception));
    let argv = vec![text()];
    let state =
        ProcessState { id: 1, pid: 2, argv, has_terminal: true, ending, cpu_time, output: 0..4 };
    let change = Change::File { mode: 0o644, modified: Some(cpu_time), offset: 0, bytes: vec![1] };
    let edits = vec![Edit { path: text().into(), change }];
    let replies = [
        Reply::Status(Status::default()),
        Reply::Output(Stream::Stdout, text().into()),
        Reply::Callback { number: 1, request: text().into() },
        Reply::Service(ServiceState::default()),
        Reply::Edits(edits.clone()),
        Reply::Progress(state, vec![Piece { stream: Stream::Stderr, offset: 0, bytes: vec![1] }]),
    ];
    let requests = [
        Request::Edit { edits, owner: Some(text()) },
        Request::SetVariables([(text(), text())].into()),
        Request::Pipe(1, PipeOrder::Write(text().into())),
    ];
    let payloads = (replies.map(|reply| script::encode(&[Response { id: 1, reply }])).into_iter())
        .chain(requests.map(|request| script::encode(&[Call { id: 1, request }])));
    let conversation = |payload: Vec<u8>| {
        let framed = |skew| Step::Frame { skew, acknowledged: 1, payload: payload.clone() };
        script::encode(&[
            Step::Send,
            Step::Send,
            framed(0),
            Step::Reconnect { is_greeted: true },
            framed(-1),
            Step::Noise { bytes: frame(2, 2, &payload), piece: 2 },
        ])
    };
    payloads.map(conversation).collect()
}
