//! HTTP/1 between one connection of the guest's and one to its server. Bodies are streamed.

use std::io;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http_body_util::Either;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self as client, SendRequest};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1 as server;
use hyper::service::service_fn;
use hyper::upgrade::{self, OnUpgrade};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::flow::Flow;
use super::request::{self, Refusal};
use crate::lock;
use crate::policy::Domain;

const TLS_TIME: Duration = Duration::from_secs(30);
/// Also the most that a message's head may take.
const BUFFER: usize = 128 << 10;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

type Reply = Response<Either<Incoming, String>>;

struct Proxy {
    flow: Arc<Flow>,
    secure_name: Option<Domain>,
    /// Locked from a request until the head of its response. An error is why there is no server.
    server: tokio::sync::Mutex<Result<SendRequest<Incoming>, String>>,
    upgrade: Mutex<Option<(OnUpgrade, OnUpgrade)>>,
}

/// With a `secure_name`, both connections are TLS for that name.
pub(super) async fn serve(
    flow: Arc<Flow>,
    guest: DuplexStream,
    server: TcpStream,
    secure_name: Option<Domain>,
) -> io::Result<()> {
    // HTTP shows by itself where a message was cut, and hyper ends a connection by dropping it.
    rustix::net::sockopt::set_socket_linger(&server, None)?;
    let (guest, server): (Box<dyn Stream>, io::Result<Box<dyn Stream>>) = match &secure_name {
        None => (Box::new(guest), Ok(Box::new(server))),
        Some(name) => {
            let config = flow.gateway.authority.server(name).map_err(io::Error::other)?;
            let accepting = timeout(TLS_TIME, TlsAcceptor::from(config).accept(guest));
            let (guest, server) = tokio::join!(accepting, secure(&flow, name, server));
            (Box::new(guest??), server)
        }
    };
    let mut connection = JoinSet::new();
    let server = match server {
        Ok(stream) => {
            let mut builder = client::Builder::new();
            builder.preserve_header_case(true).max_buf_size(BUFFER);
            let shaken = builder.handshake(TokioIo::new(stream)).await;
            let (sender, driver) = shaken.map_err(io::Error::other)?;
            connection.spawn(driver.with_upgrades());
            Ok(sender)
        }
        // The guest is told in a response, which says more than a failed handshake would.
        Err(error) => Err(format!("no secure connection to the server: {error}")),
    };
    let proxy = Proxy { flow, secure_name, server: server.into(), upgrade: Mutex::default() };
    Arc::new(proxy).run(guest, &mut connection).await
}

async fn secure(flow: &Flow, name: &Domain, server: TcpStream) -> io::Result<Box<dyn Stream>> {
    let config = flow.gateway.authority.client().await.map_err(io::Error::other)?;
    let name = ServerName::try_from(name.to_string()).map_err(io::Error::other)?;
    Ok(Box::new(timeout(TLS_TIME, TlsConnector::from(config).connect(name, server)).await??))
}

impl Proxy {
    async fn run(
        self: Arc<Self>,
        guest: Box<dyn Stream>,
        connection: &mut JoinSet<hyper::Result<()>>,
    ) -> io::Result<()> {
        let shared = self.clone();
        let service = service_fn(move |request| shared.clone().forward(request));
        let mut builder = server::Builder::new();
        builder.preserve_header_case(true).auto_date_header(false);
        builder.half_close(true).max_buf_size(BUFFER);
        let mut serving =
            pin!(builder.serve_connection(TokioIo::new(guest), service).with_upgrades());
        let hung_up = async {
            connection.join_next().await?.ok();
            // The connection also ends by an upgrade, which only its response tells.
            drop(self.server.lock().await);
            lock(&self.upgrade).is_none().then_some(())
        };
        let served = tokio::select! {
            served = &mut serving => served,
            Some(()) = hung_up => {
                serving.as_mut().graceful_shutdown();
                serving.await
            }
        };
        match served {
            // hyper has answered that with a 400, which a reset might overtake.
            Err(error) if error.is_parse() => return Ok(()),
            served => served.map_err(io::Error::other)?,
        }
        let Some((guest, server)) = lock(&self.upgrade).take() else { return Ok(()) };
        let (guest, server) = tokio::try_join!(guest, server).map_err(io::Error::other)?;
        let (mut guest, mut server) = (TokioIo::new(guest), TokioIo::new(server));
        match tokio::io::copy_bidirectional(&mut guest, &mut server).await {
            // Many peers leave without TLS's farewell, and their last bytes are still on the way.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
            copied => copied.map(drop),
        }
    }

    /// An error closes the guest's connection unanswered, as the server did ours.
    async fn forward(self: Arc<Self>, mut request: Request<Incoming>) -> hyper::Result<Reply> {
        let mut server = self.server.lock().await;
        let server = match &mut *server {
            Ok(server) => server,
            Err(reason) => return Ok(refuse((StatusCode::BAD_GATEWAY, reason.clone()))),
        };
        server.ready().await?;
        if let Err(refusal) = request::prepare(&self.flow, self.secure_name.as_ref(), &mut request)
        {
            return Ok(refuse(refusal));
        }
        let guests_upgrade = upgrade::on(&mut request);
        let mut response = server.send_request(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            *lock(&self.upgrade) = Some((guests_upgrade, upgrade::on(&mut response)));
        }
        Ok(response.map(Either::Left))
    }
}

fn refuse((status, reason): Refusal) -> Reply {
    let mut reply = Response::new(Either::Right(format!("warmfork: {reason}\n")));
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    reply
}
