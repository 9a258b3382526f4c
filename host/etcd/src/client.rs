//! Calls, to whichever endpoint answers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::body::{Bytes, Incoming};
use hyper::http::uri::Authority;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, RootCertStore};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::wire::{self, Keys, integer};
use crate::{Entry, Error, Lease, MAX_OPERATIONS, Revision, Transaction, with_causes};

const PAGE_KEYS: usize = 500;

pub struct Etcd {
    http: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    scheme: &'static str,
    endpoints: Vec<Authority>,
    current: AtomicUsize,
    patience: Duration,
    pub(crate) root: String,
}

/// Keys as they all were at one revision.
pub struct Listing<T> {
    pub entries: Vec<Entry<T>>,
    pub revision: Revision,
}

/// Connections that fail within a few `patience` if the other machine vanishes.
/// A server's certificate must bear any `name`, in place of the host in its URL.
pub fn connector(
    tls: Option<ClientConfig>,
    name: Option<ServerName<'static>>,
    patience: Duration,
) -> HttpsConnector<HttpConnector> {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connect_timeout(Some(patience));
    connector.set_keepalive(Some(patience));
    connector.set_keepalive_interval(Some(patience));
    connector.set_keepalive_retries(Some(3));
    #[expect(deprecated, reason = "the program chooses the provider")]
    let unused = || ClientConfig::builder().with_root_certificates(RootCertStore::empty());
    let tls = tls.unwrap_or_else(|| unused().with_no_client_auth());
    let secured = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    let names = name.into_iter().map(FixedServerNameResolver::new);
    names
        .fold(secured, |it, name| it.with_server_name_resolver(name))
        .enable_http1()
        .wrap_connector(connector)
}

impl Etcd {
    /// It connects on first use. `patience` limits each call.
    pub fn new(url: &str, tls: Option<ClientConfig>, patience: Duration) -> Result<Self, Error> {
        let (endpoints, name) = parse(url).ok_or_else(|| {
            // What stands before an `@` would be a password.
            Error::Url(url.rsplit('@').next().unwrap_or(url).into())
        })?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let http = Client::builder(TokioExecutor::new()).build(connector(tls, None, patience / 2));
        Ok(Self { http, scheme, endpoints, current: 0.into(), patience, root: format!("/{name}/") })
    }

    pub fn endpoints(&self) -> &[Authority] {
        &self.endpoints
    }

    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<Entry<T>>, Error> {
        let request = Keys::One(key.into()).in_request(&self.root, json!({}));
        Ok(wire::entries(&self.root, &self.call("kv/range", &request).await?)?.pop())
    }

    /// An answer for each key.
    pub async fn get_each<T: DeserializeOwned>(
        &self,
        keys: &[String],
    ) -> Result<Vec<Option<Entry<T>>>, Error> {
        let mut found = Vec::new();
        for keys in keys.chunks(MAX_OPERATIONS) {
            let reads =
                keys.iter().cloned().map(Keys::One).fold(Default::default(), Transaction::read);
            for answer in self.transact(reads).await?.unwrap_or_default() {
                found.push(wire::entries(&self.root, &answer["response_range"])?.pop());
            }
        }
        Ok(found)
    }

    pub async fn list<T: DeserializeOwned>(&self, prefix: &str) -> Result<Listing<T>, Error> {
        self.list_changed(prefix, 0).await
    }

    /// Only the keys that have changed since the revision `after`.
    pub async fn list_changed<T: DeserializeOwned>(
        &self,
        prefix: &str,
        after: Revision,
    ) -> Result<Listing<T>, Error> {
        // With a filter etcd reads all that is left for each page, so then there is only one.
        let fields = match after {
            0 => json!({"limit": PAGE_KEYS}),
            _ => json!({"min_mod_revision": (after + 1).to_string()}),
        };
        let mut request = Keys::Under(prefix.into()).in_request(&self.root, fields);
        let mut listing = Listing { entries: Vec::new(), revision: 0 };
        loop {
            let page = self.call("kv/range", &request).await?;
            listing.entries.extend(wire::entries(&self.root, &page)?);
            if listing.revision == 0 {
                listing.revision = integer(&page["header"]["revision"]);
            }
            let Some(last) = listing.entries.last().filter(|_| page["more"] == true) else {
                return Ok(listing);
            };
            request["key"] = wire::encode(format!("{}{}\0", self.root, last.key).as_bytes());
            request["revision"] = listing.revision.to_string().into();
        }
    }

    /// The revision that it made, if its conditions held. After an error it may have been made.
    pub async fn commit(&self, transaction: Transaction) -> Result<Option<Revision>, Error> {
        let reply = self.call("kv/txn", &transaction.into_request(&self.root)).await?;
        Ok((reply["succeeded"] == true).then(|| integer(&reply["header"]["revision"])))
    }

    /// Also gives what lay under `prefix` just after it.
    pub async fn commit_and_list<T: DeserializeOwned>(
        &self,
        transaction: Transaction,
        prefix: &str,
    ) -> Result<Option<Vec<Entry<T>>>, Error> {
        let answers = self.transact(transaction.read(Keys::Under(prefix.into()))).await?;
        let last = answers.and_then(|mut answers| answers.pop());
        last.map(|answer| wire::entries(&self.root, &answer["response_range"])).transpose()
    }

    pub async fn grant(&self, time: Duration) -> Result<Lease, Error> {
        let reply = self.call("lease/grant", &json!({"TTL": time.as_secs()})).await?;
        Ok(Lease(integer(&reply["ID"])))
    }

    /// Whether it was still there to renew.
    pub async fn renew(&self, lease: Lease) -> Result<bool, Error> {
        let reply = self.call("lease/keepalive", &json!({"ID": lease.0.to_string()})).await?;
        match &reply["result"] {
            Value::Null => Err(self.refused(&reply)),
            result => Ok(integer(&result["TTL"]) > 0),
        }
    }

    pub async fn revoke(&self, lease: Lease) -> Result<(), Error> {
        self.call("lease/revoke", &json!({"ID": lease.0.to_string()})).await.map(drop)
    }

    async fn transact(&self, transaction: Transaction) -> Result<Option<Vec<Value>>, Error> {
        let mut reply = self.call("kv/txn", &transaction.into_request(&self.root)).await?;
        let answers = serde_json::from_value(reply["responses"].take()).unwrap_or_default();
        Ok((reply["succeeded"] == true).then_some(answers))
    }

    async fn call(&self, method: &str, request: &Value) -> Result<Value, Error> {
        let body = self.send(method, request).await?;
        self.read(body).await
    }

    async fn read(&self, body: Incoming) -> Result<Value, Error> {
        let bytes = timeout(self.patience, body.collect()).await.ok().and_then(Result::ok);
        let bytes =
            bytes.ok_or_else(|| self.unreachable("its reply was cut off".into()))?.to_bytes();
        let first = serde_json::Deserializer::from_slice(&bytes).into_iter().next();
        first.and_then(Result::ok).ok_or_else(|| {
            self.unreachable(
                "what answers is not etcd 3.4 or later with its JSON gateway on".into(),
            )
        })
    }

    /// Goes on to the next endpoint only if nothing was sent to the last.
    pub(crate) async fn send(&self, method: &str, request: &Value) -> Result<Incoming, Error> {
        let (body, mut left) = (Bytes::from(request.to_string()), self.endpoints.len());
        loop {
            let current = self.current.load(Ordering::Relaxed);
            let endpoint = &self.endpoints[current];
            let request = Request::post(format!("{}://{endpoint}/v3/{method}", self.scheme))
                // A member that has lost its leader then says so, and does not leave a watch silent.
                .header("Grpc-Metadata-Hasleader", "true")
                .body(Full::new(body.clone()))
                .expect("the endpoint has been parsed");
            let (error, is_unsent) = match timeout(self.patience, self.http.request(request)).await
            {
                Ok(Ok(reply)) if reply.status().is_success() => return Ok(reply.into_body()),
                Ok(Ok(reply)) => match self.read(reply.into_body()).await {
                    Ok(reason) => (self.refused(&reason), false),
                    Err(error) => (error, false),
                },
                Ok(Err(error)) => (self.unreachable(with_causes(&error)), error.is_connect()),
                Err(_) => (self.unreachable(format!("no answer in {:?}", self.patience)), false),
            };
            let (next, order) = ((current + 1) % self.endpoints.len(), Ordering::Relaxed);
            let _ = self.current.compare_exchange(current, next, order, order);
            left -= 1;
            if left == 0 || !is_unsent {
                return Err(error);
            }
        }
    }

    fn endpoint(&self) -> String {
        self.endpoints[self.current.load(Ordering::Relaxed)].to_string()
    }

    pub(crate) fn unreachable(&self, cause: String) -> Error {
        Error::Unreachable { endpoint: self.endpoint(), cause }
    }

    pub(crate) fn refused(&self, reply: &Value) -> Error {
        let message = reply["message"].as_str().or(reply["error"]["message"].as_str());
        let reason = message.map_or_else(|| format!("{:.200}", reply.to_string()), Into::into);
        Error::Refused { endpoint: self.endpoint(), reason }
    }
}

fn parse(url: &str) -> Option<(Vec<Authority>, &str)> {
    let rest = url.trim().strip_prefix("etcd://").filter(|rest| !rest.contains('@'))?;
    let rest = rest.trim_end_matches('/');
    let (hosts, name) = rest.split_once('/').unwrap_or((rest, "warmfork"));
    let endpoint = |text: &str| text.parse().ok().filter(|it: &Authority| it.port().is_some());
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    hosts.split(',').map(endpoint).collect::<Option<_>>().zip(is_plain.then_some(name))
}
