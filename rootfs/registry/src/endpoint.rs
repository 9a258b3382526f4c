//! One repository on one server, the registry or a mirror: schemes, redirects and statuses.

use std::fmt::Display;
use std::io::Read;
use std::sync::{Mutex, OnceLock, PoisonError};

use ureq::http::{Method, Request, StatusCode, Uri};

use crate::auth::Session;
use crate::location::{self, is_loopback, is_same_origin};
use crate::reference::DOCKER_HUB;
use crate::retry::{Failure, asked_wait};
use crate::{Client, Error, Mirror};

const MAX_REDIRECTS: usize = 10;

pub(crate) type Response = ureq::http::Response<ureq::Body>;

pub(crate) struct Endpoint {
    pub client: Client,
    /// As people and Docker's `config.json` know it.
    pub name: String,
    pub repository: String,
    host: String,
    prefix: String,
    /// Unset until an answer shows which one an insecure host speaks.
    scheme: OnceLock<&'static str>,
    session: Mutex<Session>,
}

pub(crate) struct Call<'a> {
    method: Method,
    /// A whole address, or a path below the repository.
    target: &'a str,
    headers: Vec<(&'static str, &'a str)>,
    body: &'a [u8],
    /// Whether a token for it must allow a push.
    pushing: bool,
}

impl<'a> Call<'a> {
    pub fn new(method: Method, target: &'a str) -> Self {
        let pushing = !matches!(method, Method::GET | Method::HEAD);
        Self { method, target, headers: Vec::new(), body: &[], pushing }
    }

    /// Some registries give no token to read a repository that the push has yet to create.
    pub fn ahead_of_push(self) -> Self {
        Self { pushing: true, ..self }
    }

    pub fn header(mut self, name: &'static str, value: &'a str) -> Self {
        self.headers.push((name, value));
        self
    }

    pub fn body(self, media_type: &'a str, body: &'a [u8]) -> Self {
        Self { body, ..self.header("content-type", media_type) }
    }
}

impl Endpoint {
    pub fn registry(client: &Client, name: &str, repository: &str) -> Self {
        Self {
            client: client.clone(),
            name: name.into(),
            repository: repository.into(),
            host: if name == DOCKER_HUB { "registry-1.docker.io" } else { name }.into(),
            prefix: String::new(),
            scheme: if client.is_insecure(name) { OnceLock::new() } else { "https".into() },
            session: Mutex::default(),
        }
    }

    pub fn mirror(client: &Client, mirror: &Mirror, repository: &str) -> Self {
        let plain = Self::registry(client, &mirror.host, repository);
        Self { prefix: mirror.prefix.clone(), scheme: mirror.scheme.into(), ..plain }
    }

    /// Makes one try, and logs in if asked to. The answer may have any status.
    pub fn send(&self, call: &Call) -> Result<Response, Failure> {
        let session = || self.session.lock().unwrap_or_else(PoisonError::into_inner);
        let mut logins = 0;
        loop {
            let authorization = session().header(self)?;
            let (url, response) = self.send_by_either_scheme(call, authorization.as_deref())?;
            // A host that we were sent on to must not choose where the password goes.
            if response.status() != StatusCode::UNAUTHORIZED || !self.owns(&url) || logins == 2 {
                return Ok(response);
            }
            session().answer(self, response.headers(), authorization.as_deref(), call.pushing)?;
            logins += 1;
        }
    }

    pub fn send_to_token_server(
        &self,
        call: &Call,
        password: Option<&str>,
    ) -> Result<Response, Failure> {
        let url = self.locate(&self.root(self.known_scheme())?, call.target)?;
        let home = url.clone();
        Ok(self.follow(call, url, password, &home)?.1)
    }

    fn send_by_either_scheme(
        &self,
        call: &Call,
        authorization: Option<&str>,
    ) -> Result<(Uri, Response), Failure> {
        let send = |scheme| {
            let root = self.root(scheme)?;
            self.follow(call, self.locate(&root, call.target)?, authorization, &root)
        };
        if let Some(scheme) = self.scheme.get() {
            return send(scheme);
        }
        let [first, second] =
            if is_loopback(&self.host) { ["http", "https"] } else { ["https", "http"] };
        // A server that wants TLS hangs up on plain HTTP, or answers 400.
        let (scheme, answer) = match send(first) {
            Ok(answer) if answer.1.status() != StatusCode::BAD_REQUEST => (first, answer),
            doubtful => match send(second) {
                Ok(answer) => (second, answer),
                Err(_) => return doubtful,
            },
        };
        let _ = self.scheme.set(scheme);
        Ok(answer)
    }

    /// Follows redirects. `authorization` goes only to the scheme, host and port of `home`.
    fn follow(
        &self,
        call: &Call,
        mut url: Uri,
        authorization: Option<&str>,
        home: &Uri,
    ) -> Result<(Uri, Response), Failure> {
        for _ in 0..=MAX_REDIRECTS {
            let authorization = authorization.filter(|_| is_same_origin(&url, home));
            let mut request = Request::builder().method(&call.method).uri(&url);
            for (name, value) in
                call.headers.iter().copied().chain(authorization.map(|it| ("authorization", it)))
            {
                request = request.header(name, value);
            }
            let request = request.body(call.body).map_err(|cause| self.misbehaved(cause))?;
            let response = self.client.run(request).map_err(|cause| self.broken(cause))?;
            let location = header(&response, "location");
            let Some(location) = location.filter(|_| response.status().is_redirection()) else {
                return Ok((url, response));
            };
            url = self.locate(&url, location)?;
            // An identity token travels in the body of a POST.
            if call.method == Method::POST && !call.body.is_empty() && !is_same_origin(&url, home) {
                return Err(self.misbehaved("it sent a login on to another host").into());
            }
        }
        Err(self.misbehaved("it redirects without end").into())
    }

    fn locate(&self, base: &Uri, target: &str) -> Result<Uri, Error> {
        let root = self.root(self.known_scheme())?;
        location::resolve(&self.client, &root, base, target).map_err(|how| self.misbehaved(how))
    }

    fn root(&self, scheme: &str) -> Result<Uri, Error> {
        let root = format!("{scheme}://{}{}/v2/{}/", self.host, self.prefix, self.repository);
        root.parse().map_err(|_| Error::BadSetting(format!("{root:?} is not an address")))
    }

    fn known_scheme(&self) -> &str {
        self.scheme.get().unwrap_or(&"https")
    }

    fn owns(&self, url: &Uri) -> bool {
        self.root(self.known_scheme()).is_ok_and(|root| is_same_origin(url, &root))
    }

    /// Like [`Self::send`], but any status other than success is a failure to get `what`.
    pub fn expect(&self, call: &Call, what: &str) -> Result<Response, Failure> {
        let response = self.send(call)?;
        if response.status().is_success() {
            Ok(response)
        } else {
            Err(self.failure(response, what))
        }
    }

    pub fn read(
        &self,
        response: &mut Response,
        limit: u64,
        what: &str,
    ) -> Result<Vec<u8>, Failure> {
        let mut body = Vec::new();
        let mut reader = response.body_mut().as_reader().take(limit + 1);
        reader.read_to_end(&mut body).map_err(|cause| self.broken(cause.into()))?;
        if body.len() as u64 > limit {
            return Err(self.misbehaved(format!("its {what} is over {limit} bytes long")).into());
        }
        Ok(body)
    }

    pub fn failure(&self, mut response: Response, what: &str) -> Failure {
        let status = response.status();
        let body = self.read(&mut response, 1 << 16, what).unwrap_or_default();
        let errors: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let mut why = format!("it answered {status}");
        if let Some(message) = errors["errors"][0]["message"].as_str() {
            why = format!("{why} ({:.300})", message.replace(char::is_control, " "));
        }
        let registry = self.name.clone();
        match status.as_u16() {
            401 | 403 => self.denied(&why).into(),
            404 => Error::NotFound { registry, what: what.into() }.into(),
            408 | 429 | 500.. => Failure::Passing {
                error: Error::Unreachable { registry, why },
                wait: header(&response, "retry-after").and_then(asked_wait),
            },
            _ => Error::Refused { registry, what: what.into(), why }.into(),
        }
    }

    pub fn broken(&self, cause: ureq::Error) -> Failure {
        let why = match cause {
            // Its text may quote a signed address.
            ureq::Error::BadUri(_) => "an address is malformed".into(),
            ureq::Error::Io(cause) => cause.to_string(),
            other => other.to_string(),
        };
        let lasts = why.contains("certificate");
        let error = self.unreachable(why);
        if lasts { Failure::Final(error) } else { Failure::Passing { error, wait: None } }
    }

    pub fn unreachable(&self, why: String) -> Error {
        Error::Unreachable { registry: self.name.clone(), why }
    }

    pub fn denied(&self, why: &str) -> Error {
        let (registry, repository) = (self.name.clone(), self.repository.clone());
        Error::Denied { registry, repository, why: why.into() }
    }

    pub fn misbehaved(&self, how: impl Display) -> Error {
        Error::BadContent(format!("cannot use the answer of {}: {how}", self.name))
    }
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
