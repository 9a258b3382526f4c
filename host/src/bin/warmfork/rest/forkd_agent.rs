//! forkd's agent protocol, on a loopback port for each sandbox: a line of JSON in, and one out.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use warmfork::{Eval, Exec, Limits, Sandbox};

use super::wire::{EvalReply, ExecReply, Pong};

const MAX_LINE_BYTES: u64 = 2 << 20;
const MAX_CONNECTIONS: usize = 32;
/// For a client to send its line, and to take the answer.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct Listeners(Arc<Mutex<HashMap<String, SocketAddr>>>);

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
enum Action {
    Ping,
    Exec { args: Vec<String>, timeout: Option<f64> },
    Eval { code: String },
}

impl Listeners {
    /// Begins to listen for a sandbox when its address is first asked for.
    pub fn address_of(&self, sandbox: &Sandbox) -> Result<SocketAddr> {
        let mut addresses = crate::lock(&self.0);
        if let Some(address) = addresses.get(sandbox.id()) {
            return Ok(*address);
        }
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let (address, listener) = (listener.local_addr()?, TcpListener::from_std(listener)?);
        addresses.insert(sandbox.id().into(), address);
        let (all, sandbox) = (self.clone(), sandbox.clone());
        tokio::spawn(async move {
            accept(&listener, &sandbox).await;
            crate::lock(&all.0).remove(sandbox.id());
        });
        Ok(address)
    }
}

async fn accept(listener: &TcpListener, sandbox: &Sandbox) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept(), if clients.len() < MAX_CONNECTIONS => match accepted {
                Ok((client, _)) => _ = clients.spawn(serve(client, sandbox.clone())),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
            Some(_) = clients.join_next() => {}
            () = sandbox.deleted() => return clients.detach_all(),
        }
    }
}

async fn serve(mut client: TcpStream, sandbox: Sandbox) -> Result<()> {
    let (mut line, mut reader) = (Vec::new(), BufReader::new((&mut client).take(MAX_LINE_BYTES)));
    tokio::time::timeout(PATIENCE, reader.read_until(b'\n', &mut line)).await??;
    let mut reply = answer(&line, &sandbox)
        .await
        .unwrap_or_else(|error| json!({"error": format!("{error:#}"), "exit_code": 1}));
    // Its clients take even a null `error` for a failure.
    reply.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
    Ok(tokio::time::timeout(PATIENCE, client.write_all(format!("{reply}\n").as_bytes())).await??)
}

async fn answer(line: &[u8], sandbox: &Sandbox) -> Result<Value> {
    Ok(match serde_json::from_slice(line)? {
        Action::Ping => json!(Pong::from(sandbox.ping().await?)),
        Action::Exec { args, timeout } => {
            let timeout = timeout.map(Duration::try_from_secs_f64).transpose()?;
            let limits = timeout.into_iter().fold(Limits::default(), Limits::timeout);
            let mut reply = ExecReply::from(sandbox.exec(Exec::new(args).limits(limits)).await?);
            // They show `error` only where there is no `stdout`.
            reply.stderr += reply.error.as_deref().unwrap_or("");
            json!(reply)
        }
        Action::Eval { code } => json!(EvalReply::from(sandbox.eval(Eval::cell(code)).await?)),
    })
}
